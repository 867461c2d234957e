"""Kills each stage, and step 3 with tools, at random moments, runs it again, and compares it with an unbroken run.

    PYTHONPATH=. .venv/bin/python tests/cluster/kill_check.py --kills 20

A third of the kills come during a save, and a third during the final export.
Each run is a fork of this process, which spares it the imports.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

import torch

from tercet.training.cli import COMMANDS
from tests.support import make_assets, metrics, same_weights, stage_flags, summary, tercet
from tests.training.tools import caller_flags, make_caller

STEPS = 5
SIGNS = {
    "anywhere": "*",
    "save": "checkpoints/.partial-*",
    "export": ".partial-*",
}


def start(function, *arguments, **flags):
    def quietly():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        function(*arguments, **flags)

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    return process


def finish(function, *arguments, **flags):
    began = time.monotonic()
    process = start(function, *arguments, **flags)
    process.join()
    assert process.exitcode == 0, (arguments, flags)
    return time.monotonic() - began


def shows(folder, moment):
    return any(folder.glob(SIGNS[moment]))


def state_of(folder):
    if (folder / "summary.json").exists():
        return "finished"
    return next((moment for moment in ("export", "save") if shows(folder, moment)), "elsewhere")


def check(case, assets, kills, generator):
    stage, own = ("rlhf", caller_flags(assets / "caller")) if case == "tools" else (case, {})

    def flags(name, zero_stage):
        sharding = dict.fromkeys(
            ["actor_zero_stage", "critic_zero_stage"] if stage == "rlhf" else ["zero_stage"], zero_stage
        )
        extra = {"enable_ema": True, "kl_target": 1, "eval_interval": 2} if stage == "rlhf" else {}
        saving = {"output_dir": assets / f"{case}-{name}", "max_steps": STEPS, "save_steps": 2}
        return (own or stage_flags(stage, assets)) | saving | sharding | extra

    seconds = {it: finish(tercet, stage, **flags(f"unbroken-{it}", it)) for it in range(min(kills, 4))}
    landed = Counter()
    for kill in range(kills):
        moment, zero_stage = list(SIGNS)[kill % 3], kill % 4
        folder, unbroken = assets / f"{case}-{kill}", assets / f"{case}-unbroken-{zero_stage}"
        process = start(tercet, stage, **flags(kill, zero_stage))
        if moment == "save" and generator.random() < 0.5:  # the second save, with a checkpoint to fall back on
            while process.is_alive() and not (folder / "checkpoints/step-2").exists():
                time.sleep(0.001)
        while process.is_alive() and not shows(folder, moment):
            time.sleep(0.001)
        time.sleep(generator.uniform(0, 0.5 * seconds[zero_stage] if moment == "anywhere" else 0.01))
        process.kill()
        process.join()
        landed[state_of(folder)] += 1
        finish(tercet, stage, **flags(kill, zero_stage))
        assert same_weights(folder, unbroken), folder
        assert metrics(folder, "step") == list(range(1, STEPS + 1)), folder
        assert summary(folder)["after"] == summary(unbroken)["after"], folder
    print(f"{case}: bit-identical after {kills} kills {dict(landed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--cases", nargs="+", default=["sft", "reward", "rlhf", "tools"])
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")  # CUDA does not survive a fork
    torch.set_num_threads(1)
    for module in ("deepspeed", "torch.utils.tensorboard", "transformers.models.llama.modeling_llama"):
        import_module(module)
    for stage in ("sft", "reward", "rlhf"):
        import_module(f"tercet.training.{COMMANDS[stage][0].replace('main:main', 'train')}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        finish(make_assets, scratch)
        finish(make_caller, Path(scratch, "caller"))
        for case in parser.parse_args().cases:
            check(case, Path(scratch), parser.parse_args().kills, random.Random(0))
