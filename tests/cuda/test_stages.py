"""Whole stages as users get them by default."""

import pytest
import torch
from pytest import approx

from tercet.utils import hardware
from tercet.utils.generation import cached_attention, fusion
from tests.support import metrics, on_ranks, save_model, stage_flags, summary, tercet, words

pytestmark = pytest.mark.cuda

HOLDINGS = [{}, {"lora_dim": 4}, {"zero_stage": 1}, {"offload": True}, {"zero_stage": 3, "lora_dim": 4}]


@pytest.fixture
def captures(monkeypatch):
    steps, capture = [], hardware.Gpu.capture
    monkeypatch.setattr(hardware.Gpu, "capture", lambda *given: steps.append(given[1]) or capture(*given))
    return steps


@pytest.fixture
def fp16_on_the_standin(monkeypatch):
    import deepspeed

    monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)


@pytest.mark.parametrize("dtype", ["auto", *(pytest.param(it, marks=pytest.mark.slow) for it in ("fp16", "fp32"))])
@pytest.mark.parametrize("flags", HOLDINGS, ids=str)
def test_ppo_runs_on_the_fast_path(train, captures, fp16_on_the_standin, capsys, dtype, flags):
    folder = train("rlhf", dtype=dtype, enable_ema=True, save_steps=2, **flags)
    assert set(summary(folder)["paths"].values()) == {"fast"}
    assert bool(captures) == (dtype != "fp32") and "without CUDA graphs" not in capsys.readouterr().err
    assert max(metrics(folder, "sampler_mismatch")) < (1e-3 if dtype == "fp32" else 0.02)


@pytest.mark.slow
def test_run_with_lora_and_an_added_end_token(assets, tmp_path, captures, capsys):
    flags = {"model_name_or_path": save_model(tmp_path / "model", head_dim=128), "data_path": assets / "pairs.jsonl"}
    flags |= {"add_eot_token": True, "eot_token": "<|end|>", "lora_dim": 4, "gradient_checkpointing": True}
    lengths = {"max_steps": 2, "max_prompt_seq_len": 48, "max_answer_seq_len": 12}
    folder, log = tercet("run", **flags, **lengths, output_dir=tmp_path / "out"), capsys.readouterr().err
    assert f"Device: {hardware.current()}, in bfloat16" in log and "plain path" not in log
    assert all(f"{role} ({folder}" in log for role in ("actor", "critic", "reward/model"))
    assert captures and (folder / "rlhf/actor/adapter").is_dir()


def test_a_failed_capture_leaves_training_on_the_fast_path(train, monkeypatch, capsys):
    expected = train("rlhf", "graphed", dtype="auto")

    def fail(*_):
        raise torch.OutOfMemoryError("no room for a graph")

    monkeypatch.setattr(hardware.Gpu, "capture", fail)
    folder = train("rlhf", dtype="auto")
    assert summary(folder)["fast_path"] and capsys.readouterr().err.count("without CUDA graphs: no room") == 1
    assert metrics(folder, "reward")[0] == approx(metrics(expected, "reward")[0], abs=1e-4)


def test_graphs_that_decode_wrongly_are_given_up_before_the_fast_path_is(train, monkeypatch, capsys):
    step = hardware.Gpu.capture

    def capture_with_a_fault(self, decode, pool):
        replay, decoder = step(self, decode, pool), decode.func.__self__
        return lambda: (replay(), decoder.latest[1].sub_(1))

    monkeypatch.setattr(hardware.Gpu, "capture", capture_with_a_fault)
    folder = train("rlhf", dtype="auto", max_steps=1)
    assert "without CUDA graphs: decoding is off" in capsys.readouterr().err
    assert summary(folder)["fast_path"] and metrics(folder, "sampler_mismatch")[0] < 0.02


def test_shared_prompts_that_decode_wrongly_are_given_up_and_graphs_stay(train, monkeypatch, capsys):
    monkeypatch.setattr(cached_attention, "_merged", lambda outputs, *_: outputs.chunk(2)[0])
    folder = train("rlhf", dtype="auto", max_steps=1, algorithm="grpo", num_generations=2)
    log = capsys.readouterr().err
    assert "without shared prompts: decoding is off" in log and "without CUDA graphs" not in log
    assert summary(folder)["fast_path"] and metrics(folder, "sampler_mismatch")[0] < 0.02


def test_without_a_working_compiler_the_graphs_hold_eager_kernels(train, captures, monkeypatch, capsys):
    def fail(_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(hardware.current(), "compiles", True)
    monkeypatch.setattr(fusion, "_compiled", fail)
    folder, log = train("rlhf", dtype="auto", max_steps=2), capsys.readouterr().err
    assert log.count("Decoding without") == log.count("without compiled layers: no compiler") == 1
    assert captures and max(metrics(folder, "sampler_mismatch")) < 0.02


@pytest.mark.slow
def test_two_ranks(assets, train, tmp_path):
    """In the last run, captures fail on the second rank alone."""
    holdings = [
        {"lora_dim": 4},
        {"zero_stage": 2},
        {"zero_stage": 3},
        {"zero_stage": 3, "unpin_actor_parameters": True},
    ]
    half = {"dtype": "auto", "per_device_generation_batch_size": 4}
    commands = [
        words("rlhf", **stage_flags("rlhf", assets, output_dir=tmp_path / str(index), **half | flags))
        for index, flags in enumerate([*holdings, {}])
    ]
    output = on_ranks(tmp_path, commands, gpus=True, program=__file__)
    assert output.count("without CUDA graphs: only here") == output.count("without CUDA graphs") == 1
    alone = train("rlhf", dtype="auto")
    for index in range(len(commands)):
        folder = tmp_path / str(index)
        assert set(summary(folder)["paths"].values()) == {"fast"} and max(metrics(folder, "sampler_mismatch")) < 0.02
        assert metrics(folder, "entropy")[0] == approx(metrics(alone, "entropy")[0], rel=0.2)


if __name__ == "__main__":  # one rank of test_two_ranks
    import os
    import runpy

    from tercet.utils.run import loop
    from tests.support import ROOT

    def fail(*_):
        raise RuntimeError("only here")

    def run(flags, *makers, run=loop.run):
        if flags.folder.endswith("4") and os.environ["RANK"] == "1":
            hardware.Gpu.capture = fail
        run(flags, *makers)

    loop.run = run
    runpy.run_path(str(ROOT / "tests/cluster/run_commands.py"), run_name="__main__")
