"""DeepSpeed-Chat's reward models: a pickle of `rwtransformer.*` and `v_head.weight`, read without running its code."""

import pickle
import re
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import cached_file, has_file

from tercet.utils.errors import UserError, first_line

PICKLE = "pytorch_model.bin"


def is_legacy_scorer(model: str) -> bool:
    try:
        pickled = has_file(model, PICKLE) and not has_file(model, "model.safetensors")
    except OSError:
        return False
    return pickled and "v_head.weight" in _tensors(model, "meta")


def legacy_scorer_weights(model: str, base_prefix: str) -> dict[str, Tensor]:
    """Its weights under the names of transformers' sequence classifier."""
    weights = _tensors(model, "cpu")
    weights["score.weight"] = weights.pop("v_head.weight")
    return {re.sub(r"^rwtranr?sformer\.", f"{base_prefix}.", name): weight for name, weight in weights.items()}


def _tensors(model: str, device: str) -> dict[str, Tensor]:
    file = Path(cached_file(model, PICKLE))
    try:
        return torch.load(file, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{file} holds more than tensors, and loading it could run code. It is refused.") from error
    except (RuntimeError, EOFError) as error:
        raise UserError(f"Cannot read {file}: {first_line(error)}") from error
