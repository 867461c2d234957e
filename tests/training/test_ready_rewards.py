"""The rewards that come with Tercet."""

import math

import pytest

from tercet.rewards import math_answer, think_format

COLUMN = r"\begin{pmatrix} 3 \\ 7 \end{pmatrix}"


def mark(answer, reference):
    return math_answer([[{"content": answer}]], [reference])[0]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (COLUMN, [COLUMN, r"\begin{bmatrix}3\\7\end{bmatrix}"], ["7"]),
        ("4 and 9", ["4, 9", "9, 4", r"4}$ and $\boxed{9"], ["9"]),
        ("$4$ or $100$", ["100, 4"], ["100", "4100"]),
        ("5abc", ["5abc", "5cab"], ["5"]),
        (r"\$12.50", ["12.50", r"\$12.5"], ["12"]),
        (r"\text{odd}", [r"\text{odd}", "Odd"], [r"\text{even}"]),
        ("Friday", [r"\text{Friday}"], ["Monday"]),
        ("ABC", ["ABC"], ["ACB"]),
        ("2.5e-8", [r"2.5 \times 10^{-8}"], ["0", r"3 \times 10^{-8}", "2.5"]),
        ("6 (kg)", ["6", r"6 \text{ kg}"], ["7"]),
        ("18 eggs", ["18"], ["8"]),
        (r"2\sqrt{3} \text{ units}", [r"2\sqrt{3}"], ["2"]),
        ("1.5 million", ["1500000", r"1.5 \text{ million}"], ["1.5"]),
        ("2 pi", [r"2\pi"], ["2"]),
        ("infinity", [r"\infty"], ["0"]),
        ("After 2 steps, the answer is\n$$\n5\n$$\nas 1 can see.", ["5"], ["2", "1"]),
        ("March 3", [r"\text{March 3}"], ["3"]),
        ("4ab", ["4ab", "4ba"], ["4"]),
        ("a+2d", ["2d + a"], ["a+2"]),
        (r"\pi r^2 h", [r"h \pi r^2"], [r"\pi r^2"]),
        ("4", [r"4 \text{ cm}^2", "4 cm", r"4\text{m}", r"4^\circ"], ["4ab", "4t"]),
        (r"10\,080", ["10080", "10,080", r"10\,080"], ["90"]),
        ("52_8", ["52_{8}"], ["52_9"]),
        (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{98}}"]),
        ("no", ["No"], ["on"]),
        (r"So $\boxed{\textbf{(B) }12}$.", ["12", "B", r"\textbf{(B)}\ 12"], ["C", "13"]),
        ("2√3", [r"2\sqrt3", r"\sqrt{12}"], ["2"]),
        ("1 1/2", ["1.5", "3/2"], ["1/2"]),
        ("x²", ["x^2"], ["x"]),
        (r"It is $\boxed 2$, as 3 is too large.", ["2"], ["3"]),
        ("9", ["x = 9"], [r"4}$ or $\boxed{9"]),
        ("Since 7 is too small, the answer is 8. It fits.", ["8"], ["7"]),
        (r"The ratio is $\frac{1}{2}$.", ["0.5"], ["2"]),
    ],
)
def test_a_reference_is_one_whole_result(reference, right, wrong):
    marks = {boxed: mark(rf"So we get $\boxed{{{boxed}}}$.", reference) for boxed in right + wrong}
    assert marks == {boxed: float(boxed in right) for boxed in marks}


@pytest.mark.parametrize(
    "reference",
    ["It is eight, because $7^2 = 49$.", "Take 7, and then add 1", "Since $7^2 = 49$, $n = 8$", " ", math.nan],
)
def test_a_worked_solution_that_marks_no_result_is_no_reference(reference):
    assert mark(r"\boxed{49}", reference) is None


@pytest.mark.parametrize(
    ("answer", "reference"),
    [("It is Friday.", "Friday"), ("**Answer:** B", "B"), ("About 2.5e-8 of it.", "2.5e-8"), ("4 and 9", "4 and 9")],
)
def test_a_result_needs_no_box(answer, reference):
    assert mark(answer, reference) == 1


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"The answer is 2\sqrt{3}", r"\sqrt{12}", "2"),
        ("<think>6?</think><answer>7</answer>", "7", "6"),
        ("The answer is \u22125", "-5", "5"),
    ],
)
def test_a_result_without_a_box_is_read_whole(answer, right, wrong):
    assert (mark(answer, right), mark(answer, wrong)) == (1, 0)


def test_strings_are_taken_like_messages():
    assert math_answer([r"\boxed{8}", "9"], ["8", "8"], prompts=["Which?", "Which?"]) == [1, 0]
    assert think_format(["<think>Hm.</think>8", "8"]) == [1, 0]


def test_reasoning_in_a_channel_has_the_format():
    messages = [{"content": content, "reasoning_content": "Hm."} for content in ("Yes.", "", "<think>a</think>b")]
    assert think_format([[message] for message in messages]) == [1, 0, 0]


@pytest.mark.parametrize(
    "piece", ["\n", "#### 1 ", "1 ", "\\boxed{", "answer ", "is ", "<think>", "$", "a", "<answer>"]
)
def test_a_long_degenerate_answer_is_marked_wrong(piece):
    text = piece * 20_000 + "\nNo more."
    assert mark(text, "7") == 0 and think_format([[{"content": text}]]) == [0]
