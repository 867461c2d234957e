"""What transformers 4 needs of a model's files, since many servers pin it. transformers 5 reads the same."""

import re
from pathlib import Path
from typing import Any

from tercet.utils.files import read_json, write_json


def suit_tokenizer(folder: Path) -> None:
    settings = read_json(file := folder / "tokenizer_config.json")
    if isinstance(settings.get("extra_special_tokens"), list):  # there, that name is for a dict
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(file, settings)


def suit_config(folder: Path, start: dict[str, Any]) -> None:
    """transformers 4 passes over `rope_parameters`, and would silently take other rotary frequencies."""
    write_json(folder / "config.json", _with_rotary(read_json(folder / "config.json"), start))


def _with_rotary(config: dict[str, Any], start: dict[str, Any]) -> dict[str, Any]:
    """Under the starting model's own names, or if transformers 5 saved that, the usual ones."""
    if "text_config" in config:
        return config | {"text_config": _with_rotary(config["text_config"], start.get("text_config", {}))}
    own = {name: value for name, value in start.items() if re.search("rope|rotary", name)}
    if "rope_theta" in (rope := own.get("rope_parameters") or {}):
        usual = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        own = usual | ({"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}) | own
    return own | config
