"""LoRA through peft. Adapters go into the model in place, and everything else in it is frozen."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from tercet.utils.config import ModelOptions
from tercet.utils.contract import Contract
from tercet.utils.errors import UserError


@dataclass(frozen=True)
class Adapter:
    """Holds peft's wrapper outside the module tree, where it would list every weight a second time."""

    wrapper: Any

    def disabled(self) -> AbstractContextManager[None]:
        return self.wrapper.disable_adapter()

    @property
    def token_layers(self) -> list[Any]:
        """The embedding and output layers in which the end token's row is trained."""
        from peft.tuners.trainable_tokens import TrainableTokensLayer

        return [layer for layer in self.wrapper.modules() if isinstance(layer, TrainableTokensLayer)]

    @contextmanager
    def token_rows_merged(self) -> Iterator[None]:
        """For decoding: unmerged, peft would copy the whole embedding table for every token."""
        layers = self.token_layers
        tables = [layer.base_layer.weight.data for layer in layers]
        for layer in layers:
            layer.merge()
        try:
            yield
        finally:
            for layer, table in zip(layers, tables, strict=True):
                layer.merged_adapters.clear()
                layer.base_layer.weight.data = table

    def save_and_merge(self, folder: Path) -> Any:
        """Write the adapter, and return the model with it merged in."""
        self.wrapper.save_pretrained(folder, save_embedding_layers=False)
        return self.wrapper.merge_and_unload()


def adapted_layers(model: Any, options: ModelOptions) -> dict[str, nn.Module]:
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    linear = {name: it for name, it in model.named_modules() if isinstance(it, nn.Linear | Conv1D) and it not in heads}
    chosen = {name: layer for name, layer in linear.items() if (options.lora_module_name or "") in name}
    if not chosen:
        raise UserError(
            f"--{options.prefix}lora_module_name {options.lora_module_name!r} matches no linear layer. "
            f"Drop it to adapt them all, or use a part of a name like {next(iter(linear))}."
        )
    return chosen


def add_adapters(model: Any, options: ModelOptions, contract: Contract) -> Adapter:
    from peft import LoraConfig, get_peft_model  # slow to import, and most runs do without

    layers = adapted_layers(model, options)
    config = LoraConfig(
        r=options.lora_dim,
        lora_alpha=options.lora_alpha or options.lora_dim,
        target_modules=sorted(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        modules_to_save=["score"] if hasattr(model, "score") else None,
        trainable_token_indices=_end_token_rows(model, contract),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings.*")
        return Adapter(get_peft_model(model, config, autocast_adapter_dtype=False))


def _end_token_rows(model: Any, contract: Contract) -> list[int] | dict[str, list[int]] | None:
    """An end token other than EOS has to learn its embedding and output rows. peft keeps tied tables tied."""
    if contract.end_id == contract.tokenizer.eos_token_id:
        return None
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    if tables[1] is None or tables[0].weight is tables[1].weight:
        return [contract.end_id]
    return {name: [contract.end_id] for name, layer in model.named_modules() if layer in tables}
