"""From a command line and a recipe to a checked, frozen dataclass of flags."""

import difflib
import io
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr
from dataclasses import MISSING, fields
from typing import TypeVar

import tyro

from tercet.utils.errors import UserError
from tercet.utils.log import warn
from tercet.utils.options.flags import Flags, Settings
from tercet.utils.options.help import described, help_text
from tercet.utils.options.recipe import Recipe, read_recipe
from tercet.utils.options.stored import with_stored_defaults

F = TypeVar("F", bound=Flags)

_ALIASES = {"deepscale_config": "deepspeed_config"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_STYLE = (tyro.conf.FlagCreatePairsOff,)


def names(kind: type[Flags]) -> set[str]:
    return {field.name for field in fields(kind)}


def gather(
    kind: type[Flags], argv: Sequence[str], prog: str, others: Collection[str]
) -> tuple[Settings, Recipe, Settings]:
    """The command line's settings, its --config, and what both give together. A recipe may also hold `others`."""
    if {"-h", "--help"} & set(argv):
        print(help_text(kind, prog))
        sys.exit(0)
    given = resolve(split(argv), names(kind))
    recipe = read_recipe(" ".join(given["config"])) if "config" in given else Recipe()
    shared = resolve(recipe.shared | recipe.sections.get(kind.section, {}), names(kind), others)
    if kind.section:  # a model that is not trained keeps the end token that it has
        shared = {name: values for name, values in shared.items() if name not in ("add_eot_token", "eot_token")}
    if foreign := [name for name in shared if name not in names(kind)]:
        warn(f"Skipping the recipe's {', '.join(foreign)}: {prog} has no such flag.")
    return given, recipe, layered(kind, shared, recipe.sections.get(getattr(kind, "stage", ""), {})) | given


def layered(kind: type[Flags], shared: Settings, own: Settings) -> Settings:
    """Those of the settings for all stages that this one has, under those that are for it alone."""
    return {name: values for name, values in shared.items() if name in names(kind)} | resolve(own, names(kind))


def split(argv: Sequence[str]) -> Settings:
    """Group a command line's words under their flags."""
    settings: Settings = {}
    values = None
    for word in argv:
        if re.match(r"--\w", word):
            name, equals, value = word[2:].partition("=")
            values = settings[name.replace("-", "_")] = [value] if equals else []
        elif values is None:
            raise UserError(f"Expected a flag, not {word!r}. See --help.")
        else:
            values.append(word)
    return settings


def resolve(settings: Settings, known: Collection[str], others: Collection[str] = ()) -> Settings:
    """Give each flag its full name: as with argparse, an unambiguous prefix will do."""
    resolved = {}
    for typed, values in settings.items():
        name = _ALIASES.get(typed, typed)
        matches = [name] if name in known or name in others else _starting(name, known) or _starting(name, others)
        if len(matches) == 1:
            resolved[matches[0]] = values
        else:
            close = matches or difflib.get_close_matches(name, known)
            advice = f"Did you mean {' or '.join(f'--{flag}' for flag in close)}?" if close else "See --help."
            raise UserError(f"Unknown flag --{typed}. {advice}")
    return resolved


def _starting(prefix: str, known: Collection[str]) -> list[str]:
    return sorted(flag for flag in known if flag.startswith(prefix))


def build(kind: type[F], settings: Settings, prog: str) -> F:
    """Convert and check settings, from wherever they came."""
    switches = {field.name for field in fields(kind) if field.default is False}
    argv = []
    for name, values in (settings | kind.implied(settings) | settings).items():
        if name == "data_split":
            values = [",".join(values)]
        if name not in switches:
            argv += [f"--{name}={values[0]}"] if len(values) == 1 else [f"--{name}", *values]
        elif (truth := _TRUTH.get(" ".join(values).lower() or "true")) is None:
            raise UserError(f"--{name} is a switch: give true, false or no value, not {' '.join(values)!r}.")
        elif truth:
            argv.append(f"--{name}")
    try:
        with redirect_stderr(io.StringIO()) as complaint:
            flags = tyro.cli(kind, args=argv, prog=prog, use_underscores=True, config=_STYLE)
    except SystemExit:
        raise UserError(_mistake(kind, settings, complaint.getvalue())) from None
    return with_stored_defaults(flags, given=settings.keys())


def _mistake(kind: type[Flags], settings: Settings, complaint: str) -> str:
    """In place of tyro's panel, which names the flag at fault first."""
    flags = {flag.name: flag for flag in described(kind)}
    if missing := [flag for name, flag in flags.items() if flag.default is MISSING and name not in settings]:
        return f"--{missing[0].name} is missing. {missing[0].text}"
    for name in re.findall(r"--(\w+)", complaint):
        if name in flags and name in settings:
            return f"--{name} takes {flags[name].takes}, not {' '.join(settings[name])!r}. {flags[name].text}"
    several = [f"--{name}" for name, values in settings.items() if len(values) > 1 and "..." not in flags[name].takes]
    return f"{', '.join(several) or 'A flag'} has too many values. Put quotes around one that has spaces."
