"""Every bundled GPU recipe runs at its real size on its card, with rows that reach its length limits."""

import re

import pytest
from pytest import approx

from tests.support import ROOT, function


def test_these_are_all_the_gpu_recipes():
    recipes = {file.stem for file in (ROOT / "configs").glob("*.yaml") if re.search("Qwen|Llama", file.read_text())}
    assert recipes == {"0.5b_one_gpu", "8b_lora_one_gpu", "8b_one_node", "70b_multi_node", "8b_4bit_grpo", "gsm8k"}


@pytest.mark.parametrize(
    ("recipe", "shape", "card", "rows", "length"),
    [
        ("0.5b_one_gpu", "Qwen2.5-0.5B", "4090", 400, 1024),
        ("8b_lora_one_gpu", "Llama-3.1-8B", "h100", 400, 1024),
        ("8b_one_node", "Llama-3.1-8B", "a100", 3000, 2048),
    ],
)
def test_three_stages(two_steps, model, pairs, recipe, shape, card, rows, length):
    data = pairs(rows, length * 2 // 3, length // 3 - 30)
    report = two_steps("run", recipe, card=card, model_name_or_path=model(shape), data_path=data, max_eval_rows=16)
    assert [stage["name"] for stage in report["stages"]] == ["sft", "reward", "rlhf"] and report["given_up"] == []
    assert report["ranks"] == (8 if "node" in recipe else 1)


def test_70b_on_eight_nodes(two_steps, model, pairs):
    models = {"model_name_or_path": model("Llama-3.1-70B"), "reward.model_name_or_path": model("Llama-3.1-8B")}
    data = {"data_path": pairs(5400, 1360, 650), "eval_fraction": 0}
    report = two_steps("run", "70b_multi_node", ranks=64, **models, **data)
    assert len(report["stages"]) == 3 and not any("fast path" in entry for entry in report["given_up"])


def test_grpo_in_four_bits_on_24_gb(two_steps, model, pairs):
    given = {"actor_model_name_or_path": model("Llama-3.1-8B"), "data_path": pairs(40, 990, 20), "max_eval_rows": 2}
    report = two_steps("rlhf", card="4090", config="8b_4bit_grpo", reward_function=function("letter"), **given)
    assert report["given_up"] == [] and report["peak_gib"] == approx(report["estimated_gib"], rel=0.15)


def test_gsm8k(two_steps, model, pairs):
    given = {"actor_model_name_or_path": model("Qwen2.5-0.5B"), "data_path": pairs(60, 220, 20), "eval_data_path": []}
    assert two_steps("rlhf", card="4090", config="gsm8k", **given)["given_up"] == []
