"""A model from a checkpoint: its run's starting model, with the trained weights put in."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tercet.utils.engine.from_adapter import ADAPTER_CONFIG, merge_adapter
from tercet.utils.engine.role import Role
from tercet.utils.errors import UserError
from tercet.utils.log import say
from tercet.utils.models.alignment import spare_values
from tercet.utils.models.export import export_noise, model_card, separate_pad_token, write_model
from tercet.utils.models.networks import Policy, Scorer, Seq2Seq
from tercet.utils.models.origin import origin
from tercet.utils.models.readme import write_readmes
from tercet.utils.models.rounding import round_stochastically
from tercet.utils.models.spec import ModelSpec, inspect_model
from tercet.utils.options.flags import Flags, ModelOptions
from tercet.utils.options.stored import STATE, began_in_format_1, first_format, read_state, run_of
from tercet.utils.storage import hub
from tercet.utils.storage.shards import WEIGHT, Shards, damage
from tercet.utils.tokens.contract import CARD, Contract, settle_contract
from tercet.utils.tokens.tokenizer import set_language

Writer = Callable[[Path, Path, bool], None]


def open_model(path: str, flags: Flags, from_scratch: bool = False) -> ModelSpec:
    """Whatever a user may give as a model: a folder, a hub id, a checkpoint or an adapter."""
    folder = hub.folder_of(path)
    if (folder / ADAPTER_CONFIG).is_file():
        own = (
            folder.name == "adapter" and (folder.parent / CARD).is_file()
        )  # beside it lies the model that was measured
        hub.stand_in(path, folder.parent if own else _temporary(merge_adapter, folder, flags.trust_remote_code))
    elif (folder / STATE).is_file() and not (folder / "config.json").exists():
        hub.stand_in(path, _temporary(export_checkpoint, folder, flags.trust_remote_code))
    spec = inspect_model(path, flags.trust_remote_code, from_scratch)
    return replace(spec, in_format_1=began_in_format_1(flags))


def export_checkpoint(
    checkpoint: Path, folder: Path, trust_remote_code: bool, start: str | None = None, weights: str | None = None
) -> None:
    """`start` is where the starting model lies now. `weights` names the "best" or "ema" in place of the latest."""
    run = run_of(checkpoint)
    if fault := damage(checkpoint):
        raise UserError(f"{checkpoint} is damaged: {fault}.")
    name, stored = "actor" if run["identity"]["stage"] == "rlhf" else "model", Shards(checkpoint)
    if weights and weights not in stored.roles:
        raise UserError(f"{checkpoint} holds no {weights} weights.")
    role = _role(run, name, _starting_model(run, name, start, trust_remote_code))
    network, noise = role.load(run["flags"]["seed"]), export_noise(role.spec, run["flags"]["seed"])
    for key, weight in network.named_parameters():
        if weight.requires_grad:
            values = stored.read(weights or name, key, WEIGHT, 0, weight.numel(), spare_values(weight)).view_as(weight)
            # The model that the run measured had its master weights rounded to the nearest value.
            weight.data = round_stochastically(values, role.dtype, noise) if weights else values.to(role.dtype)
    assert role.contract is not None
    data = next(value for part, value in run["identity"].items() if part.startswith("data "))
    card = model_card(role.contract, origin(run["identity"]["stage"], run["flags"], role.spec), data)
    card |= {"step": read_state(checkpoint)["position"]["step"]}
    write_model(network, role.spec, role.contract, card, folder, noise)
    write_readmes(folder, {})


def _temporary(write: Writer, source: Path, trust_remote_code: bool) -> Path:
    return _written(write, source.resolve(), max(it.stat().st_mtime_ns for it in source.iterdir()), trust_remote_code)


@cache
def _written(write: Writer, source: Path, _changed: int, trust_remote_code: bool) -> Path:
    say(f"Writing the model of {source} to a temporary folder. `tercet export` does that once for good.")
    folder = Path(tempfile.mkdtemp(prefix="tercet-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    write(source, folder, trust_remote_code)
    return folder


def _starting_model(run: dict[str, Any], name: str, given: str | None, trust_remote_code: bool) -> ModelSpec:
    typed = run["flags"]["actor_model_name_or_path" if name == "actor" else "model_name_or_path"]
    commit, folder = run.get("commits", {}).get(f"models/{typed}"), run.get("folders", {}).get(name, "")
    recorded = (
        f"{typed.partition('@')[0]}@{commit}" if commit else folder if folder and Path(folder).is_dir() else typed
    )
    advice = "If it has moved, name it with `tercet export --model_name_or_path`."
    try:
        spec = open_model(
            given or recorded, Flags(trust_remote_code=trust_remote_code), run["flags"].get("from_scratch", False)
        )
    except UserError as error:
        raise UserError(f"This checkpoint needs the model that its run started from. {error} {advice}") from error
    if spec.fingerprint != run["identity"][f"starting weights of the {name}"]:
        raise UserError(f"{spec.path} is not the model that this checkpoint's run started from. {advice}")
    return replace(spec, in_format_1=first_format(run) == 1)


def _role(run: dict[str, Any], name: str, spec: ModelSpec) -> Role:
    flags, prefix, contract = run["flags"], "actor_" * (name == "actor"), _contract(run, spec)
    adapters = {
        it.name: flags[prefix + it.name] for it in fields(ModelOptions) if it.name in ("lora_dim", "lora_module_name")
    }
    options = ModelOptions(trained=True, dropout=flags[f"{prefix}dropout"], lora_alpha=flags["lora_alpha"], **adapters)
    options = replace(options, four_bit=flags.get("load_in_4bit", False))
    dtype = getattr(torch, run["identity"]["--dtype"])
    if run["identity"]["stage"] == "reward":
        separate_pad_token(contract)
        return Role(spec, Scorer, "score", contract, options, dtype)
    if spec.family == "encoder-decoder":
        set_language(contract.tokenizer, flags["language_code"] or spec.card.get("flags", {}).get("language_code"))
    return Role(spec, Policy if spec.family == "causal" else Seq2Seq, "language", contract, options, dtype)


def _contract(run: dict[str, Any], spec: ModelSpec) -> Contract:
    flags = run["flags"]
    template = flags["chat_template"] and run.get("chat_template", flags["chat_template"])  # its file may have gone
    tokens = {name: flags[name] for name in ("add_eot_token", "eot_token")}
    own = Flags(**tokens, chat_template=template, trust_remote_code=spec.trust_remote_code)
    return settle_contract(spec.path, own, run["identity"]["--objective"], in_format_1=first_format(run) == 1)
