"""Which reward says what is right, and what goes by it."""

import pytest

from tercet.training.step3_rlhf_finetuning.accuracy import choose_accuracy_reward
from tercet.utils.errors import UserError
from tests.support import function, metrics, summary, tercet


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
