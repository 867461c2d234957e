"""Faster linear layers for decoding on a CPU.

With few input rows, a plain matrix product spends most of its time repacking the weight.
A batched product over blocks of the weight does not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MAX_ROWS = 64
BLOCKS = 16


@contextmanager
def narrow_products(model: nn.Module) -> Iterator[None]:
    layers = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D) and layer.weight.is_cpu]
    for layer in layers:
        vars(layer)["forward"] = partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # [outputs, inputs]
    if len(rows) > MAX_ROWS or len(weight) < BLOCKS:
        return type(layer).forward(layer, inputs)
    even = len(weight) - len(weight) % BLOCKS
    blocks = weight[:even].unflatten(0, (BLOCKS, -1))
    if weight.is_contiguous():  # either way, the weight is read along its memory
        outputs = torch.bmm(blocks, rows.T.expand(BLOCKS, -1, -1)).flatten(0, 1).T
    else:
        outputs = torch.bmm(rows.expand(BLOCKS, -1, -1), blocks.mT).transpose(0, 1).flatten(1)
    outputs = outputs.contiguous() if even == len(weight) else torch.cat([outputs, rows @ weight[even:].T], dim=1)
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).view(*inputs.shape[:-1], -1)
