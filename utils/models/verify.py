"""The fast path is taken only after it has matched the model's own forward pass, as closely as rounding allows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.utils import distributed
from tercet.utils.batch import Batch, Sample
from tercet.utils.errors import UserError, first_line
from tercet.utils.models.attention import DeclinedError, Layer, Packed
from tercet.utils.models.head import LogitCurve
from tercet.utils.models.networks import Capabilities, Network, Policy

NOISE_ALLOWED = 4  # times the model's own. A right path measures about 1, and up to 2.
NEGLIGIBLE = 1e-5  # of the outputs' size
IS_OFF = "is off by"  # in an objection to a result, as against a failure to give any
FAULTS = (RuntimeError, TypeError, ValueError, AttributeError, LookupError)  # from a model that cannot take an input
SERVED_LAYERS = {  # transformers' names
    *("full_attention", "sliding_attention", "chunked_attention", "attention"),
    *("linear_attention", "mamba", "conv", "hybrid", "mlp", "moe"),
}

Recovery = Callable[[], None]
"""Tidies up after a forward pass that raised."""


def choose_path(network: Network, recover: Recovery = lambda: None) -> str | None:
    """Switch to the fast path if it is right for this model. Otherwise, say why not."""
    if not network.packable:
        return "it is not a causal model"
    network.enable(Capabilities())
    reason = objection("its head", lambda: _check_head(network), recover) if isinstance(network, Policy) else None
    reason = reason or objection("packed input", lambda: _check_body(network), recover)
    if reason:
        network.enable(Capabilities(pads=False))
        if fault := objection("its own forward pass", lambda: _check_causality(network), recover):
            raise UserError(f"{network.model.name_or_path} cannot be trained as a causal model: {fault}.")
        pads = not objection("padding", lambda: _check_padding(network), recover)
    network.enable(Capabilities(pads=pads) if reason else hoped_for(network))
    return reason


def hoped_for(network: Network) -> Capabilities:
    """A token's rotary frequencies may depend on its sequence's length, and then no prefix is the same in two."""
    return Capabilities(packs=True, shares_prefix=network.boundaries.rope_switch is None, decodes=True, captures=True)


@torch.no_grad()
def objection(subject: str, check: Callable[[], None], recover: Recovery) -> str | None:
    """What a check found or ran into, on any rank. All ranks must call this together."""
    reason = None
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except (DeclinedError, *FAULTS) as error:
        reason = str(error) if isinstance(error, DeclinedError) else f"{subject} fails ({first_line(error)})"
        recover()
    return next(filter(None, distributed.gather(reason)), None)


@torch.no_grad()
def foreseen_attention(network: Network) -> list[Layer] | None:
    """What the layers of a network without weights ask of attention. None if a check that needs no weights fails."""
    if not network.packable:
        return None
    watched = _Watched(_trial_batch(network, torch.device("meta")), network.sharded, computes=False)
    try:
        _packed_states(network, watched)
    except (DeclinedError, TypeError):
        return None
    except FAULTS:  # it needs values, as a router does, and raised no objection up to there
        pass
    return watched.layers


def require_within_noise(subject: str, found: Tensor, expected: Tensor, jittered: Tensor) -> None:
    """`jittered` is `expected` computed again under `rounding_differently`."""
    gap, noise = (float((other.float() - expected.float()).abs().mean()) for other in (found, jittered))
    if not gap <= NOISE_ALLOWED * noise + NEGLIGIBLE * max(float(expected.float().abs().mean()), 0.1):
        raise DeclinedError(f"{subject} {IS_OFF} {gap:.2g}, where rounding explains {noise:.2g}")


@contextmanager
def rounding_differently(network: Network) -> Iterator[None]:
    """Change the last bit of some embeddings. Every later rounding then falls anew, which shows how much it matters."""

    def jitter(_layer: Any, _inputs: Any, states: Tensor) -> Tensor:
        noise = torch.rand(states.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 0.5
        return (states * (1 + torch.finfo(states.dtype).eps * noise.to(states.device))).to(states.dtype)

    with network.model.get_input_embeddings().register_forward_hook(jitter):
        yield


def _check_head(policy: Policy) -> None:
    """Find what the model does to its output layer's values, by putting known ones in their place."""
    model, layer = policy.model, policy.model.get_output_embeddings()
    ids = _trial_batch(policy, distributed.device()).input_ids[None, :2]
    seen: list[Tensor] = []

    def substitute(_layer: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        seen.extend([inputs[0], LogitCurve.probe(logits)])
        return seen[-1].clone()

    with layer.register_forward_hook(substitute):
        logits = model(input_ids=ids, use_cache=False).logits
    states, probe = seen
    curve, body = LogitCurve.through(logits), policy.body(input_ids=ids, use_cache=False)[0]
    # Both passes ran the same kernels on the same input, but a GPU may add up in another order.
    reads_body = (states - body).norm() <= 4 * torch.finfo(body.dtype).eps * body.norm()
    if not (reads_body and torch.allclose(curve(probe), logits, rtol=1e-4, atol=1e-6)):
        raise DeclinedError("its head is more than a linear layer, a scale and a cap")
    policy.curve = curve


def _check_body(network: Network) -> None:
    batch = _trial_batch(network, distributed.device())
    packed = _packed_states(network, _Watched(batch, network.sharded))
    network.enable(Capabilities())
    plain = network.states(batch, _everywhere(batch))
    with rounding_differently(network):
        jittered = network.states(batch, _everywhere(batch))
    require_within_noise("its packed output", packed, plain, jittered)


def _check_causality(network: Network) -> None:
    ids = _trial_batch(network, distributed.device()).samples[0].ids
    half, other = len(ids) // 2, np.concatenate([ids[: len(ids) // 2], ids[len(ids) // 2 :] + 1])
    first, second = (network.pack([Sample.of(row[:1], row[1:])]) for row in (ids, other))
    early = _everywhere(first)[:half]
    found, expected = network.states(second, early), network.states(first, early)
    with rounding_differently(network):
        require_within_noise("with other tokens to follow, its output", found, expected, network.states(first, early))


def _check_padding(network: Network) -> None:
    _require_known_layers(network)  # those that pick their keys break ties by the padded length
    batch = _trial_batch(network, distributed.device())
    whole = isinstance(network, Policy) and network.curve is None

    def outputs() -> Tensor:
        return network.padded_outputs(network.model if whole else network.body, batch, _everywhere(batch))

    alone = outputs()
    with rounding_differently(network):
        jittered = outputs()
    network.enable(Capabilities())
    require_within_noise("padded output", outputs(), alone, jittered)


def _require_known_layers(network: Network) -> set[str]:
    kinds = set(getattr(network.model.config.get_text_config(), "layer_types", None) or ["sliding_attention"])
    if others := kinds - SERVED_LAYERS:
        raise DeclinedError(f"it has {min(others)} layers")
    return kinds


@dataclass(frozen=True)
class _Watched(Packed):
    computes: bool = True
    layers: list[Layer] = field(default_factory=list)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.layers.append(layer)
        return super().__call__(query, key, value, layer) if self.computes else query


def _packed_states(network: Network, watched: _Watched) -> Tensor:
    """Declines a model that mixes tokens in a way that a few of them could not reveal."""
    config, kinds = network.model.config.get_text_config(), _require_known_layers(network)
    network.enable(hoped_for(network))
    states = network.packed_states(replace(network.feed(watched.batch, _everywhere(watched.batch)), attention=watched))
    if not watched.layers and not network.boundaries.recurrent_layers:
        raise DeclinedError("its attention cannot be replaced")
    slides = "sliding_attention" in kinds and getattr(config, "sliding_window", None)
    if slides and watched.layers and not any(layer.window for layer in watched.layers):
        raise DeclinedError("it does not pass its sliding window on to attention")
    return states


def _trial_batch(network: Network, device: torch.device) -> Batch:
    """Three samples, of which two share a prefix."""
    config = network.model.config.get_text_config()
    ids = np.random.default_rng(0).integers(3, min(config.vocab_size - 1, 1000), 48)
    rows = [ids[:20], np.concatenate([ids[:8], ids[20:32]]), ids[32:]]
    most = getattr(config, "max_position_embeddings", None)
    return Batch.pack([Sample.of(row[:1], row[1:most]) for row in rows], device, hoped_for(network).shares_prefix)


def _everywhere(batch: Batch) -> Tensor:
    return torch.arange(len(batch.sources), device=batch.sources.device)
