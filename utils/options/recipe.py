"""YAML recipes. Top-level keys are flags for every stage that has them; a stage's own section wins."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import yaml

from tercet.utils.errors import UserError
from tercet.utils.files import read_text
from tercet.utils.options.flags import INPUT_FLAGS, Settings, Stage

BUNDLED = Path(__file__).parents[2] / "configs"
MAX_SIZE = 500_000
_UNSET = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Recipe:
    shared: Settings = field(default_factory=dict)
    sections: dict[str, Settings] = field(default_factory=dict)


def read_recipe(name: str) -> Recipe:
    """Read a file, or a bundled recipe by its name."""
    path = Path(name)
    if not path.is_file():
        bundled = {recipe.stem: recipe for recipe in sorted(BUNDLED.glob("*.yaml"))}
        if name not in bundled:
            raise UserError(f"The recipe {name} is neither a file nor a bundled one ({', '.join(bundled)}).")
        path = bundled[name]
    try:
        # Nodes keep every scalar as it was typed, so flags are read as on a command line: 007 and "no" stay text.
        root = yaml.compose(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    _require_small(root, path)
    entries = _entries(root, path)
    stages = [stage for stage in get_args(Stage) if stage in entries]
    sections = {stage: _settings(_entries(entries.pop(stage), path), path) for stage in stages}
    return Recipe(_settings(entries, path), sections)


def _require_small(root: yaml.Node | None, path: Path) -> None:
    """A few lines of aliases can stand for billions of values, or contain themselves."""
    waiting, size = [root] if root else [], 0
    while waiting:
        node = waiting.pop()
        size += len(node.value) + 1
        if size > MAX_SIZE:
            raise UserError(f"{path} holds over {MAX_SIZE:,} values and characters once its aliases are written out.")
        if not isinstance(node, yaml.ScalarNode):
            waiting += [part for item in node.value for part in (item if isinstance(item, tuple) else [item])]


def _entries(node: yaml.Node | None, path: Path) -> dict[str, yaml.Node]:
    if node is None or (isinstance(node, yaml.ScalarNode) and node.value in _UNSET):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{path}, line {node.start_mark.line + 1}: expected lines of the form `flag: value`.")
    entries = {}
    for key, value in node.value:
        name = str(key.value).strip().lstrip("-").replace("-", "_").lower()
        if name in entries:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice.")
        entries[name] = value
    return entries


def _settings(entries: dict[str, yaml.Node], path: Path) -> Settings:
    settings = {}
    for name, node in entries.items():
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value in _UNSET:
            continue
        if isinstance(node, yaml.MappingNode) and name == "columns":
            settings[name] = [f"{role.value}={column.value}" for role, column in node.value]
            continue
        if isinstance(node, yaml.MappingNode) and name == "chat_template_kwargs":
            settings[name] = [json.dumps(_typed(node), ensure_ascii=False)]
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(
                f"{path}, line {node.start_mark.line + 1}: {name} must be a value or a list. "
                f"The only sections are {', '.join(get_args(Stage))}."
            )
        settings[name] = [_beside(path, name, item.value) for item in items]
    return settings


def _typed(node: yaml.Node) -> Any:
    """Unquoted numbers, true, false and null are values as in JSON. All else is text."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _typed(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_typed, node.value))
    try:
        return node.value if getattr(node, "style", None) else json.loads(node.value.lower())
    except ValueError:
        return node.value


def _beside(recipe: Path, name: str, value: str) -> str:
    """An input that is not in the working folder may lie beside the recipe."""
    if not name.endswith(INPUT_FLAGS):
        return value
    file = value.partition(":")[0]
    looks_like_path = 0 < len(file) < 256
    if looks_like_path and not Path(file).exists() and (recipe.parent / file).exists():
        return str(recipe.parent / value)
    return value
