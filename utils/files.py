"""Files that are whole or absent, never half written."""

import json
import os
import shutil
import stat
from pathlib import Path
from typing import Any

from tercet.utils.errors import UserError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tercet"


def link(path: Path, sibling: str) -> None:
    """Give a folder a second name, or where the file system has no links, a copy."""
    try:
        path.symlink_to(sibling)
    except OSError:
        shutil.copytree(path.with_name(sibling), path)


def is_public(path: Path) -> bool:
    """Whether every user of the machine can read a file."""
    path = path.resolve()
    return bool(path.stat().st_mode & stat.S_IROTH) and all(it.stat().st_mode & stat.S_IXOTH for it in path.parents)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    sync(partial)
    partial.replace(path)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error


def read_lines(file: Path) -> list[dict[str, Any]]:
    """Of a log in JSON Lines. Whole lines only: a running job may be in the middle of the last."""
    return [json.loads(line) for line in read_text(file).split("\n")[:-1]] if file.is_file() else []
