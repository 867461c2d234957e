"""Tercet's forward pass for expert layers: with LoRA, and without the host waits that a CUDA graph forbids."""

import peft
import pytest
import torch
import transformers
from pytest import approx

from tercet.utils import hardware
from tercet.utils.generation.decoder import Size
from tercet.utils.generation.sampler import Sampler
from tercet.utils.models import expert_layers, lora_layers
from tercet.utils.models.expert_layers import GROUPED, STOCK, WITHOUT_WAITS
from tests import families
from tests.cuda import checks
from tests.standin import runtime

SHAPE = {
    "hidden_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 64,
}
FAMILIES = {  # the second stores its stacks transposed, and has biases and a gate of its own
    "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 16, "num_experts_per_tok": 2},
    "gpt_oss": {"intermediate_size": 128, "num_local_experts": 16, "num_experts_per_tok": 2},
}


def build(family, dtype, lora_size=None):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SHAPE, **FAMILIES[family])
    )
    if lora_size is not None:
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=12, lora_alpha=12, target_modules=[], target_parameters=stacks), model
        )
        lora_layers.take_over(model)
    for name, weight in model.named_parameters():
        if "lora_B" in name or name.endswith("proj_bias"):
            weight.data.normal_(std=1).mul_(lora_size if "lora_B" in name else 0.02)
    return model.bfloat16().to(dtype)


def through_experts(model, implementation, tokens=256):
    generator = torch.Generator().manual_seed(1)
    states = torch.randn(tokens, 256, generator=generator).bfloat16().to(model.dtype).requires_grad_()
    shares, chosen = torch.rand(tokens, 16, generator=generator).topk(2)
    model.set_experts_implementation(implementation)
    return states, model.model.layers[0].mlp.experts(states, chosen, shares.bfloat16().to(model.dtype))


@pytest.mark.parametrize("tokens", [2, 40])  # so few that their experts are copied, or so many that all experts run
@pytest.mark.parametrize("lora_size", [None, 0.05])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_are_those_of_transformers(family, lora_size, tokens):
    model, results = build(family, torch.float32, lora_size), []
    for implementation in (STOCK, GROUPED, WITHOUT_WAITS):
        states, outputs = through_experts(model, implementation, tokens)
        weights = [it for it in model.model.layers[0].mlp.experts.parameters() if it.requires_grad]
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), [states, *weights])])
    for found in results[1:]:
        torch.testing.assert_close(found, results[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("implementation", [GROUPED, WITHOUT_WAITS, STOCK])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_update_survives_in_bf16(family, implementation):
    def change(dtype):
        before, after = (through_experts(build(family, dtype, size), implementation)[1] for size in (0.0, 1e-4))
        return after.detach().float() - before.detach().float()

    exact, found = change(torch.float32), change(torch.bfloat16)
    assert float((exact * found).sum() / exact.square().sum()) == approx(1, abs=0.05)


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_a_run_never_merges_its_adapter_into_the_experts(train, tmp_path, monkeypatch, path):
    """peft's own forward pass would, and would round most of the update away."""
    entered, add = [], lora_layers._AdaptedExperts.added_to
    monkeypatch.setattr(lora_layers._AdaptedExperts, "added_to", lambda *given: entered.append(1) or add(*given))
    monkeypatch.setattr(peft.tuners.lora.ParamWrapper, "_activate_lora", lambda *_: pytest.fail("peft's path"))
    if path == "plain":
        monkeypatch.setattr("tercet.utils.models.verify.SERVED_LAYERS", set())
    start = families.save(families.small_config("qwen3_moe"), tmp_path / "start")
    folder = train("sft", model_name_or_path=start, lora_dim=2, add_eot_token=None, max_steps=1, dtype="bf16")
    assert entered and f'"model": "{path}"' in (folder / "summary.json").read_text()


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_decode_in_graphs_where_the_grouped_product_waits(tmp_path, monkeypatch, family):
    """As on an A100. A real GPU of that kind needs no help to act so."""
    monkeypatch.setattr(runtime, "ALSO_WAITING", {torch.ops.aten._grouped_mm.default})
    policy = checks.load(families.save(families.small_config(family, vocab_size=416), tmp_path))
    if hardware.current().place.type == "cpu":
        assert expert_layers.implementation_for_graphs(hardware.current(), torch.bfloat16) == WITHOUT_WAITS
    sampler = Sampler(checks.RULE, Size(6, 200, grouped=True))
    answers = sampler.sample(policy, checks.REQUESTS[:8])
    assert "CUDA graphs" in sampler.means(policy) and checks.mismatch(policy, checks.REQUESTS[:8], answers) < 0.05
    assert policy.model.config._experts_implementation == GROUPED
