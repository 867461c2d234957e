"""Everything that the steps share."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"
__all__ = ["load_hf_tokenizer"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that parsing flags does not wait for transformers.
    if name in __all__:
        return getattr(import_module("tercet.utils.tokens.tokenizer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
