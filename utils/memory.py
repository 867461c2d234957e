"""An estimate of the peak memory on one device, and the flags that would make a run fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psutil
import torch

from tercet.utils.engine.role import Role
from tercet.utils.engine.sharing import token_budget
from tercet.utils.launch import planned_ranks
from tercet.utils.models.head import LOGITS_PER_CHUNK
from tercet.utils.plan import Plan

GIB = 2**30
LORA_RANK = 16


def capacity(plan: Plan[Any]) -> float:
    if plan.flags.device_memory_gb:
        return plan.flags.device_memory_gb * GIB
    return torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else psutil.virtual_memory().total


def estimate(plan: Plan[Any]) -> dict[str, float]:
    """Bytes at the peak, by what holds them."""
    ranks, roles = planned_ranks(plan.flags), plan.roles.values()
    trained = [role for role in roles if role.options.trained]
    row_tokens = int(plan.train.tokens.max()) + plan.answer_tokens
    # A full micro-batch of somewhat longer rows than the mean, but at least the longest row.
    typical = (plan.train.tokens.mean() + plan.answer_tokens) * plan.micro_batch_rows
    tokens = max(min(token_budget(plan.flags), 1.25 * typical, row_tokens * plan.micro_batch_rows), row_tokens)
    parts = {
        "weights": sum(_weights(role, ranks) for role in roles),
        "optimizer": sum(_optimizer(role, ranks) for role in trained),
        "gradients and activations": max(_training(role, ranks, tokens) for role in trained),
    }
    if plan.cache_slots:
        actor = plan.roles["actor"]
        parts["generation"] = plan.cache_slots * row_tokens * cache_per_token(actor)
        if actor.options.zero_stage == 3 and gathers_actor(plan):
            parts["generation"] += actor.census.total * actor.dtype.itemsize
        if plan.flags.enable_ema and not plan.flags.offload_reference_model:
            parts["weights"] += 4 * actor.census.trained / ranks
    return parts


def gathers_actor(plan: Plan[Any]) -> bool:
    """Under ZeRO-3, whether rollouts use a whole copy of the actor or decode from its shards."""
    actor = plan.roles["actor"]
    return not plan.flags.unpin_actor_parameters and actor.census.total * actor.dtype.itemsize < capacity(plan) / 3


def flags_that_fit(plan: Plan[Any]) -> list[str] | None:
    """Flags to add, those that leave the result alone first. None if all of them together are not enough."""
    added: list[str] = []
    for flags, smaller in _economies(plan):
        if sum(estimate(smaller).values()) < sum(estimate(plan).values()):
            plan = smaller
            added = [flag for flag in added if flag.split()[0] not in {new.split()[0] for new in flags}] + flags
        if sum(estimate(plan).values()) <= capacity(plan):
            return added
    return None


def _economies(plan: Plan[Any]) -> Iterator[tuple[list[str], Plan[Any]]]:
    """Cumulative changes, each with the flags that it adds."""
    sharding: list[dict[str, Any]] = [{"zero_stage": 2}, {"zero_stage": 3}] if planned_ranks(plan.flags) > 1 else []
    for change in ({"gradient_checkpointing": True}, *sharding, {"offload": True}, {"lora_dim": LORA_RANK}):
        ((name, value),) = change.items()
        flags, roles = [], {}
        for label, role in plan.roles.items():
            options = role.options
            if options.trained and not getattr(options, name) >= (value if name == "zero_stage" else 1):
                flag = "--offload" if name == "offload" else f"--{options.prefix}{name}"
                flags.append(flag if value is True else f"{flag} {value}")
                options = replace(options, **change)
            elif name == "zero_stage" and value == 3:
                options = replace(options, **change)
            if not (name == "lora_dim" and label == "reference"):  # the actor without its adapters
                roles[label] = role if options == role.options else replace(role, options=options)
        plan = replace(plan, roles=roles)
        yield list(dict.fromkeys(flags)), plan


def _weights(role: Role, ranks: int) -> float:
    size = role.census.total * role.dtype.itemsize
    if role.options.zero_stage < 3:
        return size
    gathered = min(role.census.total, 1e9) * role.dtype.itemsize  # DeepSpeed's stage3_max_live_parameters
    return gathered + (0 if role.options.offload else size / ranks)


def _optimizer(role: Role, ranks: int) -> float:
    """Two Adam moments, and an fp32 master copy unless the weights themselves serve."""
    if role.options.offload:
        return 0.0
    plain = role.options.zero_stage == 0
    return role.census.trained * (8 if plain and role.dtype == torch.float32 else 12) / (1 if plain else ranks)


def _training(role: Role, ranks: int, tokens: float) -> float:
    """Gradients, and the larger of the backward pass and the optimizer step."""
    options, size, config = role.options, role.dtype.itemsize, role.spec.config.get_text_config()
    gradients = role.census.trained * size / (ranks if options.zero_stage >= 2 else 1)
    gradients *= not (options.offload and options.zero_stage >= 2)
    upcast = 0 if options.offload or size == 4 else 4 * role.census.trained / (ranks if options.zero_stage else 1)
    layers, width = config.num_hidden_layers, config.hidden_size
    # A layer keeps about 10 vectors of the model's width, and 1.5 of its inner width for each feed-forward matrix.
    inner = max(role.census.body / layers / width - 3 * width, 0)
    layer = tokens * size * (10 * width + 1.5 * inner)
    activations = layer + layers * tokens * width * size if options.gradient_checkpointing else layers * layer
    logits = min(tokens * config.vocab_size, LOGITS_PER_CHUNK) * (4 if size == 4 else 6) * bool(role.census.head)
    return gradients + max(activations + logits, upcast)


def cache_per_token(role: Role) -> float:
    config = role.spec.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * head_size * role.dtype.itemsize
