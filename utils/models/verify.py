"""The fast path is taken only after it has matched the model's own forward pass."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tercet.utils import distributed
from tercet.utils.batch import Batch, Sample
from tercet.utils.errors import first_line
from tercet.utils.models.attention import DeclinedError, Layer, Packed
from tercet.utils.models.networks import Network

# Of the mean gap, relative to the mean size of the outputs.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}


def choose_path(network: Network) -> str | None:
    """Switch to the fast path if it is right for this model. Otherwise, say why not."""
    if not network.packable:
        return "it is not a causal model"
    config = network.model.config.get_text_config()
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {kinds.pop()} layers"
    reason = None
    try:
        _compare(network)
    except DeclinedError as error:
        reason = str(error)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        reason = f"packed input fails ({first_line(error)})"
    reason = next(filter(None, distributed.gather(reason)), None)
    network.set_fast(reason is None)
    return reason


@torch.no_grad()
def _compare(network: Network) -> None:
    config = network.model.config.get_text_config()
    ids = np.random.default_rng(0).integers(3, min(config.vocab_size, 1000), 24)
    length = min(getattr(config, "max_position_embeddings", None) or 12, 12)
    rows = [ids[:length], np.concatenate([ids[:9], ids[12:14]])[:length], ids[14:21][:length]]  # two share a prefix
    batch = Batch.pack([Sample.of(row[:1], row[1:]) for row in rows], distributed.device())
    everywhere = torch.arange(len(batch.sources), device=distributed.device())
    layers: list[Layer] = []

    def watched(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        layers.append(layer)
        return Packed(batch)(query, key, value, layer)

    network.set_fast(False)
    plain = network.padded_outputs(network.model.base_model, batch, everywhere), network(batch)
    network.set_fast(True)
    fast = network.packed_states(replace(network.feed(batch, everywhere), attention=watched)), network(batch)

    if len({layer.index for layer in layers}) != len(layers) or len(layers) != config.num_hidden_layers:
        raise DeclinedError("its attention cannot be replaced")
    # A few tokens cannot reveal a window that the model applies only through its mask.
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if sliding and getattr(config, "sliding_window", None) and not any(layer.window for layer in layers):
        raise DeclinedError("it does not pass its sliding window on to attention")
    tolerance = TOLERANCE[plain[0].dtype]
    for expected, found, floor in zip(plain, fast, (0.0, 1.0), strict=True):
        gap = (found.float() - expected.float()).abs().mean()
        if not gap <= tolerance * expected.float().abs().mean().clamp(min=floor):
            raise DeclinedError(f"its packed output differs from its own by {gap:.2g}")
