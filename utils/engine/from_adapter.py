"""A model from a peft adapter: its base model, with the adapter merged in."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from tercet.utils.errors import UserError, first_line
from tercet.utils.files import read_json
from tercet.utils.models.loading import Head, load_model, save_model
from tercet.utils.models.lora import load_adapter
from tercet.utils.models.portable import suit_config, suit_tokenizer
from tercet.utils.models.readme import write_readmes
from tercet.utils.models.spec import ModelSpec, inspect_model
from tercet.utils.storage import hub
from tercet.utils.tokens.contract import CARD
from tercet.utils.tokens.tokenizer import load_hf_tokenizer

ADAPTER_CONFIG = "adapter_config.json"


def merge_adapter(adapter: Path, folder: Path, trust_remote_code: bool) -> None:
    """Write the model into `folder`. As in transformers, weights that lie beside the adapter are its base."""
    settings = read_json(adapter / ADAPTER_CONFIG)
    if (adapter / CARD).is_file() and read_json(adapter / CARD)["flags"].get("load_in_4bit"):
        raise UserError(f"{adapter} was trained on a four-bit base. Give the folder of the model that it came with.")
    head: Head = "score" if {"score", "classifier"} & set(settings.get("modules_to_save") or ()) else "language"
    with tempfile.TemporaryDirectory() as scratch:
        base = _base(adapter, settings.get("base_model_name_or_path"), Path(scratch), trust_remote_code)
        words = adapter if (adapter / "tokenizer_config.json").is_file() else base.folder
        tokenizer = load_hf_tokenizer(str(words), trust_remote_code=trust_remote_code)
        start = read_json(base.folder / "config.json")
        torch.manual_seed(0)
        model = load_model(base, head, base.config.dtype or torch.float32, None)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    try:
        model = load_adapter(model, adapter).merge(torch.Generator().manual_seed(0))
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        raise UserError(f"The adapter {adapter} does not fit {base.path}: {first_line(error)}") from error
    if head == "score":
        model.config.pad_token_id = tokenizer.pad_token_id
    save_model(model, folder)
    suit_config(folder, start)
    tokenizer.save_pretrained(folder)
    suit_tokenizer(folder)
    if (adapter / CARD).is_file():
        shutil.copyfile(adapter / CARD, folder / CARD)
        if "training" in read_json(folder / CARD):
            write_readmes(folder, {})


def _base(adapter: Path, named: str | None, scratch: Path, trust_remote_code: bool) -> ModelSpec:
    if any((adapter / name).is_file() for name in hub.SAFE_WEIGHTS + hub.PICKLED_WEIGHTS):
        for file in adapter.iterdir():  # without the adapter's, which transformers would load by itself
            if not file.name.startswith("adapter_"):
                (scratch / file.name).symlink_to(file.resolve())
        return replace(inspect_model(str(scratch), trust_remote_code), path=str(adapter))
    try:
        return inspect_model(named or "", trust_remote_code)
    except UserError as error:
        advice = f"Mend base_model_name_or_path in its {ADAPTER_CONFIG}."
        raise UserError(f"{adapter} is an adapter, and needs its base model. {error} {advice}") from error
