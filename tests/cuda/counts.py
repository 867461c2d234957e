"""Counts that decide speed on a GPU, and need no clock. `python -m tests.cuda.counts` prints them all as JSON."""

import json
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tercet.training.step3_rlhf_finetuning.train import Reinforcement
from tercet.utils import distributed, hardware
from tercet.utils.engine.role import Role
from tercet.utils.generation.decoder import GPU_STEPS, Decoder, Size
from tercet.utils.generation.draw import Request, Rule
from tercet.utils.generation.fusion import fusing
from tercet.utils.generation.schedule import Schedule
from tercet.utils.generation.spaces import Pool
from tercet.utils.models import chunks
from tercet.utils.models.head import Distribution
from tercet.utils.models.networks import Policy
from tercet.utils.models.spec import inspect_model
from tercet.utils.models.verify import choose_path
from tercet.utils.options.flags import Flags, ModelOptions
from tercet.utils.tokens.contract import settle_contract
from tests import standin
from tests.support import ARCHITECTURES, make_assets, save_model, stage_flags, tercet, write_rows

MODELS = {"llama": ("llama", 0), "qwen3": ("qwen3", 0), "llama with LoRA": ("llama", 8)}
HOLDINGS = {"full": {}, "LoRA": {"lora_dim": 4}, "ZeRO-3": {"zero_stage": 3}}


def policy_of(folder, name, layers):
    family, rank = MODELS[name]
    path = str(save_model(folder, family, **ARCHITECTURES["llama"] | {"num_hidden_layers": layers, "head_dim": 16}))
    options, contract = ModelOptions(trained=True, lora_dim=rank), settle_contract(path, Flags(), "text")
    policy = Role(inspect_model(path), Policy, "language", contract, options, torch.bfloat16).load(0)
    assert choose_path(policy.to(distributed.device())) is None
    return policy


@torch.no_grad()
def kernels_per_layer(folder, name, fused=True):
    """Operators that are no views, and compiled kernels, in a decoding step whose rows share prompts."""
    found = []
    for layers in (2, 4):
        policy = policy_of(folder / f"{name}-{layers}", name, layers)
        decoder = Decoder(policy, Rule((), Distribution()), Size(6, length=64, grouped=True), distributed.device())
        decoder.load([])
        named = torch._inductor.config.patch({"cpp.enable_kernel_profile": True})
        with named, fusing(policy.body) if fused else nullcontext():
            decoder.step(6)
            with torch.profiler.profile() as profiler:
                decoder.step(6)
        found.append(sum(_kernels(event) for event in profiler.events() if event.cpu_parent is None))
    return (found[1] - found[0]) / 2


def _kernels(event):
    inner = sum(map(_kernels, event.cpu_children))
    if not event.name.startswith("aten::"):
        return inner or int("cpp_fused" in event.name)
    operator = getattr(torch.ops.aten, name := event.name.removeprefix("aten::"))
    only_views = "empty" in name or "view" in name or any(getattr(operator, it).is_view for it in operator.overloads())
    return min(inner, 1) if only_views else 1


class Waits(TorchFunctionMode):
    """Counts calls that would make a GPU's host wait: for a value, or for a blocking upload."""

    VALUES = ("item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__")

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        placed = any(isinstance(it, torch.device) for it in (*args, *kwargs.values()))
        # Libraries call `to` on what is on the device already, which the stand-in cannot tell from an upload.
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("tercet.")
        uploads = name == "tensor" or (name == "to" and is_ours)
        if name in self.VALUES or (uploads and placed and not kwargs.get("non_blocking")):
            self.counts["waits"] += 1
        return function(*args, **kwargs)


@contextmanager
def each_iteration(watch=lambda counts: nullcontext()):
    """Yields a list that gets what was counted in each iteration, with the evaluation that follows it."""
    found, step = [Counter()], Reinforcement.step

    def counting(kind, method, name):
        own = getattr(kind, method)
        return patch.object(kind, method, lambda *given: found[-1].update([name]) or own(*given))

    def watched(*given):
        found.append(Counter())
        with watch(found[-1]):
            return step(*given)

    with (
        patch.object(Reinforcement, "step", watched),
        counting(hardware.Gpu, "capture", "captures"),
        counting(hardware.Gpu, "synchronize", "waits"),
        counting(Decoder, "decode", "bursts"),
    ):
        yield found
    del found[0]


def host_waits(assets, folder, prompts=8, **flags):
    """In the third iteration, besides one for each burst of decoding steps."""
    flags |= {"per_device_generation_batch_size": prompts, "eval_fraction": 0, "max_steps": 3, "dtype": "bf16"}
    with each_iteration(Waits) as found:
        tercet("rlhf", **stage_flags("rlhf", assets, output_dir=folder, **flags))
    return found[-1]["waits"] - found[-1]["bursts"]


def late_captures(assets, folder, **flags):
    """From the first iteration on."""
    flags |= {"max_steps": 4, "dtype": "bf16", "per_device_generation_batch_size": 4}
    with each_iteration() as found:
        tercet("rlhf", **stage_flags("rlhf", assets, output_dir=folder, **flags))
    assert len(found) == 4
    return sum(it["captures"] for it in found)


def cache_over_live_tokens(median=1500, limit=8192):
    """Peak over peak, for 8 answers each to 8 prompts of 300 tokens. Only the host's part runs."""
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.7, 64).clip(1, limit).astype(int).tolist()
    peaks = np.zeros(2)

    def decode(jobs, steps):
        held = {stretch for job in jobs for stretch in (job.own, job.shared)}
        peaks[:] = np.maximum(peaks, [sum(it.size for it in held), sum(it.filled for it in held)])
        ids = [[int(job.drawn + step + 1 < lengths[job.request.seed]) for step in range(steps)] for job in jobs]
        return ids, [[0.0] * steps] * len(jobs)

    decoder = SimpleNamespace(space=Pool(64, 64 * limit, True), steps=GPU_STEPS, size=Size(64, length=300 + limit))
    vars(decoder).update(decode=decode, read=Mock(), cache=Mock(), horizon=lambda _: 0, is_recurrent=False)
    schedule = Schedule(decoder, Rule((0,), Distribution()))
    jobs = schedule.submit([Request(np.full(300, at // 8), limit, at) for at in range(64)])
    while schedule.busy:
        for job in schedule.advance():
            schedule.release(job)
    assert [job.drawn for job in jobs] == lengths
    return peaks[0] / peaks[1]


def unprefetched_share(assets, folder, stage="sft", **flags):
    """Of ZeRO-3's fetches in the last four of six steps, while the number of the head's chunks varies."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

    from tercet.utils.engine.trainer import Trainer

    traced, steps, fetch, step = [], [], Coordinator.fetch_sub_module, Trainer.step
    config = write_rows(folder / "zero.json", [{"zero_optimization": {"stage3_param_persistence_threshold": 0}}])

    def watched(self, *given, **settings):
        traced.append(self.is_complete_trace())
        return fetch(self, *given, **settings)

    flags |= {"zero_stage": 3, "max_steps": 6, "eval_fraction": 0, "deepspeed_config": config}
    with (
        patch.object(Coordinator, "fetch_sub_module", watched),
        patch.object(Trainer, "step", lambda *given: steps.append(len(traced)) or step(*given)),
        patch.object(chunks, "LOGITS_PER_CHUNK", 3000),
    ):
        tercet(stage, **stage_flags(stage, assets, output_dir=folder / "out", **flags))
    return 1 - np.mean(traced[steps[len(steps) // 3 - 1] : steps[-1]])


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), {"cache over live tokens": cache_over_live_tokens()}
        assets = make_assets(folder / "assets")
        for stage in ("sft", "dpo", "rlhf"):
            (folder / stage).mkdir()
            found[f"unprefetched share, {stage}"] = unprefetched_share(assets, folder / stage, stage)
        with nullcontext() if hardware.current().is_gpu else standin.installed():
            for model in MODELS:
                found[f"kernels a layer, {model}"] = kernels_per_layer(folder, model)
                found[f"kernels a layer, {model}, eager"] = kernels_per_layer(folder, model, fused=False)
            for holding, flags in HOLDINGS.items():
                found[f"late captures, {holding}"] = late_captures(assets, folder / holding, **flags)
                found[f"host waits, PPO, {holding}"] = host_waits(assets, folder / f"{holding}-waits", 64, **flags)
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
