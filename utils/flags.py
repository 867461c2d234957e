"""From a command line and a recipe to a checked, frozen dataclass of flags."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import TypeVar

import tyro

from tercet.utils.config import Flags
from tercet.utils.errors import UserError
from tercet.utils.log import warn
from tercet.utils.recipe import Recipe, Settings, read_recipe

F = TypeVar("F", bound=Flags)

_ALIASES = {"deepscale_config": "deepspeed_config"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_STYLE = (tyro.conf.FlagCreatePairsOff,)


def names(kind: type[Flags]) -> set[str]:
    return {field.name for field in fields(kind)}


def parse(kind: type[F], argv: Sequence[str], prog: str) -> F:
    if {"-h", "--help"} & set(argv):
        tyro.cli(kind, args=["--help"], prog=prog, use_underscores=True, config=_STYLE)
    given = resolve(split(argv), names(kind))
    recipe = read_recipe(" ".join(given["config"])) if "config" in given else Recipe()
    # A recipe with sections serves several stages, so it may share flags that this one lacks. A near miss is a typo.
    foreign = [
        name
        for name in recipe.shared
        if recipe.sections and not difflib.get_close_matches(name, names(kind), cutoff=0.9)
    ]
    if foreign:
        warn(f"Skipping the recipe's {', '.join(foreign)}: {prog} has no such flag.")
    shared = resolve({name: it for name, it in recipe.shared.items() if name not in foreign}, names(kind))
    own = resolve(recipe.sections.get(getattr(kind, "stage", ""), {}), names(kind))
    return build(kind, shared | own | given, prog)


def split(argv: Sequence[str]) -> Settings:
    """Group a command line's words under their flags."""
    settings: Settings = {}
    values = None
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = settings[name.replace("-", "_")] = [value] if equals else []
        elif values is None:
            raise UserError(f"Expected a flag, not {word!r}. See --help.")
        else:
            values.append(word)
    return settings


def resolve(settings: Settings, known: Collection[str]) -> Settings:
    """Give each flag its full name: as with argparse, an unambiguous prefix will do."""
    resolved = {}
    for typed, values in settings.items():
        name = _ALIASES.get(typed, typed)
        matches = [name] if name in known else sorted(flag for flag in known if flag.startswith(name))
        if len(matches) == 1:
            resolved[matches[0]] = values
        else:
            close = matches or difflib.get_close_matches(name, known)
            advice = f"Did you mean {' or '.join(f'--{flag}' for flag in close)}?" if close else "See --help."
            raise UserError(f"Unknown flag --{typed}. {advice}")
    return resolved


def build(kind: type[F], settings: Settings, prog: str) -> F:
    """Convert and check settings, from wherever they came."""
    switches = {field.name for field in fields(kind) if field.default is False}
    argv = []
    for name, values in settings.items():
        if name == "data_split":
            values = [",".join(values)]
        if name not in switches:
            argv += [f"--{name}={values[0]}"] if len(values) == 1 else [f"--{name}", *values]
        elif (truth := _TRUTH.get(" ".join(values).lower() or "true")) is None:
            raise UserError(f"--{name} is a switch: give true, false or no value, not {' '.join(values)!r}.")
        elif truth:
            argv.append(f"--{name}")
    return tyro.cli(kind, args=argv, prog=prog, use_underscores=True, config=_STYLE)
