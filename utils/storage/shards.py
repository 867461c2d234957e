"""A checkpoint's tensors: flat pieces in safetensors files, each written by the rank that holds it.

state.json lists every file with its checksum and its pieces, so any rank can read any range of any tensor.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tercet.utils.errors import TercetError
from tercet.utils.files import sync, write_json
from tercet.utils.options.stored import STATE, read_state

FILE_BYTES, BLOCK_BYTES = 1 << 28, 1 << 20
WEIGHT = "weight"

Listing = dict[str, dict[str, Any]]
"""For each file: its checksum, and its pieces as "ROLE:NAME:KIND:START:STOP"."""


@dataclass(frozen=True)
class Piece:
    role: str
    name: str
    kind: str  # WEIGHT, or one of Adam's moments
    start: int  # in the flattened tensor
    values: Tensor  # [n]


def write_pieces(pieces: Iterable[Piece], folder: Path, rank: int) -> Listing:
    """Holds one file's worth in CPU memory at a time."""
    listing: Listing = {}
    for number, tensors in enumerate(_filefuls(pieces)):
        _write(file := folder / f"rank-{rank:05}-{number:03}.safetensors", tensors)
        listing[file.name] = {"checksum": _file_checksum(file), "pieces": list(tensors)}
    return listing


def write_state(state: dict[str, Any], folder: Path) -> None:
    write_json(folder / STATE, state | {"checksum": _checksum(state)})


def damage(checkpoint: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with this rank's share of the files. With as many ranks as wrote them, each checks its own."""
    state = read_state(checkpoint)
    if not state or (state["format_version"] > 1 and state.pop("checksum", None) != _checksum(state)):
        return f"{STATE} is missing or damaged"
    if state["format_version"] == 1:  # has no checksums
        return next(filter(None, map(_unreadable, sorted(checkpoint.glob("*.safetensors"))[rank::ranks])), None)
    for name, entry in state["files"].items():
        if int(name.split("-")[1]) % ranks == rank:
            if not (checkpoint / name).is_file():
                return f"{name} is missing"
            if _file_checksum(checkpoint / name) != entry["checksum"]:
                return f"{name} is not as it was written"
    return None


class Shards:
    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self._pieces: dict[tuple[str, ...], list[tuple[int, int, Path, str]]] = defaultdict(list)
        state = read_state(checkpoint)
        for file, entry in state.get("files", {}).items():
            for key in entry["pieces"]:
                *tensor, start, stop = key.split(":")
                self._pieces[tuple(tensor)].append((int(start), int(stop), checkpoint / file, key))
        if state["format_version"] == 1:
            self._list_whole_tensors()
        self.roles = {role for role, _, _ in self._pieces}

    def read(self, role: str, name: str, kind: str, start: int, stop: int, spare: int = 0) -> Tensor:
        """A range of a flattened tensor, whose last `spare` values are zeros if they were not stored.

        Files are memory-mapped, so no more than that is read.
        """
        parts = [torch.empty(0, dtype=torch.bool)]  # the dtype that gives way to any other
        for first, last, file, key in sorted(self._pieces.get((role, name, kind), ())):
            if first < stop and start < last:
                with safe_open(file, "pt") as tensors:
                    parts.append(tensors.get_tensor(key).flatten()[max(start - first, 0) : stop - first])
        if (missing := stop - start - sum(map(len, parts))) > spare or missing < 0:
            raise TercetError(f"{self.checkpoint} lacks the {role}'s {name}, or has it in another shape.")
        return torch.cat([*parts, parts[0].new_zeros(missing)])

    def _list_whole_tensors(self) -> None:
        """Format 1 has a file for each tensor, named without the network's "model."."""
        for file in self.checkpoint.glob("*.safetensors"):
            role, _, name = file.stem.partition(".")
            with safe_open(file, "pt") as tensors:
                for kind in tensors.keys():  # noqa: SIM118 (it is no mapping)
                    size = torch.Size(tensors.get_slice(kind).get_shape()).numel()
                    self._pieces[role, f"model.{name}", kind].append((0, size, file, kind))


def _filefuls(pieces: Iterable[Piece]) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for piece in pieces:
        most = FILE_BYTES // piece.values.itemsize
        for offset in range(0, len(piece.values), most):
            values, start = piece.values[offset : offset + most], piece.start + offset
            if tensors and size + values.nbytes > FILE_BYTES:
                yield tensors
                tensors, size = {}, 0
            key = f"{piece.role}:{piece.name}:{piece.kind}:{start}:{start + len(values)}"
            tensors[key], size = values.to("cpu", copy=True), size + values.nbytes
    if tensors:
        yield tensors


def _write(file: Path, tensors: dict[str, Tensor]) -> None:
    safetensors.torch.save_file(tensors, file)
    sync(file)


def _file_checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _unreadable(file: Path) -> str | None:
    try:
        with safe_open(file, "pt"):
            return None
    except SafetensorError:
        return f"{file.name} is cut short or damaged"
