"""Half precision where it matters: in sums of gradients, and in what is saved."""

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file

from tercet.utils import distributed
from tercet.utils.engine.role import Role
from tercet.utils.models.networks import Policy
from tercet.utils.models.rounding import round_stochastically
from tercet.utils.models.spec import inspect_model
from tercet.utils.options.flags import Flags, ModelOptions
from tercet.utils.tokens.contract import settle_contract
from tests.exports import reported_and_reloaded, share_kept
from tests.support import ROOT, reworded, save_model, stored

pytestmark = pytest.mark.cuda

REWARD = f"{ROOT}/tests/training/rewards.py:letter"
SHARDINGS = [{"zero_stage": stage} for stage in range(4)] + [{"offload": True}, {"zero_stage": 3, "offload": True}]


def first_gradient(folder):
    """Adam's first moment after one update is a tenth of the gradient."""
    return torch.cat(list(stored(folder / "checkpoints/step-1", "model", "exp_avg").values()))


@pytest.mark.parametrize(
    "flags", [{"lora_dim": 4}, *(pytest.param(it, marks=pytest.mark.slow) for it in SHARDINGS)], ids=str
)
def test_64_micro_batches_give_the_gradient_of_one(train, assets, flags):
    flags = flags | {"model_name_or_path": assets / "sft", "dtype": "bf16", "max_steps": 1, "save_steps": 1}
    whole = train("sft", "whole", per_device_train_batch_size=64, **flags)
    split = train("sft", "split", per_device_train_batch_size=1, gradient_accumulation_steps=64, **flags)
    whole, split = first_gradient(whole), first_gradient(split)
    assert (split - whole).norm() / whole.norm() < 0.005


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_keeps_the_mean_and_what_needs_no_rounding(dtype):
    exact = torch.tensor([-3.0, -0.5, 0.0, 0.03125, 1.0]).repeat(100_000, 1)
    generator, step = torch.Generator().manual_seed(0), torch.finfo(dtype).eps / 20
    assert torch.equal(round_stochastically(exact, dtype, generator), exact.to(dtype))
    for moved in (exact * (1 + step), exact * (1 - step)):
        assert torch.equal(moved.to(dtype), exact.to(dtype))
        kept = (round_stochastically(moved, dtype, generator).double() - exact).mean(0)
        assert kept.tolist() == approx((moved - exact)[0].tolist(), rel=0.1)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for the rounding errors of a row's weights to cancel, as a real model's do."""
    settings = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
    folder = save_model(tmp_path_factory.mktemp("wide"), **settings)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo"])
@pytest.mark.slow
def test_a_lora_export_gives_the_figures_that_the_run_reported(train, wide, assets, tmp_path, stage):
    data = {
        "data_path": assets / "pairs.jsonl",
        "eval_data_path": reworded(assets / "pairs.jsonl", tmp_path),
        "add_eot_token": None,
    }
    folder = train(stage, model_name_or_path=wide, dtype="bf16", lora_dim=8, max_steps=24, **data)
    (before, after, reloaded), _ = reported_and_reloaded(folder)
    assert abs(reloaded - after) < 0.25 * abs(after - before)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_acts_in_full_however_small_it_is(tmp_path, family):
    spec = inspect_model(str(save_model(tmp_path, family, hidden_size=256)))
    options = ModelOptions(trained=True, lora_dim=4, lora_alpha=6)
    policy = Role(spec, Policy, "language", settle_contract(spec.path, Flags()), options, torch.bfloat16).load(0)
    layer = next(it for it in policy.to(distributed.device()).modules() if hasattr(it, "lora_B"))
    inputs = torch.randn(4000, 256).to(layer.weight).requires_grad_()
    with policy.adapter.disabled():
        without = layer(inputs)
    assert torch.equal(layer(inputs), without)
    first, second = layer.lora_A.default.weight, torch.nn.init.normal_(layer.lora_B.default.weight, std=3e-4)
    wanted = 1.5 * inputs.float() @ first.float().T @ second.float().T
    assert wanted.abs().mean() < without.abs().mean() / 2000  # a tenth of bf16's step
    assert ((layer(inputs).float() - without) * wanted).sum().item() == approx(wanted.square().sum().item(), rel=0.05)
    base = inputs.float() @ (layer.weight if family == "gpt2" else layer.weight.T).float()
    gradients = (
        torch.autograd.grad(it, [inputs, first, second], without.to(it)) for it in (layer(inputs), base + wanted)
    )
    assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(*gradients, strict=True))


@pytest.mark.parametrize("lora_dim", [8, 0])
@pytest.mark.slow
def test_step_3s_exports_hold_the_update(train, wide, lora_dim):
    flags = {"actor_model_name_or_path": wide, "critic_model_name_or_path": None, "reward_function": REWARD}
    flags |= {"algorithm": "grpo", "dtype": "bf16", "enable_ema": True, "ema_decay": 0.9, "eval_interval": 1}
    folder = train("rlhf", **flags, lora_dim=lora_dim, actor_learning_rate=1e-4, max_steps=5, save_steps=5)
    if lora_dim:
        for export in (folder / "actor", folder / "actor_ema"):
            assert share_kept(wide, export) == approx(1, abs=0.1)
        return
    start, saved = (load_file(it / "model.safetensors") for it in (wide, folder / "actor_ema"))
    name = "model.layers.0.mlp.up_proj.weight"
    average = stored(folder / "checkpoints/step-5", "ema")[f"model.{name}"]
    wanted, found = (it.float().flatten() - start[name].float().flatten() for it in (average, saved[name]))
    assert wanted @ found / (wanted @ wanted) == approx(1, abs=0.03)
