"""What scripts/null_gpu.sh reports and writes."""

import json

import pytest
from pytest import approx
from safetensors import safe_open

from tests.nullgpu.conftest import NULL_GPU
from tests.support import execute, function, read_rows, write_rows


def test_a_step_is_priced_as_its_arithmetic_says_and_the_export_is_sparse(null_gpu, model, tmp_path):
    rows = [{"prompt": f"{at:02}", "completion": "~" * 4080} for at in range(4)]
    flags = {"model_name_or_path": model("Qwen3-0.6B"), "data_path": write_rows(tmp_path / "rows.jsonl", rows)}
    flags |= {"per_device_train_batch_size": 2, "eval_fraction": 0, "max_steps": 2, "output_dir": tmp_path / "out"}
    report = null_gpu("sft", **flags)
    weights, tokens, costs = 0.596e9, 2 * 4090, report["cost_seconds"]
    assert costs["matrix products"] == approx(6 * weights * tokens / 798e12, rel=0.15)
    assert costs["attention"] == approx(3.5 * 2 * 4090 * tokens * 28 * 16 * 128 / 330e12, rel=0.05)
    assert report["step_seconds"] == approx(sum(costs.values())) and 0.15 < report["mfu"] < 0.4
    assert report["peak_gib"] <= report["reserved_gib"] < 1.1 * report["peak_gib"] and 0 < report["host_waits"] < 20
    assert f"{report['reserved_gib']:.1f} reserved" in report["output"]
    with safe_open(export := tmp_path / "out/model.safetensors", "pt") as tensors:
        assert tensors.get_slice("model.embed_tokens.weight").get_shape() == [151936, 1024]
    assert export.stat().st_size == approx(2 * weights, rel=0.01)
    assert sum(file.stat().st_blocks * 512 for file in (tmp_path / "out").rglob("*")) < 2**24


def test_generate_forces_the_answers_lengths(null_gpu, model, pairs, tmp_path):
    flags = {"model_name_or_path": model("Qwen3-0.6B", num_hidden_layers=2), "data_path": pairs(64)}
    flags |= {"max_new_tokens": 4000, "reward_function": function("letter"), "output_path": tmp_path / "answers.jsonl"}
    report = null_gpu("generate", tool={"answer_tokens": 1000}, **flags)
    lines = read_rows(tmp_path / "answers.jsonl")
    lengths = sorted(line["generated_tokens"] for line in lines)
    assert lengths[32] == approx(1000, rel=0.3) and lengths[-1] > 3 * lengths[5]
    assert all(line["generated_stopped"] for line in lines) and report["given_up"] == []
    assert report["host_waits"] == approx(lengths[-1] / 8, rel=0.5)  # one for every eight steps


def test_what_other_code_holds_is_not_given_to_the_cache(two_steps, model, pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    (tmp_path / "judge.py").write_text(
        "import torch\nweights = torch.empty(12 * 2**30, dtype=torch.uint8, device='cuda')\n"
        "def judge(completions):\n    return [0] * len(completions)\n"
    )
    flags = {"actor_model_name_or_path": model("Qwen3-0.6B"), "data_path": pairs(32), "eval_fraction": 0}
    flags |= {"algorithm": "grpo", "reward_function": f"{tmp_path}/judge.py:judge", "max_answer_seq_len": 2048}
    report = two_steps("rlhf", card="4090", lora_dim=16, gradient_checkpointing=True, others_gib=12, **flags)
    assert "of which 12 are already in use" in report["output"] and report["peak_gib"] > 18


def test_offloading_runs_and_a_finished_folder_is_not_reported_as_fitting(null_gpu, two_steps, model, pairs, tmp_path):
    flags = {"model_name_or_path": model("Qwen3-0.6B", num_hidden_layers=2), "data_path": pairs(80)}
    flags |= {"zero_stage": 3, "offload": True, "eval_fraction": 0, "ranks": 2}
    assert two_steps("sft", **flags)["cost_seconds"]["copies to and from the host"] > 0.01
    again = null_gpu("sft", max_steps=2, output_dir=tmp_path / "out", **flags)
    assert again["steps"] == 0 and "No step ran" in again["output"]


def test_trls_trainers_are_priced_beside_tercets(tmp_path):
    talk = "\n\nHuman: " + "word " * 60 + "\n\nAssistant: "
    rows = [{"chosen": talk + "word " * 9 * count, "rejected": talk + "no"} for count in range(9)]
    program = ["python", "-m", "tests.nullgpu.versus_trl", write_rows(tmp_path / "hh.jsonl", rows), "--layers", 1]
    execute(NULL_GPU, *program, "--cases", "sft_full", "dpo_real", "grpo_real", "--json", tmp_path / "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    ours, theirs, liger = (found[side]["sft_full"]["cost_seconds"] for side in ("tercet", "trl", "trl_with_liger"))
    assert theirs["attention"] == liger["attention"] == approx(ours["attention"], rel=0.01)
    ours_uneven, theirs_uneven = (found[side]["grpo_real"]["cost_seconds"] for side in ("tercet", "trl"))
    assert theirs_uneven["attention"] == approx(ours_uneven["attention"], rel=0.1)  # neither attends to padding
    assert liger["other operators"] < theirs["other operators"]
    assert all(0.5 < case["seconds"] / found["tercet"][name]["seconds"] < 4 for name, case in found["trl"].items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give a command"), (["--ranks", "0", "sft"], "above 0"), (["sft", "--card", "a100"], "goes before")],
)
def test_mistakes_are_refused(arguments, message):
    assert message in execute(NULL_GPU, *arguments, status=2)
