"""A file that grows chunk by chunk under another name, beside a record from which a killed job carries on."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tercet.utils.errors import UserError
from tercet.utils.files import write_json
from tercet.utils.options.stored import read_own, record_of
from tercet.utils.run.identity import with_references


class AnswerFile:
    def __init__(self, path: Path, identity: dict[str, Any], overwrite: bool) -> None:
        self.path, self._partial, self._record = path, path.with_name(f"{path.name}.partial"), record_of(path)
        earlier = read_own(self._record, ["identity", "bytes", "finished_sizes", "summary"])
        identity, held = json.loads(json.dumps(identity)), [it for it in (path, self._partial) if os.path.lexists(it)]
        sizes = [path.lstat().st_size] if path in held else []
        if held and not (earlier and {*sizes} <= {*earlier["finished_sizes"]}):
            raise UserError(
                f"{held[0]} exists, and Tercet has no record of writing it so. Choose another --output_path."
            )
        then = with_references(earlier["identity"], identity) if held else identity
        changed = [name for name, value in identity.items() if then.get(name) != value]
        if changed and not overwrite:
            raise UserError(
                f"{held[0]} holds answers that differ in: {', '.join(changed)}. Undo that, choose another "
                "--output_path, or discard them with --overwrite."
            )
        self.is_finished = held == [path] and not overwrite
        resumes = self._partial in held and not changed and self._partial.stat().st_size >= earlier["bytes"]
        self._state = earlier if resumes or self.is_finished else {"identity": identity, "bytes": 0, "summary": {}}
        self._state["finished_sizes"] = sizes
        if not self.is_finished:
            write_json(self._record, earlier if held else self._state)  # a file never stands without a record
            with self._partial.open("ab") as stream:
                stream.truncate(self._state["bytes"])
            write_json(self._record, self._state)

    @property
    def summary(self) -> dict[str, float]:
        """Counts so far."""
        return self._state["summary"]

    def answer_limit(self, default: int, former_default: int) -> int:
        """The limit with which the file began. Version 0.2.0 recorded none, and never raised it for reasoning."""
        return self._state.setdefault("answer_limit", former_default if self._state["bytes"] else default)

    def add(self, lines: Iterable[dict[str, Any]], counts: dict[str, float]) -> None:
        with self._partial.open("ab") as stream:
            # Half of a surrogate pair in a column is written as JSON's own escape.
            stream.writelines(
                f"{json.dumps(it, ensure_ascii=False)}\n".encode(errors="backslashreplace") for it in lines
            )
            stream.flush()
            os.fsync(stream.fileno())
            self._state["bytes"] = stream.tell()
        self.summary.update({name: self.summary.get(name, 0) + count for name, count in counts.items()})
        write_json(self._record, self._state)

    def finish(self) -> None:
        self._state["finished_sizes"].append(self._state["bytes"])
        write_json(self._record, self._state)
        self._partial.replace(self.path)
