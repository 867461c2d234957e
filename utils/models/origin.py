"""Where a model came from, in words that may travel with it: hub ids and files' names, but no local path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tercet.utils.models.spec import ModelSpec
from tercet.utils.options.flags import INPUT_FLAGS, is_jinja
from tercet.utils.options.stored import method
from tercet.utils.storage import hub

_PLACES = (*INPUT_FLAGS, "_path", "_dir", "resume_from", "dump_samples")


def origin(stage: str, flags: Mapping[str, Any], start: ModelSpec) -> dict[str, Any]:
    """For tercet.json."""
    places = [
        name for name in flags if name.endswith(_PLACES) and not (name == "chat_template" and is_jinja(flags[name]))
    ]
    flags = {**flags, **{name: _public(flags[name]) for name in places}}
    base = {"name": _public(start.path).partition("@")[0], "on_hub": bool(start.commit)}
    latest = {"stage": stage, "method": method(stage, flags), "data": flags["data_path"]}
    earlier = {} if start.from_scratch else start.card
    training = [*earlier.get("training", ()), latest]
    return {"flags": flags, "base_model": earlier.get("base_model", base), "training": training}


def _public(entry: Any) -> Any:
    if isinstance(entry, list | tuple):
        return list(map(_public, entry))
    hub_ids = {name.partition("/")[2] for name in hub.commits()}
    if not entry or {entry, entry.partition(":")[0]} & hub_ids:
        return entry
    return Path(entry).name
