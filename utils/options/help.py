"""Flags by purpose, read from where they are declared: for --help, the reference and the Python interface's types."""

import argparse
import ast
import inspect
from dataclasses import MISSING, dataclass, fields
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tercet.utils.options.flags import Flags

GROUPS = (
    *("General", "Models", "Data", "Tokens and templates", "Answers", "Rewards", "Tools", "Method"),
    *("KL to the starting policy", "PPO's critic", "Length of the run, and batches", "Optimizer", "LoRA"),
    *("Evaluation", "Checkpoints", "Logging", "Memory", "Cluster", "From DeepSpeed-Chat"),
)


@dataclass(frozen=True)
class Flag:
    name: str
    group: str
    text: str
    hint: Any
    default: Any  # MISSING if it is required

    @property
    def takes(self) -> str:
        """As in a usage line."""
        if (
            get_origin(self.hint) is Literal
            or get_origin(inner := next(iter(get_args(self.hint)), self.hint)) is Literal
        ):
            choices = get_args(self.hint if get_origin(self.hint) is Literal else inner)
            return "{" + ",".join(map(str, choices)) + "}"
        word = {int: "N", float: "X", str: "TEXT", bool: ""}[inner]
        return f"{word} ..." if get_origin(self.hint) is tuple else word

    @property
    def usual(self) -> str:
        """Its default, unless its text gives that."""
        if self.default is MISSING:
            return "required"
        if self.default is None or self.default is False or self.default == ():
            return ""
        return " ".join(map(str, self.default)) if isinstance(self.default, tuple) else str(self.default)


def described(kind: type[Flags]) -> list[Flag]:
    """In the order of `GROUPS`. A comment above a flag opens a group. A flag that is declared again keeps its own."""
    found: dict[str, tuple[str, str]] = {}
    for declaring in reversed(kind.__mro__[:-1]):
        source, group = inspect.getsource(declaring), ""
        for node, following in pairwise(vars(ast.parse(source).body[0])["body"]):
            if isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
                above, name = source.splitlines()[node.lineno - 2].strip(), ast.unparse(node.target)
                group = above.removeprefix("# ") if above.startswith("#") else group
                found[name] = group or found[name][0], ast.literal_eval(following.value)
    hints = get_type_hints(kind)
    flags = [Flag(it.name, *found[it.name], hints[it.name], it.default) for it in fields(kind)]
    return sorted(flags, key=lambda flag: (GROUPS.index(flag.group), flag.default is not MISSING))


def help_text(kind: type[Flags], prog: str) -> str:
    parser = argparse.ArgumentParser(prog, "%(prog)s [flags]", kind.__doc__, add_help=False)
    groups = {name: parser.add_argument_group(name) for name in GROUPS}
    for flag in described(kind):
        text = flag.text + f" ({'' if flag.default is MISSING else 'default: '}{flag.usual})" * bool(flag.usual)
        shape: dict[str, Any] = {"metavar": flag.takes} if flag.takes else {"action": "store_true"}
        groups[flag.group].add_argument(f"--{flag.name}", help=text.replace("%", "%%"), **shape)
    return parser.format_help()
