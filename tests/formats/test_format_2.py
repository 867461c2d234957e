"""What the release with format 2 stored still opens and resumes. write_format_2.py wrote the archive."""

import json
from pathlib import Path

import pytest
import torch
from pytest import approx

from tests.support import metrics, read_rows, stored, summary, tercet, weights

ARCHIVE = "format-2.tar.gz"


def unbroken(name):
    """What that release logged or wrote when nothing interrupted it."""
    return json.loads(Path("unbroken.json").read_text())[name]


@pytest.mark.parametrize(
    ("run", "model", "flag", "figure"),
    [
        ("sft", "sft", "model_name_or_path", "loss"),
        ("lora", "lora", "model_name_or_path", "loss"),
        ("lora", "lora/adapter", "model_name_or_path", "loss"),
        ("reward", "reward", "model_name_or_path", "loss"),
        ("rlhf", "rlhf/actor", "actor_model_name_or_path", "reward"),
    ],
)
def test_a_stored_model_gives_the_figure_that_its_run_reported(commands, run, model, flag, figure):
    again = tercet(*commands[run], **{flag: model}, max_steps=1, output_dir="again")
    assert summary(again)["before"][figure] == approx(summary(run)["after"][figure], abs=1e-4)


@pytest.mark.parametrize("actor", ["dpo", "rlhf/actor_best", "rlhf/actor_ema"])
def test_the_other_stored_models_take_their_roles(commands, actor):
    models = {"actor_model_name_or_path": actor, "critic_model_name_or_path": "rlhf/critic"}
    folder = tercet(*commands["rlhf"], **models, reward_model_name_or_path="reward", max_steps=1, output_dir="again")
    assert json.loads(Path(folder, "actor/tercet.json").read_text())["contract"]["end_token"] == "<|end|>"


@pytest.mark.parametrize("run", ["sft", "lora", "reward", "dpo", "rlhf", "evaluation"])
def test_a_finished_run_is_recognised(commands, run, capsys):
    before = Path(run, "summary.json").read_bytes()
    tercet(*commands[run], output_dir=run)
    assert "already holds" in capsys.readouterr().err and Path(run, "summary.json").read_bytes() == before


@pytest.mark.slow
def test_finished_runs_are_reported(commands):
    tercet("report", "rlhf")
    assert "Verdict" in Path("rlhf/report.html").read_text()


@pytest.mark.parametrize("run", ["sft-unfinished", "lora-unfinished", "experts-unfinished", "dpo-unfinished"])
def test_an_unfinished_run_on_given_rows_ends_as_it_would_have(commands, run, capsys):
    tercet(*commands[run], output_dir=run)
    assert "Resuming from" in capsys.readouterr().err
    for name in ("loss", "grad_norm"):
        assert metrics(run, name) == approx([line[name] for line in unbroken(run)], rel=1e-4)


@pytest.mark.parametrize(
    "run",
    [
        *("ppo-unfinished", "grpo-unfinished", "dapo-unfinished", "tools-unfinished"),
        pytest.param("environment-unfinished", marks=pytest.mark.slow),
        pytest.param("run-unfinished", marks=pytest.mark.slow),
    ],
)
def test_an_unfinished_step_3_carries_on_from_its_policy(commands, run, capsys):
    tercet(*commands[run], output_dir=run)
    assert "Resuming from" in capsys.readouterr().err
    folder = Path(run, "rlhf") if commands[run][0] == "run" else Path(run)
    found = read_rows(folder / "metrics.jsonl")
    assert [line["step"] for line in found] == [1, 2, 3, 4] and summary(folder)["steps"] == 4
    for name in ("reward", "entropy", "answer_length", "learning_rate"):
        assert found[2][name] == approx(unbroken(run)[2][name], rel=1e-4, abs=1e-4), name
    assert found[2].get("tool_calls") == unbroken(run)[2].get("tool_calls")
    assert (folder / "actor/adapter").exists() == ("--lora_dim" in commands[run])


@pytest.mark.parametrize(
    ("run", "role"), [("sft-unfinished", "model"), ("experts-unfinished", "model"), ("tools-unfinished", "actor")]
)
def test_a_stored_checkpoint_exports(commands, run, role):
    checkpoint = Path(run, "checkpoints/step-2")
    exported = [it.flatten() for it in weights(tercet("export", checkpoint, output_dir="exported")).values()]
    matrices = [values for name, values in stored(checkpoint, role).items() if "proj" in name or "lora" in name]
    assert matrices and all(any(torch.equal(values, it) for it in exported) for values in matrices)


def test_a_stored_checkpoint_carries_on_under_other_flags(commands):
    longer = {"max_steps": 5, "resume_from": "ppo-unfinished/checkpoints/step-2"}
    folder = tercet(*commands["ppo-unfinished"], **longer, output_dir="ppo-unfinished")
    assert metrics(folder, "step") == [1, 2, 3, 4, 5]


def test_a_finished_file_of_answers_is_recognised_and_trained_on(commands, capsys):
    before = Path("answers.jsonl").read_bytes()
    tercet(*commands["answers"], output_path="answers.jsonl")
    assert "is already finished" in capsys.readouterr().err and Path("answers.jsonl").read_bytes() == before
    folder = tercet(*commands["sft"], data_path="answers.jsonl", max_steps=1, output_dir="again")
    assert summary(folder)["rows"]["train"] > 0


def test_an_unfinished_file_of_answers_ends_as_it_would_have(commands):
    name = "answers-unfinished.jsonl"
    begun = Path(f"{name}.partial").read_bytes()
    tercet(*commands["answers"], output_path=name)
    assert 0 < len(begun) < len(Path(name).read_bytes()) and Path(name).read_bytes().startswith(begun)
    assert read_rows(name) == unbroken(name)
