"""The code that only a GPU runs: flash attention, CUDA graphs, NCCL and half precision."""

import numpy as np
import pytest
import torch
import transformers

from tercet.utils.batch import Batch, Sample
from tercet.utils.models.head import Distribution
from tercet.utils.models.networks import Policy
from tercet.utils.models.verify import choose_path
from tercet.utils.rollout import sampler as sampler_module
from tercet.utils.rollout.draw import Request, Rule
from tercet.utils.rollout.sampler import Sampler
from tests.support import ARCHITECTURES, PLAIN_PATH, metrics, save_model, summary

pytestmark = pytest.mark.cuda

FAST = [family for family in ARCHITECTURES if family not in PLAIN_PATH]
IDS = np.random.default_rng(0).integers(1, 400, 100)
SAMPLES = [Sample.of(IDS[:20], IDS[20:40]), Sample.of(IDS[:20], IDS[40:45]), Sample.of(IDS[50:51], IDS[51:99])]
REQUESTS = [Request(IDS[seed : 2 * seed + 1], 10 + seed, seed) for seed in range(40)]
RULE = Rule(tuple(range(0, 400, 25)), Distribution(0.8, 390))


def load(folder, dtype):
    policy = Policy(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda())
    assert choose_path(policy) is None
    return policy


@pytest.mark.parametrize("family", FAST)
def test_flash_attention_matches_the_plain_path_in_fp32(family, tmp_path):
    save_model(tmp_path, family)
    batch, fast, plain = (
        Batch.pack(SAMPLES, torch.device("cuda")),
        load(tmp_path, torch.bfloat16),
        load(tmp_path, torch.float32),
    )
    plain.set_fast(False)
    outputs = [policy(batch) for policy in (fast, plain)]
    assert (outputs[0] - outputs[1]).abs().mean() < 0.02
    gradients = []
    for policy, output in zip((fast, plain), outputs, strict=True):
        output.sum().backward()
        gradients.append(torch.cat([weight.grad.flatten().float() for weight in policy.parameters()]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@pytest.mark.parametrize("family", FAST)
def test_graphs_decode_as_eager_steps_do_also_after_weights_change_or_move(family, tmp_path, monkeypatch):
    policy, graphed = load(save_model(tmp_path, family), torch.bfloat16), Sampler(RULE, 32, 200, keep_cache=True)
    for change in (lambda it: None, lambda it: it.data.mul_(1.1), lambda it: setattr(it, "data", it.data * 0.9)):
        for weight in policy.parameters():
            change(weight)
        answers = graphed.sample(policy, REQUESTS)
        assert graphed._graphs._graphs
        with monkeypatch.context() as patch:
            patch.setattr(sampler_module, "Graphs", lambda: None)
            eager = Sampler(RULE, 32, 200).sample(policy, REQUESTS)
        assert [it.ids.tolist() for it in answers] == [it.ids.tolist() for it in eager]
        samples = [Sample.of(request.prompt, it.ids) for request, it in zip(REQUESTS, answers, strict=True)]
        trained = policy(Batch.pack(samples, torch.device("cuda")), RULE.distribution).detach().cpu().numpy()
        assert np.abs(trained - np.concatenate([it.log_probs for it in answers])).mean() < 0.02


@pytest.mark.parametrize("dtype", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"actor_zero_stage": 2, "offload": True},
        {"actor_zero_stage": 3, "critic_zero_stage": 3},
        {"actor_lora_dim": 4},
    ],
    ids=str,
)
def test_ppo_runs_on_the_fast_path(train, dtype, flags):
    folder = train("rlhf", dtype=dtype, enable_ema=True, save_steps=2, **flags)
    assert summary(folder)["fast_path"]
    assert max(metrics(folder, "sampler_mismatch")) < (1e-3 if dtype == "fp32" else 0.02)
