"""What `tercet.sft(...)` and its siblings do: turn Python values into a command line, and run that command."""

import hashlib
import json
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tercet.training.cli import dispatch
from tercet.utils.errors import StoppedError, TercetError, UserError
from tercet.utils.files import cache_folder, read_json
from tercet.utils.options import given
from tercet.utils.options.flags import CODE_FLAGS
from tercet.utils.options.launch import forbid_downloaded_code
from tercet.utils.options.launcher import SIGNALS
from tercet.utils.options.stored import STAGES, SUMMARY, record_of, stage_folders


@dataclass(frozen=True)
class Result:
    path: Path  # the output folder or file
    summary: dict[str, Any] = field(repr=False)  # empty after a dry run


def call(command: str, flags: Mapping[str, Any], recipe: str | os.PathLike[str] | None = None) -> Result:
    if threading.current_thread() is not threading.main_thread():
        raise UserError("Call Tercet from the main thread: only that one gets the signals on which a run saves.")
    forbid_downloaded_code()
    with _leaving_no_trace():
        try:
            path = dispatch([command, *([os.fspath(recipe)] if recipe else []), *_words(flags)])
        except SystemExit as ending:
            raise _from_status(ending.code if isinstance(ending.code, int) else 1) from None
    assert path is not None
    return Result(path, {} if flags.get("dry_run") else _summary(command, path))


def _from_status(status: int) -> TercetError:
    """Of ranks that ran in other processes."""
    message = f"The ranks ended with status {status}. Their log says why."
    if status - 128 in SIGNALS:
        return StoppedError(message, status - 128)
    return UserError(message) if status == UserError.status else TercetError(message)


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        given.OBJECTS.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _words(flags: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in flags.items():
        if name in STAGES and isinstance(value, Mapping):
            yield from _words(value, f"{name}.")
        elif value is not None:
            values = _values(name, value)
            yield from [f"--{prefix}{name}={values[0]}"] if len(values) == 1 else [f"--{prefix}{name}", *values]


def _values(name: str, value: Any) -> list[str]:
    if name.endswith(("data_path", "dataset_name")) and _is_rows(value):
        return [str(_as_file(value))]
    if isinstance(value, Mapping) and name == "columns":
        return [f"{role}={column}" for role, column in value.items()]
    if isinstance(value, Mapping) and name == "chat_template_kwargs":
        return [json.dumps(value)]
    if isinstance(value, list | tuple):
        return [word for item in value for word in _values(name, item)]
    if name.endswith(CODE_FLAGS) and callable(value):
        return [given.entry_for(value)]
    if not isinstance(value, str | int | float | os.PathLike) and not hasattr(value, "__float__"):
        raise UserError(f"{name} cannot be a {type(value).__name__}. Give what the command's --{name} takes.")
    return [str(value)]


def _is_rows(value: Any) -> bool:
    listed = isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)
    return listed or hasattr(value, "to_parquet")


def _as_file(rows: Any) -> Path:
    """Named by its content, so that the same rows resume the same run. Only its owner can read it."""
    (folder := cache_folder() / "rows").mkdir(parents=True, exist_ok=True)
    if hasattr(rows, "iloc"):  # a DataFrame's columns may mix types, and its index is no column
        rows = json.loads(rows.to_json(orient="records", date_format="iso", double_precision=15))
    suffix = ".parquet" if hasattr(rows, "to_parquet") else ".jsonl"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (file := Path(scratch, f"rows{suffix}")).touch(0o600)
        if suffix == ".parquet":
            rows.to_parquet(str(file))
        else:
            with file.open("w") as stream:
                stream.writelines(json.dumps(row, default=_plain) + "\n" for row in rows)
        with file.open("rb") as written:
            return file.replace(folder / f"{hashlib.file_digest(written, 'sha256').hexdigest()[:16]}{suffix}")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _summary(command: str, path: Path) -> dict[str, Any]:
    if command == "generate":
        return read_json(record_of(path))["summary"]
    if command != "run":
        return read_json(path / SUMMARY)
    stages = {folder.name: read_json(folder / SUMMARY) for folder in stage_folders(path) if (folder / SUMMARY).exists()}
    return list(stages.values())[-1] | {"stages": stages}
