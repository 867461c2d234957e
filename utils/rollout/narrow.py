"""Faster linear layers for decoding on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

MAX_ROWS = 64
BLOCK_ROWS = 16


@contextmanager
def narrow_products(model: nn.Module) -> Iterator[None]:
    """With few input rows, `linear` spends most of its time repacking the weight. Batched products do not."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.out_features % BLOCK_ROWS == 0
    ]
    for layer in layers:
        vars(layer)["forward"] = partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, layer.in_features)
    if len(rows) > MAX_ROWS:
        return nn.Linear.forward(layer, inputs)
    blocks = layer.weight.view(BLOCK_ROWS, -1, layer.in_features)
    outputs = torch.bmm(blocks, rows.T.expand(BLOCK_ROWS, -1, -1)).view(-1, len(rows)).T.contiguous()
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).view(*inputs.shape[:-1], -1)
