"""What a checkpoint is good for: surviving damage and failures, being a model, and carrying a run on."""

import errno
import io
import json
import os
import shutil
import sys

import pytest
import torch
from pytest import approx

from tercet.training.step3_rlhf_finetuning.train import Reinforcement
from tercet.training.step3_rlhf_finetuning.update import Updates
from tercet.utils.engine.trainer import Trainer
from tercet.utils.errors import TercetError, UserError
from tercet.utils.storage import shards
from tests.support import metrics, read_rows, same_weights, summary, tercet

CONSTANT = {"lr_scheduler_type": "constant"}
FUNCTION = """
import helper
def reward(completions, trainer_state, **_):
    assert not ({fails})
    return [helper.score(text) for text in completions]
"""


def zero_a_block(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 64] = bytes(64)
    file.write_bytes(data)


DAMAGE = {
    "truncated": lambda it: os.truncate(next(it.glob("*.safetensors")), 5000),
    "zeroed": lambda it: zero_a_block(next(it.glob("*.safetensors"))),
    "missing": lambda it: next(it.glob("*.safetensors")).unlink(),
    "state": lambda it: (it / "state.json").write_text(
        (it / "state.json").read_text().replace('"step": 2', '"step": 1')
    ),
    "no state": lambda it: (it / "state.json").unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_older_one(train, interrupted, tmp_path, capsys, kind):
    interrupted("sft", 2, save_steps=1)
    DAMAGE[kind](newest := tmp_path / "out/checkpoints/step-2")
    with pytest.raises(UserError, match="damaged"):
        tercet("export", newest, output_dir=tmp_path / "exported")
    folder, log = train("sft", save_steps=1), capsys.readouterr().err
    assert "step-2 is damaged" in log and "Falling back" in log and "checkpoints/step-1" in log
    assert same_weights(folder, train("sft", "unbroken")) and metrics(folder, "step") == [1, 2, 3]
    assert shards.damage(newest) is None


def test_if_all_are_damaged_only_overwrite_starts_again(train, interrupted, tmp_path):
    interrupted("sft", 2)
    DAMAGE["zeroed"](tmp_path / "out/checkpoints/step-2")
    with pytest.raises(TercetError, match=r"Every checkpoint.*--overwrite"):
        train("sft")
    assert metrics(train("sft", overwrite=True), "step") == [1, 2, 3]


def test_large_tensors_are_split_over_files(train, interrupted, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 10_000)
    interrupted("sft", 2)
    assert max(it.stat().st_size for it in (tmp_path / "out/checkpoints/step-2").glob("rank-*")) < 12_000
    assert same_weights(train("sft"), train("sft", "unbroken"))


def test_a_full_disk_leaves_the_previous_checkpoint_usable(train, tmp_path, monkeypatch):
    def filling(file, tensors, write=shards._write):
        write(file, tensors)
        if (tmp_path / "out/checkpoints/step-1").exists():
            os.truncate(file, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(TercetError, match="the disk is full"):
        patch.setattr(shards, "_write", filling)
        train("sft", save_steps=1, keep_checkpoints=1)
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-1"]
    assert metrics(train("sft"), "step") == [1, 2, 3]
    assert same_weights(tmp_path / "out", train("sft", "unbroken"))


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"),
    [
        (Updates, "__call__", 3, 2),
        (Reinforcement, "evaluate", 3, 2),
        (Reinforcement, "evaluate", 4, 3),
        (Trainer, "export", 1, 3),
    ],
    ids=["in a step", "in an evaluation", "in the last evaluation", "in the export"],
)
@pytest.mark.slow
def test_a_failure_saves_first_and_changes_nothing(train, tmp_path, monkeypatch, owner, method, call, saved):
    flags, calls, works = {"eval_interval": 1, "kl_target": 1, "kl_horizon": 8}, [], getattr(owner, method)

    def fails_once(*given):
        calls.append(given)
        return 1 / 0 if len(calls) == call else works(*given)

    monkeypatch.setattr(owner, method, fails_once)
    with pytest.raises(ZeroDivisionError):
        train("rlhf", **flags)
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == [f"step-{saved}"]
    resumed, unbroken = train("rlhf", **flags), train("rlhf", "unbroken", **flags)
    assert same_weights(resumed, unbroken) and summary(resumed)["verdict"] == summary(unbroken)["verdict"]
    lines = [[line.get("eval/reward") for line in read_rows(it / "metrics.jsonl")] for it in (resumed, unbroken)]
    assert lines[0] == lines[1]


def test_a_failure_inside_the_optimizer_saves_nothing(train, tmp_path, monkeypatch):
    step, calls = torch.optim.AdamW.step, []
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda *it: (step(*it), calls.append(1), 1 / (len(calls) - 2)))
    with pytest.raises(ZeroDivisionError):
        train("sft")
    assert not (tmp_path / "out/checkpoints").exists()


@pytest.mark.parametrize(
    ("stage", "flags", "model"),
    [
        ("sft", {"zero_stage": 3}, "."),
        ("sft", {"lora_dim": 4, "dtype": "bf16"}, "."),
        ("reward", {"lora_dim": 4}, "."),
        ("dpo", {"dtype": "bf16", "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}, "."),
        ("rlhf", {"lora_dim": 4}, "actor"),
        ("rlhf", {"enable_ema": True, "dtype": "bf16"}, "actor_ema"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_last_checkpoint_exports_the_runs_own_model(train, tmp_path, stage, flags, model):
    folder, chosen = train(stage, **flags), {"weights": "ema"} if model == "actor_ema" else {}
    exported = tercet("export", folder / "checkpoints/step-3", output_dir=tmp_path / "new/model", **chosen)
    assert same_weights(exported, folder / model)
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        assert (exported / name).read_text() == (folder / model / name).read_text()
    cards = [json.loads((it / "tercet.json").read_text()) for it in (exported, folder / model)]
    assert cards[0]["contract"] == cards[1]["contract"]
    with pytest.raises(UserError, match="not empty"):
        tercet("export", folder / "checkpoints/step-3", output_dir=exported)


def test_an_export_finds_a_starting_model_that_has_moved(train, assets, tmp_path):
    folder = train("sft", model_name_or_path=shutil.copytree(assets / "base", tmp_path / "start"))
    (tmp_path / "start").rename(tmp_path / "moved")
    checkpoint = shutil.copytree(folder / "checkpoints/step-3", tmp_path / "alone")
    for start, message in ((None, "needs the model that its run started from"), (assets / "sft", "is not the model")):
        with pytest.raises(UserError, match=message):
            tercet("export", checkpoint, output_dir=tmp_path / "model", model_name_or_path=start)
    tercet("export", checkpoint, output_dir=tmp_path / "model", model_name_or_path=tmp_path / "moved")
    assert same_weights(tmp_path / "model", folder)


def test_a_checkpoint_is_accepted_wherever_a_model_is(train, assets, capsys, monkeypatch):
    sft, reward = (max((assets / it / "checkpoints").iterdir()) for it in ("sft", "reward"))
    found = train("rlhf", actor_model_name_or_path=sft, critic_model_name_or_path=reward)
    assert same_weights(found, train("rlhf", "from-models"))
    said = []
    for actor, scorer in ((sft, reward), (assets / "sft", assets / "reward")):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        tercet("chat", path=actor, max_new_tokens=8)
        tercet("score", model_name_or_path=scorer)
        said.append(capsys.readouterr().out)
    assert said[0] == said[1]


@pytest.mark.parametrize("where", ["out", "branch"])
@pytest.mark.parametrize("stage", ["dpo", "rlhf"])
@pytest.mark.slow
def test_resume_from_extends_a_finished_run_with_its_optimizer_and_reference(train, interrupted, stage, where):
    origin = train(stage, max_steps=2, **CONSTANT) / "checkpoints/step-2"
    with pytest.raises(UserError, match=f"--resume_from {origin}"):
        train(stage, max_steps=5, **CONSTANT)
    flags = CONSTANT | {"max_steps": 5, "resume_from": origin, "save_steps": 1, "keep_checkpoints": 1}
    interrupted(stage, 4, name=where, **flags)
    folder, unbroken = train(stage, where, **flags), train(stage, "unbroken", max_steps=5, **CONSTANT)
    assert same_weights(*(it / ("actor" if stage == "rlhf" else ".") for it in (folder, unbroken)))
    assert metrics(folder, "step") == [1, 2, 3, 4, 5][2 * (where == "branch") :] and shards.damage(origin) is None
    (record,) = json.loads((folder / "run.json").read_text())["resumed_from"]
    assert record == {"checkpoint": str(origin), "step": 2, "changes": ["--max_steps: was 2, now 5"]}
    written = (folder / "summary.json").stat().st_mtime_ns
    assert (train(stage, where, **flags) / "summary.json").stat().st_mtime_ns == written


def test_resume_from_refuses_what_would_lose_work_or_not_fit(train, assets, tmp_path):
    steps = train("sft", save_steps=1, keep_checkpoints=3) / "checkpoints"
    for flags, message in [
        ({"resume_from": steps / "step-1", "learning_rate": 0.1}, "holds later checkpoints"),
        ({"resume_from": steps / "step-3", "max_steps": 2}, "Raise --max_steps"),
        ({"resume_from": steps / "step-3", "lora_dim": 2}, "--lora_dim was 0"),
        ({"resume_from": steps / "step-3", "model_name_or_path": assets / "sft"}, "starting weights of the model was"),
        ({"resume_from": steps.parent, "name": "new"}, "Did you mean .*step-3"),
    ]:
        with pytest.raises(UserError, match=message):
            train("sft", **flags)
    folder = train("sft", resume_from=steps / "step-1", learning_rate=0.1, overwrite=True, **CONSTANT)
    assert metrics(folder, "learning_rate") == approx([1e-3, 0.1, 0.1])


@pytest.fixture
def own_reward(tmp_path, monkeypatch):
    """A function that imports its neighbour, which is forgotten between runs as a new process would."""

    def write(fails="False", score="text.count('e')"):
        monkeypatch.delitem(sys.modules, "helper", raising=False)
        (tmp_path / "helper.py").write_text(f"def score(text):\n    return {score}\n")
        (tmp_path / "reward.py").write_text(FUNCTION.format(fails=fails))
        return {
            "critic_model_name_or_path": None,
            "algorithm": "grpo",
            "reward_function": f"{tmp_path}/reward.py:reward",
        }

    monkeypatch.setattr("sys.path", list(sys.path))
    return write


def test_a_run_carries_on_after_its_reward_function_is_mended(train, own_reward, tmp_path):
    with pytest.raises(UserError, match="AssertionError"):
        train("rlhf", **own_reward(fails="trainer_state.global_step == 3"))
    with pytest.raises(UserError, match=r"(?s)code of reward/reward.*--resume_from \S+step-2"):
        train("rlhf", **own_reward())
    folder = train("rlhf", **own_reward(), resume_from=tmp_path / "out/checkpoints/step-2")
    unbroken = train("rlhf", "unbroken", **own_reward())
    assert same_weights(folder, unbroken) and summary(folder)["verdict"] == summary(unbroken)["verdict"]


def test_under_another_reward_the_start_is_measured_again(train, own_reward):
    first = train("rlhf", "first", **own_reward())
    flags = own_reward(score="-100 - len(text)") | {"max_steps": 4}
    folder = train("rlhf", **flags, resume_from=first / "checkpoints/step-3", enable_ema=True)
    assert summary(folder)["before"]["reward"] < -100 and summary(folder)["best"]["reward"] < -100
    assert metrics(folder, "reward_spread") == approx([1], abs=0.2)


def test_what_used_to_pass_unseen_is_a_change(train, interrupted, own_reward, tmp_path):
    interrupted("rlhf", 1, **own_reward())
    (tmp_path / "text.txt").write_text("zzz qqq zzz\n" * 100)
    with pytest.raises(UserError, match="--unsupervised_dataset_name: was None"):
        train("rlhf", **own_reward(), unsupervised_dataset_name=tmp_path / "text.txt")
    with pytest.raises(UserError, match="modules imported by reward/reward"):
        train("rlhf", **own_reward(score="len(text)"))
