"""Which reward says what is right, and what goes by it."""

import pytest

from tercet.training.step3_rlhf_finetuning.accuracy import choose_accuracy_reward
from tercet.utils.errors import UserError
from tests.support import function, metrics, summary, tercet, write_rows


def chosen(*functions, asked=None, environment=None):
    names = [f"reward/{name}" for name in functions]
    found = choose_accuracy_reward(asked, ["reward/model", *names], names, environment)
    return found and found.name.removeprefix("reward/")


@pytest.mark.parametrize(
    ("functions", "expected"),
    [
        (["information_correct", "is_short"], "information_correct"),
        (["is_short", "information_correct"], "information_correct"),
        (["think_format", "math_answer"], "math_answer"),
        (["strictFormatReward", "correct_format", "solves"], "solves"),
        (["length_penalty", "reformation"], "reformation"),
        (["think_format"], None),
        ([], None),
    ],
)
def test_the_default_goes_by_whole_words(functions, expected):
    assert chosen(*functions) == expected


def test_the_flag_and_an_environment_come_first():
    assert chosen("accuracy", "Game", environment="reward/Game") == "Game"
    assert {chosen("accuracy", "style", asked=it) for it in ("style", "reward/style", "file.py:style")} == {"style"}
    assert chosen("accuracy", asked="none") is None
    with pytest.raises(UserError, match="Choose from: model, accuracy, none"):
        chosen("accuracy", asked="acc")


@pytest.mark.parametrize(
    ("asked", "name", "rate"), [(None, "information_correct", "0%"), ("is_short", "is_short", "100%")]
)
def test_evaluate_measures_accuracy_by_it_and_names_it(assets, tmp_path, capsys, asked, name, rate):
    flags = {"reward_function": [function("information_correct"), function("is_short")], "accuracy_reward": asked}
    flags |= {"data_path": assets / "pairs.jsonl", "max_answer_seq_len": 2, "max_eval_rows": 4}
    folder = tercet("evaluate", model_name_or_path=assets / "sft", **flags, output_dir=tmp_path)
    assert f"Accuracy reward: {name}" in capsys.readouterr().err
    assert f"Greedy accuracy is {rate} " in " ".join(summary(folder)["text"])


@pytest.mark.parametrize(("asked", "tied", "sampled"), [(None, 1, 4), ("none", 0, 2)])
def test_groups_that_are_all_wrong_are_tied_whatever_the_other_rewards_say(train, asked, tied, sampled):
    flags = {"reward_function": [function("information_correct"), function("length_penalty")], "accuracy_reward": asked}
    flags |= {"critic_model_name_or_path": None, "per_device_generation_batch_size": 2, "max_sampling_rounds": 2}
    folder = train("rlhf", algorithm="dapo", mask_truncated_completions="false", max_steps=1, eval_fraction=0, **flags)
    assert metrics(folder, "tied_groups") == [tied] and metrics(folder, "sampled_groups") == [sampled]
    assert (metrics(folder, "grad_norm")[0] > 0) == (not tied)  # the length penalty alone makes no update
    assert any("found no group" in warning for warning in summary(folder)["warnings"]) == bool(tied)


def test_a_penalty_is_never_the_default(optimise, capsys):
    rewards = {"reward_function": [function("information_correct"), function("even")], "reward_weights": [-1, 1]}
    optimise(None, dry_run=True, **rewards)
    assert "Accuracy reward: even" in capsys.readouterr().out


def test_a_function_that_never_applies_is_named_beside_one_that_does(optimise):
    found = summary(optimise(None, reward_function=[function("never"), function("letter")], max_steps=1))
    assert all(
        ":never gave None for every answer" in it[0] for it in (found["warnings"][-1:], found["verdict"]["text"])
    )


def test_partial_marks_compare_with_a_start_that_had_none(optimise, tmp_path):
    (tmp_path / "marks.py").write_text(
        "def correct(completions, trainer_state):\n"
        "    return [0.25 if trainer_state.global_step else 1] * len(completions)\n"
    )
    rewards = {"reward_function": [f"{tmp_path}/marks.py:correct", function("letter")], "reward_weights": [0, 1]}
    verdict = summary(optimise(None, **rewards, actor_learning_rate=3e-2, eval_fraction=0.3))["verdict"]
    assert verdict["regressions"][0]["measure"] == "accuracy_reward" and verdict["advised"] == "actor_best"


@pytest.mark.parametrize("command", ["rlhf", "evaluate", "generate"])
def test_another_column_of_references_is_another_run(base, tmp_path, command):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say {at}.", "u": "a", "v": "b"} for at in range(4)])
    flags = {
        "rlhf": {"actor_model_name_or_path": base, "max_answer_seq_len": 2, "output_dir": tmp_path / "out"},
        "evaluate": {"model_name_or_path": base, "max_answer_seq_len": 2, "output_dir": tmp_path / "out"},
        "generate": {"model_name_or_path": base, "max_new_tokens": 2, "output_path": tmp_path / "out.jsonl"},
    }[command] | {"data_path": rows, "reward_function": function("letter")}
    tercet(command, columns="answer=u", **flags)
    tercet(command, columns="answer=u", **flags)
    with pytest.raises(UserError, match=r"reference answers|another evaluation"):
        tercet(command, columns="answer=v", **flags)
