"""One job at a time for an output, on any file system.

`flock` may be missing, may not reach other hosts, or may outlive a host that died. So the holder also keeps
rewriting the lock file, and a newcomer from elsewhere watches whether it still does.
"""

import fcntl
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from tercet.utils.errors import UserError
from tercet.utils.log import say

LOCK = ".lock"
SECONDS_BETWEEN_BEATS = 2
SECONDS_UNTIL_DEAD = 30


@contextmanager
def locked(output: Path, file: Path, flag: str) -> Iterator[None]:
    """Hold `output`, which the user named with `flag`, by way of the lock `file`."""
    holder, released = f"{socket.gethostname()} {secrets.token_hex(8)}", threading.Event()
    with ExitStack() as handles:
        got = _flock(handles.enter_context(file.open("a")))
        if _is_held(file, got):
            raise UserError(f"Another job is writing to {output}. Wait for it, or choose another {flag}.")
        if got is False:  # the dead host's lock stays with the old file
            file.unlink()
            _flock(handles.enter_context(file.open("a")))
        file.write_text(f"{holder} 0")
        heart = threading.Thread(target=_beat, args=(file, holder, released), daemon=True)
        heart.start()
        try:
            yield
        finally:
            released.set()
            heart.join()
            with suppress(OSError):
                file.write_text("")


def require_usable(folder: Path) -> None:
    """Find out now, not at the first save, what the file system can do."""
    with tempfile.TemporaryDirectory(prefix=".probe-", dir=folder) as scratch:
        first, second = Path(scratch, "first"), Path(scratch, "second")
        first.mkdir()
        for name in ("old", "new"):
            (first / name).write_text(name)
        try:
            (first / "new").replace(first / "old")
            first.replace(second)
        except OSError as error:
            raise UserError(
                f"The file system of --output_dir {folder} cannot rename files and folders ({error.strerror}), which "
                "saving safely needs. Write to another one, and copy the result."
            ) from error
        try:
            first.symlink_to(second.name)
        except OSError:
            say(f"{folder} cannot hold links, so a model that is saved under two names is copied.")
        with (second / "old").open("a") as handle:
            if _flock(handle) is None:
                say(f"{folder} has no file locks, so a start after a kill first waits {SECONDS_UNTIL_DEAD} seconds.")


def _flock(handle: IO[str]) -> bool | None:
    """Whether this process now has the lock. None if the file system has no locks."""
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _is_held(file: Path, got: bool | None) -> bool:
    beat = file.read_text(errors="replace")
    if not beat or (got is not None and beat.startswith(f"{socket.gethostname()} ")):
        return got is False
    say(f"Waiting to see whether the job that locked {file.parent} is alive.")
    deadline = time.monotonic() + SECONDS_UNTIL_DEAD
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if (now := file.read_text(errors="replace")) != beat:
            return bool(now)
    return False


def _beat(file: Path, holder: str, released: threading.Event) -> None:
    for number in count(1):
        if released.wait(SECONDS_BETWEEN_BEATS):
            return
        with suppress(OSError), file.open("r+") as stream:  # opened anew, so that other hosts see the change
            if (beat := stream.read()) and not beat.startswith(holder):
                os.write(2, f"error: another job has taken over {file.parent}.\n".encode())
                os._exit(1)
            stream.seek(0)
            stream.write(f"{holder} {number}")
