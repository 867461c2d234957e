"""Model folders that plain transformers loads."""

import copy
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from tercet.utils import __version__
from tercet.utils.files import read_json, write_json
from tercet.utils.models.alignment import trim
from tercet.utils.models.loading import save_model
from tercet.utils.models.networks import Network, Scorer
from tercet.utils.models.portable import suit_config, suit_tokenizer
from tercet.utils.models.spec import ModelSpec
from tercet.utils.storage import hub
from tercet.utils.tokens.contract import CARD, FORMAT_VERSION, Contract
from tercet.utils.tokens.tokenizer import Tokenizer, added_around, register

LIBRARIES = ("torch", "transformers", "tokenizers", "deepspeed", "peft", "datasets")


def versions() -> dict[str, str]:
    return {"tercet": __version__} | {library: version(library) for library in LIBRARIES}


def model_card(contract: Contract, origin: dict[str, Any], data_fingerprint: str) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "contract": contract.to_json(),
        **origin,
        "versions": versions(),
        "commits": hub.commits(),
        "data_fingerprint": data_fingerprint,
    }


def export_noise(start: ModelSpec, seed: int) -> torch.Generator:
    """For rounding. Each starting model has its own, or the stages' errors would add up in the same weights."""
    return torch.Generator().manual_seed((int(start.fingerprint, 16) + seed) % 2**64)


def write_model(
    network: Network,
    start: ModelSpec,
    contract: Contract,
    card: dict[str, Any],
    folder: Path,
    generator: torch.Generator,
) -> None:
    """Write a whole copy of a network, which this consumes."""
    if network.adapter:
        network.adapter.save(folder)
    model = network.adapter.merge(generator) if network.adapter else network.model
    trim(model)
    if isinstance(network, Scorer):
        model.config.get_text_config().pad_token_id = model.config.pad_token_id = contract.tokenizer.pad_token_id
    else:
        model.generation_config = generation_config(model, contract)
    tokenizer = contract.tokenizer
    if tokenizer.eos_token != contract.end_token and not model.config.is_encoder_decoder:
        tokenizer = _ending_with(contract)
        for config in (model.config, model.config.get_text_config()):
            config.eos_token_id = contract.end_id
    save_model(model, folder)
    suit_config(folder, read_json(start.folder / "config.json"))
    for place in (folder, folder / "adapter") if network.adapter else (folder,):
        tokenizer.save_pretrained(place)
        suit_tokenizer(place)
        write_json(place / CARD, card)
    for file in start.folder.glob("*processor_config.json"):  # what a multimodal model reads its other inputs with
        shutil.copyfile(file, folder / file.name)


def _ending_with(contract: Contract) -> Tokenizer:
    """A copy whose EOS is the end token. Converters read that and config.json, and not the generation config."""
    tokenizer = copy.deepcopy(contract.tokenizer)
    former = tokenizer.eos_token
    tokenizer.add_special_tokens({"eos_token": contract.end_token})
    if former is not None:
        register(tokenizer, former)
    return tokenizer


def generation_config(model: Any, contract: Contract) -> Any:
    """Token ids only. The starting model's decoding settings were tuned for other weights."""
    kept = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
    ids = {name: getattr(model.generation_config, name, None) for name in kept}
    if getattr(contract.tokenizer, "tgt_lang", None):  # mBART's decoder starts with a target's last token
        opening, closing = added_around(contract.tokenizer)
        ids |= {"decoder_start_token_id": closing[-1], "forced_bos_token_id": next(iter(opening), None)}
    return GenerationConfig(eos_token_id=list(contract.stop_ids), pad_token_id=contract.tokenizer.pad_token_id, **ids)


def separate_pad_token(contract: Contract) -> None:
    """transformers scores a row at its last token that is not padding, so a scorer cannot pad with a stop token."""
    tokenizer = contract.tokenizer
    if tokenizer.pad_token_id not in (None, *contract.stop_ids):
        return
    spare = [id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special]
    spare = [id_ for id_ in spare if id_ not in contract.stop_ids]
    tokenizer.add_special_tokens({"pad_token": tokenizer.convert_ids_to_tokens(spare[0]) if spare else "<|pad|>"})
