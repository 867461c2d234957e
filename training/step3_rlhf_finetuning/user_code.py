"""Users' Python code: finding it, knowing when it has changed, and the event loop on which it may run."""

import ast
import asyncio
import hashlib
import importlib.util
import inspect
import json
import re
import site
import sys
import threading
import zlib
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from tercet.training.step3_rlhf_finetuning.time_limit import time_limit
from tercet.utils.errors import UserError
from tercet.utils.options import given

T = TypeVar("T")


class Code:
    """What an entry names: FILE:NAME, MODULE:NAME, or an object that a Python program has given."""

    def __init__(self, entry: str, timeout: float) -> None:
        place, _, self.name = entry.rpartition(":")
        self.entry, self.imports_fingerprint = entry, None
        if entry in given.OBJECTS:
            self.target: Any = given.OBJECTS[entry]
            self.fingerprint = hashlib.sha256(_source(self.target).encode()).hexdigest()[:16]
            return
        with time_limit(f"Importing {place}", timeout):
            module = load(Path(place)) if Path(place).is_file() else _module(place, entry)
            self.target = getattr(module, self.name, None)
        if not callable(self.target):
            raise UserError(f"{place} has no function {self.name!r}.")
        path = Path(module.__file__ or "")
        is_own = Path(place).is_file() or not (place.startswith("tercet.") or _is_installed(path.resolve()))
        self.fingerprint = fingerprint(path) if is_own else place
        if is_own and (imports := local_imports(path)):
            self.imports_fingerprint = fingerprint(*imports)


def start(work: Awaitable[T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(without_exit(work), _event_loop())


async def without_exit(work: Awaitable[T]) -> T:
    try:
        return await work
    except SystemExit as error:  # it would end the loop
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all functions and calls, since clients and locks belong to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _source(target: Any) -> str:
    """As far as Python has kept it, with those of a partial's arguments that are plain values."""
    if isinstance(target, partial):
        return _source(target.func) + json.dumps([target.args, target.keywords], default=lambda _: "", skipkeys=True)
    for described in (target, type(target), type(target).__call__):
        with suppress(OSError, TypeError):
            return inspect.getsource(described)
    code = getattr(target, "__code__", None)
    return repr((code.co_code, code.co_names, [it for it in code.co_consts if not inspect.iscode(it)])) if code else ""


def _module(name: str, entry: str) -> Any:
    if name.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*", name):
        raise UserError(f"Code is given as FILE:NAME or MODULE:NAME, and {name or entry} is not a file.")
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"{name} is not a file, and importing it failed: {error!r}") from error


def _is_installed(path: Path) -> bool:
    folders = (sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())
    return any(path.is_relative_to(Path(folder).resolve()) for folder in folders)


def fingerprint(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def load(path: Path) -> Any:
    """Once for each version of the file, so that the tools and rewards in it share its state."""
    name = f"tercet_user_{fingerprint(path, *local_imports(path))}_{zlib.crc32(bytes(path.resolve()))}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if (beside := str(path.resolve().parent)) not in sys.path:
        sys.path.append(beside)  # it may import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(f"Importing {path} failed: {error!r}") from error
    return module


def local_imports(path: Path) -> list[Path]:
    """The files outside the Python environment that this one imports, at any depth, also inside functions."""
    folders = [path.resolve().parent, *(Path(it).resolve() for it in sys.path)]
    roots = [folder for folder in dict.fromkeys(folders) if not _is_installed(folder)]
    found = [path.resolve()]
    for file in found:
        found += [it for it in dict.fromkeys(_imported(file, roots)) if it not in found]
    return found[1:]


def _imported(file: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it says so, if it is ever imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, places = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):  # what follows `import` may be a module too
            names = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
            places = [file.parents[node.level - 1]] if node.level else roots
        else:
            continue
        for parts in (name.split(".") for name in names if name.split(".")[0] != "tercet"):
            stems = [place.joinpath(*parts[:depth]) for place in places for depth in range(1, len(parts) + 1)]
            files = (it for stem in stems for it in (stem.with_suffix(".py"), stem / "__init__.py"))
            yield from filter(Path.is_file, files)
