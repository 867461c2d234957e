"""Checks from outside: TRL's losses, the benchmark, and installed copies."""

import json
import re
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from tercet.training.step3_rlhf_finetuning.update import Updates
from tests.support import ROOT, environment, execute, metrics, summary, words, write_rows

pytestmark = pytest.mark.slow


def test_losses_equal_trls(train, assets):
    whole = {
        "per_device_train_batch_size": 100,
        "eval_fraction": 0,
        "num_train_epochs": 2,
        "lr_scheduler_type": "constant",
    }
    start = {"model_name_or_path": assets / "sft"}
    ours = {
        "sft": metrics(train("sft", "sft", **whole | start), "loss")[0],
        "reward": metrics(train("reward", "reward", **whole, model_name_or_path=assets / "reward"), "loss")[0],
        "dpo": metrics(train("dpo", "two", **whole | start, beta=0.3), "loss")[1],  # the first is always log 2
    }
    policy = train("dpo", "one", **whole | start, beta=0.3, max_steps=1)
    output = execute(sys.executable, ROOT / "tests/trl_losses.py", assets, policy)
    assert ours == approx(json.loads(next(line for line in output.splitlines() if line.startswith('{"dpo"'))), abs=1e-4)


POLICY_LOSSES = {
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 3.0},
    "dr_grpo": {"loss_type": "dr_grpo", "max_completion_length": 12, "delta": 3.0},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


def test_policy_losses_and_their_gradients_are_trls(train, assets, tmp_path, monkeypatch):
    """The old log-probabilities are disturbed, so that clips and caps are in force."""
    cases, ours, update, noise = [], [], Updates.__call__, np.random.default_rng(0)

    def disturbed(self, experience, targets, number):
        own = experience.rollout.own
        old = [it.log_probs + noise.normal(size=len(it.log_probs)).astype(np.float32) for it in own]
        if self.flags.algorithm == "gspo":  # TRL gives an answer's tokens the mean of their corrections
            own[:] = [replace(it, log_probs=given) for it, given in zip(own, old, strict=True)]
        lists = {"prompts": [it.sample.prompt for it in own], "answers": [it.sample.answer for it in own], "old": old}
        lists |= {"sampled": [it.log_probs for it in own], "advantages": [it[0] for it in targets.advantages]}
        cases.append({name: [it.tolist() for it in rows] for name, rows in lists.items()})
        cases[-1]["config"] = POLICY_LOSSES[self.flags.algorithm]
        return update(self, replace(experience, old=old), targets, number)

    monkeypatch.setattr(Updates, "__call__", disturbed)
    whole = {"dynamic_sampling": "false", "mask_truncated_completions": "false", "max_steps": 1, "eval_fraction": 0}
    for name in POLICY_LOSSES:
        folder = train("rlhf", name, algorithm=name, max_tokens_per_batch=300, max_grad_norm=1e9, **whole)
        ours.append([metrics(folder, figure)[0] for figure in ("loss", "grad_norm")])
        assert metrics(folder, "clip_fraction")[0] > 0.02
    file = write_rows(tmp_path / "cases.jsonl", cases)
    output = execute(sys.executable, ROOT / "tests/trl_policy_losses.py", assets / "sft", file)
    theirs = json.loads(re.search("^losses (.*)", output, re.MULTILINE)[1])
    assert np.array(ours) == approx(np.array(theirs), abs=1e-4)


def test_the_benchmark_runs(tmp_path):
    talk = "\n\nHuman: " + "word " * 20 + "\n\nAssistant: "
    lengths = write_rows(
        tmp_path / "hh.jsonl", [{"chosen": talk + "word " * count, "rejected": talk + "no"} for count in range(9)]
    )
    flags = {
        "shapes": "tiny",
        "cases": "ppo_real",
        "repeats": 1,
        "lengths_from": lengths,
        "json": tmp_path / "out.json",
    }
    execute(sys.executable, *words(ROOT / "scripts/benchmark.py", **flags))
    report = json.loads((tmp_path / "out.json").read_text())
    assert set(report["speedup"]) == {"ppo_real", "ppo_vs_trl"}
    assert set(report["shapes"]["tiny"]["cases"]["ppo_real"]["tercet"]["phases"]) == {"generate", "score", "train"}
    checks = report["shapes"]["tiny"]["checks"]
    assert checks["ppo_real_sampler_mismatch"] < 1e-4
    # Models this small need less than the gigabyte on which the benchmark measures bandwidth, so a side that
    # inherited the benchmark's own peak would show it.
    assert report["shapes"]["tiny"]["cases"]["ppo_real"]["tercet"]["peak_bytes"] < 2**30


def test_the_benchmark_runs_a_lora_actor_alone(tmp_path):
    flags = {"shapes": "tiny-lora", "warmup": 0, "repeats": 1, "json": tmp_path / "out.json"}
    execute(sys.executable, *words(ROOT / "scripts/benchmark.py", **flags))
    found = json.loads((tmp_path / "out.json").read_text())["shapes"]["tiny-lora"]
    assert {case: list(sides) for case, sides in found["cases"].items()} == {"ppo_fixed": ["tercet"]}
    assert found["checks"]["ppo_fixed_sampler_mismatch"] < 1e-4


def test_a_wheel_holds_only_tercet_and_runs_the_quickstart_from_anywhere(assets, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"tercet"}
        wheel.extractall(tmp_path / "site")
    small = {"model_name_or_path": assets / "base", "max_steps": 1, "output_dir": "out"}
    installed = environment(PYTHONPATH=str(tmp_path / "site"))
    output = execute(
        sys.executable, "-m", "tercet.training.cli", *words("run", "quickstart", **small), cwd=tmp_path, env=installed
    )
    assert str(tmp_path / "site/tercet/configs/quickstart_pairs.jsonl") in output
    assert summary(tmp_path / "out/reward")["audit"]["longer_wins_accuracy"] < 0.6
    assert summary(tmp_path / "out/rlhf")["rows"]["overlap"] == 0 and (tmp_path / "out/report.html").exists()
