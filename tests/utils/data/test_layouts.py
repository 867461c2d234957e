import itertools
import json
import re

import datasets
import pytest

from tercet.utils import load_hf_tokenizer
from tercet.utils.data.layouts import as_dialogue
from tercet.utils.data.named import JSONFILE, NAMED
from tercet.utils.data.records import Records
from tercet.utils.data.sources import open_source
from tercet.utils.errors import UserError
from tercet.utils.options.flags import DataFlags
from tercet.utils.tokens.templates import turn
from tests.support import EOS, real_data, write_rows

Q, GOOD, BAD = turn("user", "Q"), turn("assistant", "good"), turn("assistant", "bad")
EARLIER, RULES = [turn("user", "P"), turn("assistant", "A")], turn("system", "S")
TRANSCRIPT = "\n\nHuman: P\n\nAssistant: A\n\nHuman: Q\n\nAssistant:"
CHOICES, PICKED = turn("user", "Q\n\nA. bad\nB. good"), turn("assistant", "B. good")
REASONED = GOOD | {"reasoning_content": "R"}
WORKED = turn("assistant", "Two and three make five, so it is 5.")


@pytest.fixture
def read(tmp_path):
    def run(*rows, use="answers", **flags):
        source = open_source(str(write_rows(tmp_path / "rows.jsonl", rows)))
        return [as_dialogue(record.conversation) for record in Records(source, DataFlags(**flags), use)]

    return run


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"prompt": "Q", "completion": "good"}, [Q], [GOOD]),
        ({"question": "Q", "answer": "good", "system": "S"}, [RULES, Q], [GOOD]),
        ({"question": "Q", "context": "C", "answer": "good"}, [turn("user", "C\n\nQ")], [GOOD]),
        ({"Body": "It is so.", "Question": "Q", "Answer": "good"}, [turn("user", "It is so.\n\nQ")], [GOOD]),
        ({"situation": "S s", "background": ["B b"], "question": "Q"}, [turn("user", "B b\n\nS s\n\nQ")], []),
        ({"body": "It is so.", "question": "It is so. Q"}, [turn("user", "It is so. Q")], []),
        ({"question": "Q", "document": "report.pdf", "paragraph": 3, "article": {"id": "a b"}}, [Q], []),
        ({"prompt": "Q", "story": "It was so."}, [Q], []),
        ({"question": "Q", "expected_answer": "good"}, [Q], [GOOD]),
        ({"problem": "Q", "final_answer": ["good"]}, [Q], [GOOD]),
        ({"messages": [Q], "reference_answer": "good"}, [Q], [GOOD]),
        ({"messages": [Q, GOOD], "expected_answer": "5", "explanation": "R"}, [Q], [GOOD]),
        ({"question": "Q", "response": "good", "expected_answer": "5"}, [Q], [GOOD]),
        ({"question": "Q", "expected_answer": {"cases": [1]}}, [Q], []),
        ({"prompt": [RULES, Q], "completion": [GOOD]}, [RULES, Q], [GOOD]),
        ({"prompt": "Q"}, [Q], []),
        ({"instruction": "Q", "input": "", "output": "good", "history": [["P", "A"]]}, [*EARLIER, Q], [GOOD]),
        ({"instruction": "Q", "input": "I", "output": "good"}, [turn("user", "Q\n\nI")], [GOOD]),
        ({"messages": [RULES, Q, GOOD]}, [RULES, Q], [GOOD]),
        ({"messages": json.dumps([Q, GOOD])}, [Q], [GOOD]),
        ({"messages": [{"Role": " User", "content": [{"type": "text", "text": "Q"}]}, GOOD]}, [Q], [GOOD]),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT", "value": "good"}]}, [Q], [GOOD]),
        ({"text": TRANSCRIPT + " good"}, [*EARLIER, Q], [GOOD]),
        ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, [Q], [GOOD, BAD]),
        ({"prompt": TRANSCRIPT, "chosen": "good", "rejected": "bad"}, [*EARLIER, Q], [GOOD, BAD]),
        ({"chosen": TRANSCRIPT + " good", "rejected": TRANSCRIPT + " bad"}, [*EARLIER, Q], [GOOD, BAD]),
        (
            {"chosen": "Q is good", "rejected": "Q is gone"},
            [turn("user", "Q is")],
            [turn("assistant", " good"), turn("assistant", " gone")],
        ),
        ({"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]}, [Q], [GOOD, BAD]),
        ({"prompt": [Q], "chosen": [GOOD], "rejected": BAD}, [Q], [GOOD, BAD]),
        ({"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, [Q], [GOOD, BAD]),
        ({"messages": [*EARLIER, Q, GOOD], "rejected_response": "bad"}, [*EARLIER, Q], [GOOD, BAD]),
        ({"messages": [Q, GOOD], "rejected_response": [BAD]}, [Q], [GOOD, BAD]),
        ({"messages": [RULES, Q, GOOD], "rejected_messages": [RULES, Q, BAD]}, [RULES, Q], [GOOD, BAD]),
        ({"messages": [RULES, Q, GOOD], "rejected_messages": [Q, BAD]}, [RULES, Q], [GOOD, BAD]),
        ({"query": "Q", "response": "good", "rejected_response": "bad", "system": "S"}, [RULES, Q], [GOOD, BAD]),
        ({"chosen": ["P", "A", "Q", "good"], "rejected": ["P", "A", "Q", "bad"]}, [*EARLIER, Q], [GOOD, BAD]),
        ({"prompt": "Q", "answers": ["good", "bad"]}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "responses": ["bad", "good"], "scores": [1, 5]}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "completions": ["bad", "good"], "ranks": [2, 1]}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "responses": ["bad", "good"], "rewards": [-2.0, 3.5]}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "responses": '["bad", "good"]', "rm_scores": [1, 2]}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "responses": ["bad", "good"], "best": 1}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "answers": [{"text": "bad", "score": 1}, {"text": "good", "score": 2}]}, [Q], [GOOD, BAD]),
        ({"instruction": "Q", "output": ["good", "bad"], "history": [["P", "A"]]}, [*EARLIER, Q], [GOOD, BAD]),
        ({"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "response1": "good", "response2": "bad", "preference": "1"}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "answer_0": "bad", "answer_1": "good", "score_0": -1, "score_1": 1}, [Q], [GOOD, BAD]),
        ({"conversation_a": [Q, BAD], "conversation_b": [Q, GOOD], "winner": "model_b"}, [Q], [GOOD, BAD]),
        ({"problem": "Q", "solution": "good", "answer": "5"}, [Q], [GOOD]),
        ({"problem": "Q", "rationale": "R", "answer": "good"}, [Q], [REASONED]),
        ({"question": "Q", "answers": {"text": ["good"], "answer_start": [3]}}, [Q], [GOOD]),
        ({"question": "Q", "choices": ["bad", "good"], "answer": 1}, [CHOICES], [PICKED]),
        ({"question": "Q", "options": {"A": "bad", "B": "good"}, "answer": "B"}, [CHOICES], [PICKED]),
        (
            {"question": "Q", "choices": {"text": ["bad", "good"], "label": ["A", "B"]}, "answerKey": "B"},
            [CHOICES],
            [PICKED],
        ),
        ({"question": "Q", "A": "bad", "B": "good", "answer": "B"}, [CHOICES], [PICKED]),
        ({"question": "Q", "choices": ["bad", "good"], "answer": "good"}, [CHOICES], [GOOD]),
        ({"prompt": "bad or good?", "choices": ["bad", "good"], "answer": 1}, [turn("user", "bad or good?")], [GOOD]),
        ({"prompt": "Q", "input": "I", "context": ["C", "D"]}, [turn("user", "C\n\nD\n\nQ\n\nI")], []),
        ({"instruction": "I", "question": "Q"}, [turn("user", "I\n\nQ")], []),
        ({"prompt": "Answer Q", "question": "Q"}, [turn("user", "Answer Q")], []),
        ({"query": "Q", "history": EARLIER, "system": "S", "response": "good"}, [RULES, *EARLIER, Q], [GOOD]),
        ({"id": "0", "source": "a web crawl", "text": "Q"}, [Q], []),
        ({"prompt": "Q", "examples": [{"input": "1", "output": "2"}]}, [Q], []),
        ([Q, GOOD], [Q], [GOOD]),
        ({"task_id": 0, "trial": 0, "traj": [Q, GOOD]}, [Q], [GOOD]),
        ({"chat": [turn("user", "C: Q"), GOOD], "context": "C"}, [turn("user", "C: Q")], [GOOD]),
        ({"question": [[RULES, Q]]}, [RULES, Q], []),
        ({"question": [EARLIER, [Q]]}, [*EARLIER, Q], []),
        ({"instructions": "S", "input": "Q", "output": [GOOD | {"type": "message"}]}, [RULES, Q], [GOOD]),
        ({"responses_create_params": {"instructions": "S", "input": [Q]}}, [RULES, Q], []),
        ({"input": [Q], "output": [{"type": "reasoning", "summary": []}, GOOD]}, [Q], [GOOD]),
        (
            {"input": [Q], "output": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]}, GOOD]},
            [Q],
            [REASONED],
        ),
        (
            {"system": [{"text": "S"}], "messages": [{"role": "user", "content": [{"text": "Q"}]}, GOOD]},
            [RULES, Q],
            [GOOD],
        ),
        ({"messages": [Q, GOOD | {"thinking": "R"}]}, [Q], [REASONED]),
        (
            {
                "messages": [
                    Q,
                    turn("assistant", [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "good"}]),
                ]
            },
            [Q],
            [REASONED],
        ),
        (
            {
                "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
                "contents": [
                    {"role": "user", "parts": [{"text": "Q"}]},
                    {"role": "model", "parts": [{"text": "good"}]},
                ],
            },
            [RULES, Q],
            [GOOD],
        ),
    ],
)
def test_layouts(read, row, prompt, answers):
    (conversation,) = read(row, index_base=0)
    assert (conversation.prompt, conversation.answers) == (prompt, [[answer] for answer in answers])


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"type": "tool_use", "name": "add", "input": {"a": 1}}, {"type": "tool_result", "content": '{"sum": 2}'}),
        ({"functionCall": {"name": "add", "args": {"a": 1}}}, {"functionResponse": {"response": {"sum": 2}}}),
    ],
)
def test_calls_and_results_in_parts(read, call, result):
    (conversation,) = read({"messages": [Q, turn("assistant", [call]), turn("user", [result]), GOOD]})
    called = {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]}
    assert conversation.prompt == [Q, turn("assistant", "") | called, turn("tool", '{"sum": 2}')]


SCHEMA = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}
OFFERED = [{"type": "function", "function": SCHEMA}]


def test_the_items_of_the_responses_api(read):
    item = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "add", "arguments": '{"a": 1}'}
    output = {"type": "function_call_output", "call_id": "c1", "output": "2"}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "good"}]}
    tools = [{"type": "function"} | SCHEMA]
    answered, calling = read(
        {"tools": tools, "input": [Q, item, output], "output": [said]}, {"input": [Q], "output": [item]}
    )
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    called = turn("assistant", "") | {"tool_calls": [call]}
    assert answered.prompt == [Q, called, turn("tool", "2") | {"tool_call_id": "c1"}]
    assert (answered.answers, answered.tools, calling.answers) == ([[GOOD]], OFFERED, [[called]])


@pytest.mark.parametrize(
    ("function", "tools"), [([SCHEMA], OFFERED), (SCHEMA, OFFERED), (json.dumps([SCHEMA]), OFFERED), ("def f(): 1", [])]
)
def test_a_function_column_gives_the_tools_if_it_holds_schemas(read, function, tools):
    (conversation,) = read({"question": [[Q]], "function": function}, use="prompts")
    assert (conversation.prompt, conversation.tools) == ([Q], tools)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"question": [[Q], [Q]]}, "several rounds of questions"),
        ({"input": [Q, {"type": "web_search_call", "id": "1"}]}, "a web_search_call, which is no call of a function"),
    ],
)
def test_a_conversation_with_a_part_missing_is_unusable(dump, tmp_path, row, reason):
    with pytest.raises(UserError, match=reason):
        dump(write_rows(tmp_path / "rows.jsonl", [row]), "rlhf")


@pytest.mark.parametrize(
    ("whole", "blank"),
    [
        ({"prompt": "Q", "query": "Q", "answer": "good"}, "prompt"),
        ({"prompt": "Q", "input": "I", "answer": "good"}, "prompt"),
        ({"prompt": "Q", "text": "T", "answer": "good"}, "prompt"),
        ({"prompt": "Q", "completion": "good", "response": "bad"}, "completion"),
        ({"prompt": "Q", "solution": "good", "answer": "5"}, "solution"),
        ({"messages": [Q, GOOD], "prompt": "P", "answer": "bad"}, "messages"),
    ],
)
def test_a_blank_cell_does_not_switch_the_layout(read, whole, blank):
    first, second = read(whole | {blank: ""}, whole)
    assert second.answers == [[GOOD]] and not (first.prompt and first.answers)


@pytest.mark.parametrize("index_base", [None, 0, 1])
@pytest.mark.parametrize("answers", [("2", "1"), (1, 0), ("2E+00", "1.0")])
def test_positions_that_show_where_they_start(read, answers, index_base):
    rows = [{"question": "Q", "choices": ["bad", "good"], "answer": answer} for answer in answers]
    assert read(*rows, index_base=index_base)[0].answers == [[PICKED]]


@pytest.mark.parametrize(
    ("listing", "position", "expected"),
    [("choices", "answer", ["C. cloud", "B. otter"]), ("responses", "best", ["cloud", "otter"])],
)
def test_positions_that_may_start_at_0_or_1_stop_the_run(dump, base, tmp_path, listing, position, expected):
    rows = [{"question": "Q", listing: ["stone", "otter", "cloud", "spoon"], position: at} for at in (2, 1)]
    data, tokenizer = write_rows(tmp_path / "rows.jsonl", rows), load_hf_tokenizer(base)
    assert [trained(dump(data, index_base=start)[0], tokenizer)[0] for start in (0, 1)] == expected
    with pytest.raises(UserError, match=f"line 1, field '{position}'.*--index_base 0.*--index_base 1"):
        dump(data)


def test_yes_and_no_are_no_positions(read):
    rows = [{"question": "Q", "choices": ["yes", "no"], "answer": answer} for answer in ("yes", "no")]
    assert [it.answers for it in read(*rows)] == [[[turn("assistant", "yes")]], [[turn("assistant", "no")]]]


@pytest.mark.parametrize(
    ("row", "varied", "flags", "best"),
    [
        ({"responses": ["bad", "good"], "helpful": [1, 5]}, {}, {"columns": ("scores=helpful",)}, GOOD),
        ({"responses": ["bad", "good"], "ranking": [2, 1]}, {}, {"columns": ("ranks=ranking",)}, GOOD),
        ({"responses": ["good", "bad"], "sizes": [1, 5]}, {}, {"ignore_columns": ("sizes",)}, GOOD),
        ({"response_a": "bad", "response_b": "good", "pick": "b"}, {}, {"columns": ("winner=pick",)}, GOOD),
        ({"response_a": "bad", "response_b": "good", "label": 1}, {"label": 0}, {"columns": ("winner=label",)}, GOOD),
        ({"response": "good", "rating": 5}, {"rating": 1}, {"ignore_columns": ("rating",)}, GOOD),
        ({"response": "good", "label": 1}, {"label": 0}, {"columns": ("label=label",)}, GOOD),
        ({"answer": "good", "explanation": "R"}, {}, {"columns": ("reasoning=explanation",)}, REASONED),
        ({"answer": "good", "input": {"a": 1}}, {}, {"ignore_columns": ("input",)}, GOOD),
        ({"expected_answer": "5", "r1_solution": WORKED["content"]}, {}, {"columns": ("answer=r1_solution",)}, WORKED),
    ],
)
def test_a_column_that_may_change_the_meaning_is_refused_with_a_flag_that_works(read, row, varied, flags, best):
    rows = [{"prompt": "Q"} | row, {"prompt": "P"} | row | varied]
    ((flag, (value,)),) = flags.items()
    with pytest.raises(UserError, match=f"--{flag} .*{value.partition('=')[0]}"):
        read(*rows)
    assert read(*rows, **flags)[0].answers[0] == [best]


@pytest.mark.parametrize(
    "answers",
    [
        {"response_A": "bad", "response_B": "good"},
        {"response_1": "bad", "response_2": "good"},
        {"responses": ["bad", "good"]},
    ],
)
@pytest.mark.parametrize("verdict", ["B>A", "B >> A", "A<B", "[[B>A]]", "[[B]]", "model_b > model_a", "B is better"])
def test_a_winner_may_be_a_comparison(read, answers, verdict):
    (conversation,) = read({"question": "Q", "label": verdict} | answers)
    assert conversation.answers == [[GOOD], [BAD]] and conversation.ranks[0] < conversation.ranks[1]


def test_comparisons_with_ties_and_with_three_answers(read):
    row = {"question": "Q", "response_a": "a", "response_b": "b", "response_c": "c"}
    ordered, tied = read(row | {"label": "C>A=B"}, row | {"label": "A=B=C"})
    assert [it[0]["content"] for it in ordered.answers] == ["c", "a", "b"]
    assert (ordered.ranks, tied.ranks) == ([0, 1, 1], [0, 0, 0])


@pytest.mark.parametrize("verdict", ["A > A", "A>C", "A >= B", "A is better than B"])
def test_a_verdict_that_cannot_be_read_stops_the_run(read, verdict):
    with pytest.raises(UserError, match=r"names none of the answers \('response_a', 'response_b'\). If it is not"):
        read({"question": "Q", "response_a": "good", "response_b": "bad", "label": verdict})


def test_a_winner_column_overrules_columns_that_would_reverse_the_pair(read):
    row = {"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1}
    assert read(row, columns=("chosen=response_0", "rejected=response_1"))[0].answers == [[GOOD], [BAD]]


@pytest.mark.parametrize("use", ["prompts", "answers"])
@pytest.mark.parametrize(
    ("speaker", "asker", "content"),
    [("role", "prompter", "text"), ("role", "user", "content"), ("From", "human", "text")],
)
def test_a_file_of_single_messages_stops_the_run(read, use, speaker, asker, content):
    rows = [{"parent_id": None, speaker: asker, content: "Q"}, {"parent_id": 1, speaker: "assistant", content: "good"}]
    with pytest.raises(UserError, match=f"each row is a single message.*--ignore_columns {speaker}"):
        read(*rows, use=use)
    assert read(*rows, use=use, ignore_columns=(speaker,), columns=(f"text={content}",))[0].prompt == [Q]


def test_metadata_never_becomes_the_prompt(read):
    with pytest.raises(UserError, match="no layout"):
        read(*({"source": "the web", "Q": f"Q {index}", "answer": "good"} for index in range(4)))


def test_an_unknown_layout_lists_its_columns_and_guesses_none(read):
    with pytest.raises(UserError) as refusal:
        read({"task_id": 0, "note": None, "steps": [{"do": "a"}], "said": "So\n" + "long " * 50})
    advice, *columns = str(refusal.value).splitlines()
    assert "task_id" not in advice
    assert columns == [
        "  'task_id': 0",
        "  'note': (blank)",
        "  'steps': [{'do': 'a'}]",
        f"  'said': 'So\\n{'long ' * 13}lo...'",
    ]


def test_prompt_format(read):
    row = {"Body": "B {Question}", "Question": "Q", "choices": ["bad", "good"], "answer": 1}
    (conversation,) = read(row, prompt_format="{Body} {question} \\boxed{} {{x}}\n{choices}", index_base=0)
    assert conversation.prompt == [turn("user", "B {Question} Q \\boxed{} {x}\nA. bad\nB. good")]
    assert conversation.answers == [[PICKED]]
    with pytest.raises(UserError, match="--prompt_format names 'Bod'"):
        read(row, prompt_format="{Bod} {Question}")


def test_a_long_shared_start_is_found_in_linear_time(read):
    """In quadratic time, this would take hours."""
    start = "a" * 1_000_000 + " " * 500_000 + "b"
    (conversation,) = read({"chosen": f"{start} good", "rejected": f"{start} gone"})
    assert conversation.prompt == [turn("user", start)]


def test_labels_and_marks_say_what_is_trained(dump, base, tmp_path, capsys):
    marks = [{"loss": False}, {"loss_weight": 0.0}, {"weight": 0}]
    rows = [{"messages": [Q, BAD | mark, Q, GOOD]} for mark in marks]
    rows += [{"messages": [Q, BAD], "label": False}, {"prompt": "Q", "completion": "bad", "label": "False"}]
    data, tokenizer = write_rows(tmp_path / "rows.jsonl", rows), load_hf_tokenizer(base)
    for flags in ({}, {"train_on_prompts": True}):
        found = [" ".join(trained(row, tokenizer)) for row in dump(data, **flags)]
        assert len(found) == 3 and all("good" in text and "bad" not in text for text in found)
    assert "2 dropped: an answer labelled as wrong" in capsys.readouterr().out
    assert len(dump(data, "rlhf")) == 5


def test_a_started_answer_is_counted(dump, tmp_path, capsys):
    dump(write_rows(tmp_path / "rows.jsonl", [{"prompt": [Q, turn("assistant", "Let me see:")]}]), "rlhf")
    assert "1 kept: the started answer" in capsys.readouterr().out


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "rlhf"])
def test_the_system_prompt_and_template_settings_reach_every_stage(dump, base, tmp_path, stage):
    template = "{{ mood }}{% for m in messages %}/{{ m.content }}{% endfor %}{{ '/' if add_generation_prompt }}"
    pair = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
    data = write_rows(tmp_path / "rows.jsonl", [pair, pair | {"system": "S", "chat_template_kwargs": {"mood": "own"}}])
    rows = dump(data, stage, chat_template=template, system_prompt="T", chat_template_kwargs='{"mood": "calm"}')
    texts = [load_hf_tokenizer(base).decode(row.get("chosen", row)["input_ids"]) for row in rows]
    assert [text.partition("/Q")[0] for text in texts] == ["calm/T", "own/S"]


def test_every_run_prints_the_columns_and_a_row(train, tmp_path, capsys):
    train("sft", data_path=write_rows(tmp_path / "rows.jsonl", [{"Question": "Q", "answer": "good", "id": 1}]))
    log = capsys.readouterr().err
    assert "Columns: prompt: 'Question'; answer: 'answer'; unused: 'id'" in log and "Assistant:⟦ good<|end|>⟧" in log


def test_columns_win_over_known_names(read, dump, tmp_path):
    (conversation,) = read(
        {"prompt": "x", "output": "y", " My Q": "Q", "A": "good"}, columns=("prompt=my q", "answer=A")
    )
    assert (conversation.prompt, conversation.answers) == ([Q], [[GOOD]])
    with pytest.raises(UserError, match="--columns names 'B'"):
        dump(write_rows(tmp_path / "rows.jsonl", [{"Q": "a", "A": "b"}]), columns=["prompt=Q", "answer=B"])


@pytest.mark.parametrize(
    ("columns", "prompt", "answer"),
    [
        ((), [RULES, Q], BAD),
        (("prompt=asked",), [RULES, Q], BAD),
        (("prompt=asked", "answer=gold"), [Q], GOOD),
        (("messages=own",), [Q], GOOD),
        (("prompt=other", "answer=generated_text"), [turn("user", "P")], BAD),
    ],
)
def test_columns_win_over_generated_answers(read, columns, prompt, answer):
    row = {"asked": "Q", "other": "P", "gold": "good", "own": [Q, GOOD]}
    row |= {"generated_messages": [RULES, Q, BAD], "generated_text": "bad", "generated_stopped": False}
    (conversation,) = read(row, columns=columns)
    assert (conversation.prompt, conversation.answers, conversation.unfinished) == (prompt, [[answer]], answer == BAD)


def test_another_prompt_or_a_label_beside_generated_answers(read):
    row = {"other": "P", "ok": False, "generated_messages": [Q, BAD]}
    assert read(row, columns=("prompt=other",), use="prompts")[0].prompt == [turn("user", "P")]
    assert read(row, columns=("label=ok",))[0].undesirable


def trained(row, tokenizer):
    runs = itertools.groupby(zip(row["input_ids"], row["loss_mask"], strict=True), key=lambda token: token[1])
    return [tokenizer.decode([id_ for id_, _ in run]).removesuffix(EOS).strip() for masked, run in runs if masked]


def test_ranked_answers_give_every_untied_pair(dump, base, tmp_path):
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "Q", "answers": ["b", "a", "c", "d"], "scores": [2, 3, 1, 1]}]
    )
    tokenizer = load_hf_tokenizer(base)
    pairs = ["".join(trained(side, tokenizer)[0] for side in row.values()) for row in dump(data, "reward")]
    assert pairs == ["ab", "ac", "ad", "bc", "bd"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "chosen": ["a", "b"], "rejected": ["c", "d"]}, ["ac", "ad", "bc", "bd"]),
        ({"prompt": "Q", "chosen": "a", "rejected": ["b", "c", "d"]}, ["ab", "ac", "ad"]),
        ({"messages": [Q, turn("assistant", "a")], "rejected_response": ["b", "c"]}, ["ab", "ac"]),
    ],
)
def test_every_chosen_answer_is_paired_with_every_rejected_one(dump, base, tmp_path, row, expected):
    rows, tokenizer = dump(write_rows(tmp_path / "rows.jsonl", [row]), "dpo"), load_hf_tokenizer(base)
    assert ["".join(trained(side, tokenizer)[0] for side in pair.values()) for pair in rows] == expected


def test_a_rejected_flag_is_no_answer(dump, tmp_path):
    rows = [{"prompt": "Q", "response": "good", "rejected": flag} for flag in (True, False)]
    with pytest.raises(UserError, match="2 with no chosen and rejected answer"):
        dump(write_rows(tmp_path / "rows.jsonl", rows), "dpo")


# The first row's trained spans: how many there are, and how the last starts.
REAL = {
    "instruction/alpaca_en.json.gz": (1, 'The spelling of the given phrase "freind" is incorrect'),
    "instruction/alpaca_history_zh.json.gz": (1, "根据维基百科"),
    "instruction/chat_ko.csv": (1, "하루가 또 가네요."),
    "instruction/openai_messages_gsm8k.jsonl.gz": (1, "Natalia sold 48/2"),
    "instruction/openai_tool_calls.jsonl.gz": (
        1,
        '{"name": "get_last_nday_stock_price", "arguments": {"symbol": "BAC"',
    ),
    "instruction/prompt_completion_qasc.jsonl.gz": (1, "beads"),
    "instruction/sharegpt_identity.json.gz": (2, "I can chat with you."),
    "instruction/sharegpt_tools_en.json.gz": (4, "I'm sorry, but as an AI"),
    "math/gsm8k_train_1500.jsonl.gz": (1, "Natalia sold 48/2"),
    "math/gsm8k_test_verl.parquet": None,
    "preference/hh_harmless.jsonl.gz": (3, "No, sorry!"),
    "preference/hh_helpful.jsonl.gz": (2, "Ah.  For people learning it"),
    "preference/message_pairs.jsonl": (1, "Abdulah Hasanagic is the proud owner"),
    "preference/orca_openai_dpo.jsonl.gz": (1, "Step 1: Identify the names"),
    "preference/polite_pairs.json.gz": (1, 'The spelling of the given phrase "freind" is incorrect'),
    "preference/sharegpt_pairs_en.json.gz": (1, "That sounds like a fun and engaging idea!"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_files_in_each_stage_that_they_suit(name, dump, opt):
    flags = {"model": opt, "add_eot_token": True, "columns": ["prompt=Q", "answer=A"] if name.endswith("csv") else None}
    tokenizer = load_hf_tokenizer(opt, add_special_tokens=EOS)
    assert not any(any(row["loss_mask"]) for row in dump(real_data(name), "rlhf", **flags))
    if REAL[name]:
        rows = dump(real_data(name), **flags)
        spans = trained(rows[0], tokenizer)
        assert (len(spans), spans[-1][: len(REAL[name][1])]) == REAL[name]
        assert all(row["input_ids"][-1] == 50260 != row["input_ids"][-2] and row["loss_mask"][-1] for row in rows)
        assert not any(span.endswith(EOS) for span in spans)
    if name.startswith("preference"):
        chosen, rejected = (trained(side, tokenizer) for side in dump(real_data(name), "reward", **flags)[0].values())
        assert chosen == spans[-1:] != rejected


PASSAGES = {"query": "Q", "positive_passages": [{"text": "good"}], "negative_passages": [{"text": "bad"}]}
DAHOAS = {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " good", "rejected": " bad", "response": " good"}
NAMED_ROWS = {
    "Dahoas/rm-static": DAHOAS,
    "Dahoas/full-hh-rlhf": DAHOAS,
    "Dahoas/synthetic-instruct-gptj-pairwise": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "yitingxie/rlhf-reward-datasets": {
        "prompt": "\n\nHuman: Q\n\n",
        "chosen": "Assistant: good",
        "rejected": "Assistant: bad",
    },
    "openai/webgpt_comparisons": {
        "question": {"full_text": "Q"},
        "answer_0": "bad (see) [2]",
        "answer_1": "good [1]",
        "score_0": -1.0,
        "score_1": 1.0,
    },
    "stanfordnlp/SHP": {"history": "Q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0},
    "pvduy/sharegpt_alpaca_oa_vicuna_format": {"prompt": "USER: Q ASSISTANT:", "label": "good"},
    "wangrui6/Zhihu-KOL": {"INSTRUCTION": "Q", "RESPONSE": "good", "SOURCE": "x"},
    "Cohere/miracl-zh-queries-22-12": PASSAGES,
    "Cohere/miracl-ja-queries-22-12": PASSAGES,
    "Hello-SimpleAI/HC3-Chinese": {"question": "Q", "human_answers": ["good", "x"], "chatgpt_answers": ["y"]},
    "mkqa-Chinese": {"query": "x", "queries": {"zh_cn": "Q"}, "answers": {"zh_cn": [{"text": "good"}]}},
    "mkqa-Japanese": {"query": "x", "queries": {"ja": "Q"}, "answers": {"ja": [{"text": "good"}]}},
    "lmqg/qg_jaquad": {"question": "Q", "sentence": "good", "answer": "x"},
    "lmqg/qag_jaquad": {"questions": ["Q", "x"], "paragraph": "good", "answers": ["y"]},
    JSONFILE: {"prompt": "Human: Q Assistant:", "chosen": " good", "rejected": " bad"},
}


@pytest.mark.parametrize("name", NAMED)
def test_deepspeed_chats_named_data_sets(name, dump, base, tmp_path, monkeypatch, capsys):
    """On rows written here in each set's layout, saved under the set's name."""
    monkeypatch.chdir(tmp_path)
    row, entry, eval_split = NAMED_ROWS[name], name, NAMED[name].eval_split
    other = json.loads(re.sub(r"\bQ\b", "P", json.dumps(row)))
    if name == JSONFILE:
        (tmp_path / "data").mkdir()
        write_rows(tmp_path / "data/train.json", [row])
        (tmp_path / "data/eval.json").write_text(json.dumps([other, other]))
    else:
        splits = {"train": [row]} | ({eval_split: [other, other]} if eval_split else {})
        saved = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in splits.items()})
        saved.save_to_disk(entry := tmp_path / "saved" / name)
    decode = load_hf_tokenizer(base).decode
    assert decode(dump(entry, eval_fraction=1e-9)[0]["input_ids"]) == f"Human: Q\n\nAssistant: good{EOS}"
    assert f"1 to train on, {2 if eval_split else 0} held out" in capsys.readouterr().out
    if "bad" in json.dumps(row):
        assert decode(dump(entry, "reward")[0]["rejected"]["input_ids"]) == f"Human: Q\n\nAssistant: bad{EOS}"
