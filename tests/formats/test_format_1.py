"""What the release with format 1 stored still opens and resumes. write_format_1.py wrote the archive."""

import json
import os
import re
import time
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from tercet.utils.errors import TercetError, UserError
from tests.support import metrics, read_rows, summary, tercet, weights

ARCHIVE = "format-1.tar.gz"


@pytest.mark.parametrize(
    ("run", "model", "flag", "figure"),
    [
        ("sft", "sft", "model_name_or_path", "loss"),
        ("lora", "lora", "model_name_or_path", "loss"),
        ("reward", "reward", "model_name_or_path", "loss"),
        ("rlhf", "rlhf/actor", "actor_model_name_or_path", "reward"),
    ],
)
def test_a_stored_model_gives_the_figure_that_its_run_reported(commands, run, model, flag, figure):
    again = tercet(*commands[run], **{flag: model}, output_dir="again")
    assert summary(again)["before"][figure] == approx(summary(run)["after"][figure], abs=1e-4)


@pytest.mark.parametrize("actor", ["dpo", "rlhf/actor_best", "rlhf/actor_ema"])
def test_the_other_stored_models_take_their_roles(commands, actor):
    models = {"actor_model_name_or_path": actor, "critic_model_name_or_path": "rlhf/critic"}
    folder = tercet(*commands["rlhf"], **models, reward_model_name_or_path="reward", max_steps=1, output_dir="again")
    assert json.loads(Path(folder, "actor/tercet.json").read_text())["contract"]["end_token"] == "<|end|>"


@pytest.mark.parametrize("run", ["sft", "lora", "reward", "dpo", "rlhf"])
def test_a_finished_run_is_recognised_and_reported(commands, run, capsys):
    tercet(*commands[run], output_dir=run)
    assert "already holds this run, finished" in capsys.readouterr().err
    tercet("report", run)
    assert "Verdict" in Path(run, "report.html").read_text()


@pytest.mark.parametrize("run", ["sft-unfinished", "long-unfinished"])
def test_an_unfinished_step_1_ends_as_it_would_have(commands, run):
    folder = tercet(*commands[run], output_dir=run)
    unbroken = json.loads(Path("unbroken.json").read_text())[folder]
    for name in ("loss", "grad_norm"):
        assert metrics(folder, name) == approx([line[name] for line in unbroken], rel=1e-4)


@pytest.mark.parametrize("run", ["ppo-unfinished", "grpo-unfinished", "run-unfinished", "default-unfinished"])
@pytest.mark.slow
def test_an_unfinished_step_3_carries_on_from_its_policy(commands, run, capsys):
    tercet(*commands[run], output_dir=run)
    assert "Resuming from" in capsys.readouterr().err
    folder = Path(run, "rlhf") if commands[run][0] == "run" else Path(run)
    found, unbroken = read_rows(folder / "metrics.jsonl"), json.loads(Path("unbroken.json").read_text())[run]
    assert [line["step"] for line in found] == [1, 2, 3, 4] and summary(folder)["steps"] == 4
    tolerance = 0.1 if "bf16" in commands[run] else 1e-4  # another machine rounds bf16 in another way
    for name in ("reward", "kl", "entropy", "learning_rate"):
        assert found[2][name] == approx(unbroken[2][name], rel=tolerance, abs=tolerance), name
    assert (folder / "actor/adapter").exists() == ("--actor_lora_dim" in commands[run])


@pytest.mark.parametrize("run", ["sft-unfinished", "ppo-unfinished", "grpo-unfinished", "run-unfinished/rlhf"])
def test_a_stored_checkpoint_exports(commands, run):
    checkpoint = Path(run, "checkpoints/step-2")
    exported = weights(tercet("export", checkpoint, output_dir="exported"))
    name = "model.layers.0.mlp.up_proj" + (".lora_B.default.weight" if "grpo" in run else ".weight")
    stored = load_file(next(checkpoint.glob(f"[am]*.{name}.safetensors")))["weight"]
    (found,) = (it for key, it in exported.items() if key.endswith(name.replace(".default", "")))
    assert torch.equal(found, stored.to(found.dtype))


def test_a_stored_checkpoint_carries_on_under_other_flags(commands):
    longer = {"max_steps": 5, "resume_from": "ppo-unfinished/checkpoints/step-2"}
    assert metrics(tercet(*commands["ppo-unfinished"], **longer, output_dir="ppo-unfinished"), "step") == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_run_whose_rows_a_fix_changes_carries_on_as_its_refusal_says(commands):
    with pytest.raises(UserError, match=r"(?s)data \(the files.*--resume_from (\S+)\)") as refusal:
        tercet(*commands["cut-unfinished"], output_dir="cut-unfinished")
    checkpoint = re.search(r"--resume_from (\S+)\)", str(refusal.value))[1]
    folder = tercet(*commands["cut-unfinished"], resume_from=checkpoint, output_dir="cut-unfinished")
    assert metrics(folder, "step") == [1, 2, 3, 4]


def test_former_defaults_last_through_resume_from(commands, capsys):
    longer = [*commands["default-unfinished"], "--max_steps", "3", "--output_dir", "longer"]
    tercet(*longer, resume_from="default-unfinished/checkpoints/step-2")
    tercet(*longer)
    assert "already holds this run, finished" in (log := capsys.readouterr().err) and "256 for an answer" in log


def test_a_stored_checkpoint_exports_with_the_end_token_that_it_was_trained_with(commands):
    folder = tercet("export", "long-unfinished/checkpoints/step-2", output_dir="exported")
    assert json.loads(Path(folder, "tercet.json").read_text())["contract"]["end_token"] == "<|end|>"


def test_a_stored_checkpoint_that_is_cut_short_is_noticed(commands):
    os.truncate(next(Path("sft-unfinished/checkpoints/step-2").glob("*embed*")), 300)
    with pytest.raises(TercetError, match="damaged"):
        tercet(*commands["sft-unfinished"], output_dir="sft-unfinished")


@pytest.mark.parametrize("run", ["lora", "rlhf", "ppo-unfinished"])
def test_overwrite_deletes_exactly_what_that_format_wrote(commands, run):
    before = {file for file in Path(run).rglob("*") if file.is_file()}
    own = [Path(run, it) for it in ("model_best.safetensors", "actor/net.py", "checkpoints/step-2/notes.txt")]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    started = time.time()
    tercet(*commands["dpo"], overwrite=True, output_dir=run)
    assert all(file.exists() for file in own) and all(it.stat().st_mtime >= started - 1 for it in before if it.exists())
