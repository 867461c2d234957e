"""Writes docs/flags.md and the Python interface's types from the flags' declarations. A test holds both to them."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from tercet.training.chat import ChatFlags
from tercet.training.inference.flags import EvaluateFlags, GenerateFlags
from tercet.training.stages import KINDS
from tercet.training.step1_supervised_finetuning.prompt_eval import CompareFlags
from tercet.training.step2_reward_model_finetuning.flags import ScoreFlags
from tercet.utils.options.flags import CODE_FLAGS, INPUT_FLAGS, Flags
from tercet.utils.options.help import GROUPS, Flag, described

ROOT = Path(__file__).parents[1]
IN_PYTHON: dict[str, type[Flags]] = {**KINDS, "generate": GenerateFlags, "evaluate": EvaluateFlags}
COMMANDS = IN_PYTHON | {"score": ScoreFlags, "chat": ChatFlags, "compare": CompareFlags}

PAGE = """# Flags

Written by `scripts/write_references.py`. `tercet COMMAND --help` has the same for one command. "Stages" are `sft`, \
`reward`, `dpo` and `rlhf`, whose flags `tercet run` takes too. A flag without a value is a switch, \
which `false` turns off.
"""
STUB = """# Written by scripts/write_references.py.
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from tercet.training.api import Result as Result
from tercet.utils.errors import StoppedError as StoppedError
from tercet.utils.errors import TercetError as TercetError
from tercet.utils.errors import UserError as UserError

__version__: str

class _Table(Protocol):
    def to_parquet(self, *args: Any, **kwargs: Any) -> Any: ...

_Path: TypeAlias = str | os.PathLike[str]
_Data: TypeAlias = _Path | Sequence[Mapping[str, Any]] | _Table
_Code: TypeAlias = str | Callable[..., Any]
"""


def page() -> str:
    takers: dict[tuple[str, str, str, str, str], list[str]] = {}
    for command, kind in COMMANDS.items():
        for flag in described(kind):
            takers.setdefault((flag.group, flag.name, flag.takes, flag.usual, flag.text), []).append(command)
    text = PAGE
    for group in GROUPS:
        text += f"\n## {group}\n\n| Flag | Default | For | Meaning |\n| --- | --- | --- | --- |\n"
        for (own, name, takes, usual, meaning), commands in sorted(takers.items(), key=lambda it: it[0][1]):
            named = "all" if len(commands) == len(COMMANDS) else ", ".join(commands).replace(", ".join(KINDS), "stages")
            cells = f"`{f'--{name} {takes}'.strip()}`", usual, named, re.sub(r"[<|]", r"\\\g<0>", meaning)
            text += f"| {' | '.join(cells)} |\n" * (own == group)
    return text


def annotation(flag: Flag) -> str:
    options = get_args(flag.hint) if get_origin(flag.hint) not in (None, Literal) else (flag.hint,)
    one = f"Literal{list(get_args(options[0]))}".replace("'", '"') if get_origin(options[0]) else options[0].__name__
    if flag.name.endswith(("data_path", "dataset_name")):
        one = "_Data"
    elif flag.name.endswith(CODE_FLAGS):
        one = "_Code"
    elif flag.name.endswith((*INPUT_FLAGS, "_path", "_dir", "resume_from", "dump_samples")):
        one = "_Path"
    text = f"{one} | Sequence[{one}]" if get_origin(flag.hint) is tuple else one
    return (
        text
        + " | Mapping[str, Any]" * (flag.name in ("columns", "chat_template_kwargs"))
        + " | None" * (flag.default is None)
    )


def parameters(command: str) -> Iterator[str]:
    if command != "run":
        for flag in described(IN_PYTHON[command]):
            yield f"{flag.name}: {annotation(flag)}" + " = ..."
        return
    shared = {flag.name: annotation(flag) for kind in reversed(KINDS.values()) for flag in described(kind)}
    shared["algorithm"] = shared["algorithm"].replace("]", ', "dpo"]')
    yield from (f"{name}: {text} = ..." for name, text in (shared | dict.fromkeys(KINDS, "Mapping[str, Any]")).items())


def stub() -> str:
    text = STUB
    for node in ast.parse((ROOT / "package/__init__.py").read_text()).body:
        if isinstance(node, ast.FunctionDef):
            listed = [*["recipe: _Path | None = ..."] * (node.name == "run"), "*", *parameters(node.name)]
            text += f"\ndef {node.name}(\n" + "".join(f"    {it},\n" for it in listed)
            text += f') -> Result:\n    """{ast.get_docstring(node)}"""\n'
    return text


WRITERS = {ROOT / "docs/flags.md": page, ROOT / "package/__init__.pyi": stub}

if __name__ == "__main__":
    for file, writer in WRITERS.items():
        file.write_text(writer(), encoding="utf-8")
