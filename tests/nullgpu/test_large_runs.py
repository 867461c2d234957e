"""Mixtures of experts and long answers, at their real sizes. What the dry run accepts or advises must fit."""

import re

import pytest
from pytest import approx

from tercet.utils.models import spec
from tests.nullgpu import shapes
from tests.support import function, tercet

GRPO = {"algorithm": "grpo", "reward_function": function("letter")}


@pytest.fixture
def advised(capsys, monkeypatch):
    """The flags that a dry run for one 80 GB card advises, if any."""
    monkeypatch.setattr(spec, "_holds_weights", lambda _: True)

    def ask(stage, **flags):
        tercet(stage, **flags, dry_run=True, device_memory_gb=79)
        report = capsys.readouterr().out
        advice = re.search("It should with: (.*)", report)
        assert advice or "does not fit" not in report
        return advice[1].split() if advice else []

    return ask


@pytest.mark.parametrize(("shape", "card"), [("gpt-oss-20b", "h100"), ("Qwen3-30B-A3B", "a100")])
def test_lora_sft_on_experts(two_steps, advised, model, pairs, shape, card):
    flags = {"model_name_or_path": model(shape), "data_path": pairs(40, 1000, 3000), "lora_dim": 16, "max_eval_rows": 2}
    report = two_steps("sft", *advised("sft", **flags), card=card, **flags)
    assert report["given_up"] == [] and report["peak_gib"] == approx(report["estimated_gib"], rel=0.1)


@pytest.mark.parametrize(("shape", "card"), [("gpt-oss-20b", "a100"), ("Qwen3-30B-A3B", "h100")])
def test_lora_grpo_on_experts(two_steps, advised, model, pairs, shape, card):
    flags = {"actor_model_name_or_path": model(shape), "data_path": pairs(40), "lora_dim": 16, **GRPO}
    flags |= {"max_answer_seq_len": 1024, "max_eval_rows": 2}
    assert two_steps("rlhf", *advised("rlhf", **flags), card=card, **flags)["given_up"] == []


@pytest.mark.parametrize("shape", ["Qwen3-30B-A3B", "gpt-oss-20b"])
def test_experts_keep_graphs_and_compiled_layers_on_a_4090(two_steps, model, pairs, shape):
    """The other two cards have whole models above, and dense models are among the recipes."""
    flags = {"actor_model_name_or_path": model(shape, num_hidden_layers=4), "data_path": pairs(16), "lora_dim": 16}
    flags |= {"max_answer_seq_len": 64, "per_device_generation_batch_size": 4, "eval_fraction": 0}
    assert two_steps("rlhf", card="4090", **flags, **GRPO)["given_up"] == []


def test_16_answers_of_32k_tokens_on_one_h100(two_steps, model, pairs):
    flags = {"actor_model_name_or_path": model("Llama-3.1-8B"), "data_path": pairs(4, 1000), "eval_fraction": 0}
    flags |= {"num_generations": 16, "per_device_generation_batch_size": 1, "max_answer_seq_len": 32768}
    report = two_steps("rlhf", lora_dim=16, gradient_checkpointing=True, **flags, **GRPO)
    assert report["given_up"] == [] and report["peak_gib"] > 65  # the cache has taken what is free


def test_dapos_sizes_in_full_on_eight_h100s(two_steps, model, pairs):
    """512 prompts get 16 answers each, which are trained in 16 updates."""
    flags = {"actor_model_name_or_path": model("Llama-3.1-8B"), "data_path": pairs(1024, 2000), "eval_fraction": 0}
    flags |= {"num_generations": 16, "per_device_generation_batch_size": 4, "generation_batches": 16}
    flags |= {"max_answer_seq_len": 20480, "zero_stage": 2, "gradient_checkpointing": True}
    report = two_steps("rlhf", ranks=8, tool={"answer_tokens": 3000}, **flags, **GRPO | {"algorithm": "dapo"})
    assert "each with 8192 answers and 16 update(s)" in report["output"]
    assert report["given_up"] == [] and report["peak_gib"] > 60


def test_the_shapes_have_the_sizes_that_their_names_say(tmp_path):
    import torch
    import transformers

    for name in shapes.SHAPES:
        config = transformers.AutoConfig.for_model(**shapes.SHAPES[name])
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        assert size / 1e9 == approx(float(re.search(r"-([\d.]+)[bB]", name)[1]), rel=0.05), name
