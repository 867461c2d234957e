"""What rewards get: reasoning apart from the answer, one form of row for a run, and each row's reference."""

import io

import numpy as np
import pytest
import transformers

from tercet.utils.generation.actor import Actor
from tercet.utils.generation.draw import Answer
from tercet.utils.generation.sampler import Sampler
from tests import real_templates
from tests.support import CHANNELS, read_rows, save_model, tercet, write_rows

MATH = "tercet.rewards:math_answer"
THOUGHT = "notes<|body|>Maybe \\boxed{42}"
THEN = "<|over|><|from|>reply<|body|>"
SAMPLED = [THOUGHT, f"{THOUGHT}{THEN}It is \\boxed{{41}}.<|done|>", f"notes<|body|>Hm.{THEN}\\boxed{{42}}<|done|>"]


@pytest.fixture
def samples(monkeypatch):
    """Make a model give these texts in turn, which is much quicker than teaching it to."""

    def give(model, texts):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        ids = [np.array(tokenizer.encode(text)) for text in texts]
        answers = [Answer(it, np.zeros(len(it), np.float32), tokenizer.eos_token_id in it.tolist()) for it in ids]

        def sample(*arguments):
            return [answers[at % len(answers)] for at in range(len(arguments[-1]))]

        monkeypatch.setattr(Actor, "_sample", sample)
        return sample

    return give


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    folder = real_templates.save_tokenizer(CHANNELS, ["<|done|>"], tmp_path_factory.mktemp("reasoner"))
    return save_model(folder, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), max_position_embeddings=512)


@pytest.fixture
def generate(base, tmp_path):
    def run(rows, name="out", **flags):
        flags = {"model_name_or_path": base, "max_new_tokens": 2, "output_path": tmp_path / f"{name}.jsonl"} | flags
        tercet("generate", data_path=write_rows(tmp_path / f"{name}-rows.jsonl", rows), **flags)
        return read_rows(flags["output_path"])

    return run


@pytest.fixture
def spy(tmp_path):
    """A reward function, and what gives the arguments of its calls since the last look."""
    log = tmp_path / "calls.jsonl"
    (tmp_path / "spy.py").write_text(
        "import json\n"
        "def spy(prompts, completions, solution, ground_truth):\n"
        f"    print(json.dumps(locals()), file=open({str(log)!r}, 'a'), flush=True)\n"
        "    return list(range(len(prompts)))\n"
    )

    def calls():
        found = read_rows(log)
        log.unlink()
        return found

    return f"{tmp_path / 'spy.py'}:spy", calls


def forms(calls):
    return {type(value) for call in calls for value in call["prompts"] + call["completions"]}


def test_generate_and_its_rewards_keep_a_channel_apart(generate, reasoner, samples):
    samples(reasoner, SAMPLED)
    flags = {"num_generations": 3, "reward_function": [MATH, "tercet.rewards:think_format"]}
    lines = generate([{"question": "6*7?", "answer": 42}], model_name_or_path=reasoner, **flags)
    names = ("text", "reasoning", "reward/math_answer", "reward/think_format")
    assert [[line[f"generated_{name}"] for name in names] for line in lines] == [
        ["", "Maybe \\boxed{42}", 0, 0],
        ["It is \\boxed{41}.", "Maybe \\boxed{42}", 0, 1],
        ["\\boxed{42}", "Hm.", 1, 1],
    ]
    last = {"role": "assistant", "content": "\\boxed{42}", "reasoning_content": "Hm."}
    assert lines[2]["generated_messages"][-1] == last


@pytest.mark.slow
def test_the_logs_of_step_3_keep_a_channel_apart(reasoner, samples, tmp_path):
    samples(reasoner, SAMPLED[1:])
    data = write_rows(tmp_path / "rows.jsonl", [{"question": f"{at}*7?", "answer": 42} for at in range(8)])
    flags = {"algorithm": "grpo", "num_generations": 2, "max_steps": 1, "max_answer_seq_len": 80, "eval_fraction": 0.3}
    tercet(
        "rlhf",
        actor_model_name_or_path=reasoner,
        data_path=data,
        reward_function=MATH,
        output_dir=tmp_path / "out",
        **flags,
    )
    lines = read_rows(tmp_path / "out/rollouts.jsonl") + [
        it["after"] for it in read_rows(tmp_path / "out/comparison.jsonl")
    ]
    found = {(line["reasoning"], line["answer"]) for line in lines}
    assert found == {("Maybe \\boxed{42}", "It is \\boxed{41}."), ("Hm.", "\\boxed{42}")}


@pytest.mark.slow
def test_chat_and_compare_show_a_channel_apart(reasoner, samples, monkeypatch, capsys):
    monkeypatch.setattr(Sampler, "sample", samples(reasoner, SAMPLED[2:]))
    monkeypatch.setattr("tercet.utils.generation.chat_model.settle_decoding", lambda *_: None)
    monkeypatch.setattr("sys.stdin", io.StringIO("6*7?\n"))
    tercet("chat", path=reasoner, max_new_tokens=40)
    shown = capsys.readouterr()
    assert shown.out == "\\boxed{42}\n" and "Reasoning: Hm." in shown.err
    models = {"model_name_or_path_baseline": reasoner, "model_name_or_path_finetune": reasoner}
    tercet("compare", prompts="6*7?", max_new_tokens=40, **models)
    rows = [line for line in capsys.readouterr().out.splitlines() if "Hm." in line or "boxed" in line]
    assert [(row.count("Reasoning: Hm."), row.count("\\boxed{42}")) for row in rows] == [(2, 0), (0, 2)]


MIXED = [
    {"prompt": "\n\nHuman: hi\n\nAssistant:"},
    {"prompt": "\n\nHuman: hi\n\nAssistant: Hello.\n\nHuman: More?\n\nAssistant:"},
    {"prompt": "Plain."},
    {"prompt": "With a system prompt.", "system": "Be brief."},
]


def test_mixed_rows_are_all_messages_from_the_trial_on(generate, spy):
    function, calls = spy
    generate(MIXED, reward_function=function)
    trial, batch = calls()
    assert forms([trial, batch]) == {list} and [len(prompt) for prompt in batch["prompts"]] == [1, 3, 1, 2]


@pytest.mark.slow
def test_one_held_out_row_with_messages_settles_the_form_of_every_call(base, spy, tmp_path):
    function, calls = spy
    files = {"data_path": write_rows(tmp_path / "a.jsonl", [{"prompt": f"Say {at}."} for at in range(4)])}
    files |= {"eval_data_path": write_rows(tmp_path / "b.jsonl", MIXED[2:])}
    flags = files | {"reward_function": function, "max_answer_seq_len": 2}
    tercet("rlhf", actor_model_name_or_path=base, algorithm="grpo", max_steps=1, output_dir=tmp_path / "out", **flags)
    assert forms(calls()) == {list}
    tercet("evaluate", model_name_or_path=base, output_dir=tmp_path / "judged", **flags)
    assert forms(calls()) == {list}


@pytest.mark.parametrize(
    ("row", "flags", "form"),
    [
        ({"prompt": "Hi"}, {}, str),
        ({"prompt": "Hi"}, {"system_prompt": "Be kind."}, str),
        ({"prompt": "Hi", "system": "Be kind."}, {}, list),
        ({"prompt": [{"role": "user", "content": "Hi"}], "id": "a"}, {}, list),
    ],
)
def test_a_generated_file_gives_step_3_the_form_of_its_source(generate, base, spy, tmp_path, row, flags, form):
    function, calls = spy
    generate([row], reward_function=function, **flags)
    first = calls()[0]
    again = {"data_path": tmp_path / "out.jsonl", "eval_fraction": 0, "reward_function": function}
    tercet("rlhf", actor_model_name_or_path=base, dry_run=True, **again)
    (second,) = calls()
    assert forms([first, second]) == {form} and first["prompts"] == second["prompts"]


WORKED = {"problem": "Find the least n with n*n > 50.", "solution": "It is eight, because $7^2 = 49$.", "answer": "8"}
CHOICES = {"question": "What is 3 times 4?", "options": ["7", "12", "34", "1"], "answer": "B"}


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        (WORKED, {}, "8"),
        (WORKED | {"answer": ""}, {}, WORKED["solution"]),
        (WORKED, {"ignore_columns": "answer"}, WORKED["solution"]),
        (WORKED | {"gold": "eight"}, {"columns": "answer=gold"}, "eight"),
        ({"problem": "n?", "response": "Since 7 is too small, it must be the next.", "answer": 8}, {}, "8"),
        ({"problem": "n?", "answer": "Since 7 is too small, it is the next.", "final_answer": 8}, {}, "8"),
        (CHOICES, {}, "B"),
        (CHOICES | {"answer": 0}, {}, "A"),
        ({"prompt": "Who wrote it?", "completion": "A. Smith"}, {}, "A. Smith"),
    ],
)
def test_the_reference_is_the_final_answer(base, spy, tmp_path, row, flags, expected):
    function, calls = spy
    data = write_rows(tmp_path / "rows.jsonl", [row])
    flags = flags | {"eval_fraction": 0, "reward_function": function, "dry_run": True}
    tercet("rlhf", actor_model_name_or_path=base, data_path=data, **flags)
    (call,) = calls()
    assert call["ground_truth"] == [expected] and call["solution"] == [row.get("solution", expected)]


@pytest.mark.parametrize(
    ("row", "rewards"),
    [
        (WORKED, {"\\boxed{8}": 1, "\\boxed{49}": 0}),
        (CHOICES, {"B": 1, "B. 12": 1, "\\boxed{12}": 1, "The answer is (B).": 1, "C": 0, "C. 12": 0, "B) or C)": 0}),
    ],
)
def test_the_maths_check_gets_that_reference(generate, base, samples, row, rewards):
    samples(base, list(rewards))
    lines = generate([row], reward_function=MATH, num_generations=len(rewards))
    assert {line["generated_text"]: line["generated_reward"] for line in lines} == rewards
