"""What a --data_path entry names: files, a folder, a glob, a saved data set or one on the hub."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets

from tercet.utils.data.named import JSONFILE, NAMED
from tercet.utils.data.readers import READERS, Rows, file_format, read_rows
from tercet.utils.errors import UserError, first_line

_HUB = re.compile(r"(?P<name>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>[^:]+))?(:(?P<config>[^:]*)(:(?P<split>.+))?)?")
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_dict")
_EVAL_SPLITS = ("validation", "test", "dev", "eval")


@dataclass(frozen=True)
class Source:
    name: str
    digest: str  # changes whenever the rows do
    rows: Callable[[], Rows]
    named: str | None = None  # its entry in the table of named data sets


def open_source(entry: str, held_out: bool = False) -> Source:
    """Find an entry's rows. With `held_out`, a data set that has several splits gives its evaluation split."""
    if entry == JSONFILE:
        path = Path("data/eval.json" if held_out else "data/train.json")
        return replace(open_source(str(path)), name=f"{JSONFILE}:eval" if held_out else JSONFILE, named=JSONFILE)
    path = Path(entry).expanduser()
    named = next((name for name in NAMED if name in entry), None)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        files = sorted(path.rglob("*.arrow"))
        return _from_dataset(entry, datasets.load_from_disk(str(path)), named, held_out, _digest(files))
    if files := _local_files(path):
        return Source(entry, _digest(files), lambda: (row for file in files for row in read_rows(file)))
    hub = _HUB.fullmatch(entry)
    if hub is None or file_format(Path(hub["name"])) in READERS:
        raise UserError(f"{entry} does not exist. Check the path, which is relative to {Path.cwd()}.")
    name = (NAMED[named].hub_id if named else None) or hub["name"]
    try:
        loaded = datasets.load_dataset(name, hub["config"] or None, split=hub["split"], revision=hub["revision"])
    except Exception as error:  # the hub client's errors share no base class
        raise UserError(f"{entry} is neither a path nor a data set on the hub: {first_line(error)}") from error
    return _from_dataset(entry, loaded, named, held_out)


def has_own_held_out(source: Source) -> bool:
    """Whether a named data set comes with an evaluation split."""
    whole = source.named is not None and ":" not in source.name.rpartition("/")[2]
    return whole and NAMED[str(source.named)].eval_split is not None


def _local_files(path: Path) -> list[Path]:
    if path.is_file():
        if file_format(path) not in READERS:
            raise UserError(f"Cannot tell what {path} holds. Its name must end in one of {', '.join(READERS)}.")
        return [path]
    if path.is_dir():
        found = [file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path)}"]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    files = [file for file in found if file_format(file) in READERS and not file.name.lower().startswith(_NOT_DATA)]
    if not files and (found or path.is_dir()):
        raise UserError(f"{path} holds no data files ({', '.join(READERS)}).")
    return sorted(file for file in files if file.is_file())


def _from_dataset(entry: str, loaded: Any, named: str | None, held_out: bool, digest: str = "") -> Source:
    split = None
    if isinstance(loaded, datasets.DatasetDict):
        own = NAMED[named].eval_split if named else None
        wanted = [own, *_EVAL_SPLITS] if held_out else ["train"]
        split = next((name for name in wanted if name in loaded), next(iter(loaded)) if len(loaded) == 1 else None)
        if split is None:
            raise UserError(
                f"{entry} has the splits {', '.join(loaded)}. Name one: NAME:CONFIG:SPLIT, or FOLDER/SPLIT."
            )
        loaded = loaded[split]

    def rows() -> Iterator[tuple[str, dict[Any, Any]]]:
        return ((f"{entry}, row {index}", row) for index, row in enumerate(loaded, 1))

    digest = digest or _digest(Path(file["filename"]) for file in loaded.cache_files)
    return Source(entry, f"{digest}:{split}:{len(loaded)}", rows, named)


def _digest(files: Iterable[Path]) -> str:
    """Of names and contents: sizes and times would miss an edit that keeps both."""
    digest = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb") as stream:
                digest.update(str(file).encode(errors="replace") + hashlib.file_digest(stream, "sha256").digest())
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    return digest.hexdigest()
