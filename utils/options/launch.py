"""How a command starts and ends: its ranks, messages instead of tracebacks, exit statuses."""

import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tercet.utils.errors import StoppedError, UserError, explained, first_line
from tercet.utils.log import printable, say
from tercet.utils.options import given, launcher
from tercet.utils.options.flags import JobFlags
from tercet.utils.options.launcher import LAUNCHER, Job

NODE_RANK = "TERCET_NODE_RANK"  # set where a command is started on each node of its hostfile


def is_rank(flags: JobFlags) -> bool:
    """Whether this process is one of the run's ranks. In a pod, RANK and WORLD_SIZE may count nodes instead."""
    if LAUNCHER in os.environ:
        return True
    if not os.environ.keys() >= {"RANK", "WORLD_SIZE"}:
        return False
    asked = flags.num_gpus or 1
    return asked <= int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else asked == 1 and not flags.hostfile


def planned_ranks(flags: JobFlags) -> int:
    """How many processes the run has, or will have once it is launched."""
    return int(os.environ["WORLD_SIZE"]) if is_rank(flags) else sum(_slots(flags))


def relaunched(flags: JobFlags, command: str, argv: Sequence[str], shared: Path | None = None) -> bool:
    """If the flags ask for more processes, run the same command in them. Nodes share the folder `shared`."""
    if _pods() > 1 and not flags.hostfile and not os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT"}:
        raise UserError("WORLD_SIZE is above 1, so set MASTER_ADDR and MASTER_PORT too. To run alone, unset it.")
    if is_rank(flags):
        return False
    if flags.only_checks or (planned_ranks(flags) == 1 and flags.hostfile is None):
        os.environ.pop("RANK", None)  # whatever it counted, this process is the first
        return False
    if given.OBJECTS:
        raise UserError("Other processes cannot be given Python objects. Put them in a file, and pass FILE:NAME.")
    hosts = list(launcher.read_hostfile(flags.hostfile, None)) if flags.hostfile else []
    slots, visible = _slots(flags), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and not hosts and (count := len(visible.split(","))) < slots[0]:
        raise UserError(f"--num_gpus is {flags.num_gpus}, but CUDA_VISIBLE_DEVICES lists {count}.")
    address = os.environ.get("MASTER_ADDR", hosts[0] if hosts else "") if len(slots) > 1 else "127.0.0.1"
    # Nodes that are started one by one cannot tell each other a port.
    port = os.environ.get("MASTER_PORT") or ("29500" if NODE_RANK in os.environ else launcher.free_port())
    job = Job([command, *argv], slots, address, port)
    if len(hosts) > 1 and NODE_RANK not in os.environ:
        return _succeeded(launcher.on_all_nodes(job, hosts, shared or Path(flags.folder)))
    node = int(os.environ[NODE_RANK if hosts else "RANK"]) if len(slots) > 1 else 0
    if not 0 <= node < len(slots):
        raise UserError(f"This is node {node}, but the nodes are numbered from 0 to {len(slots) - 1}.")
    return _succeeded(launcher.on_this_node(job, node))


def _succeeded(status: int) -> bool:
    if status:
        sys.exit(status)  # the ranks have said why
    return True


def _slots(flags: JobFlags) -> list[int]:
    """The ranks on each node."""
    if flags.hostfile:
        return list(launcher.read_hostfile(flags.hostfile, flags.num_gpus).values())
    return [flags.num_gpus or 1] * _pods()


def _pods() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def run_command(main: Callable[[Sequence[str]], object]) -> None:
    """Run a command on this process's arguments, and turn what goes wrong into a message and a status."""
    gc.set_threshold(200_000)  # at the default, collections add seconds to importing torch and transformers
    forbid_downloaded_code()
    if isinstance(sys.stdout, io.TextIOWrapper):  # as standard error does, in a locale that lacks a character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(sys.argv[1:])
        gc.freeze()  # and one more second to exiting
    except StoppedError as stop:
        say(str(stop))
        sys.exit(stop.status)
    except KeyboardInterrupt:
        fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:  # as in `tercet ... | head`
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        if known := explained(error):
            fail(str(known), known.status)
        traceback.print_exc()
        fail(first_line(error), 1)


def forbid_downloaded_code() -> None:
    os.environ["USE_HUB_KERNELS"] = "NO"  # some architectures would fetch some as they are built


def fail(message: str, status: int) -> NoReturn:
    several = _pods() > 1
    where = f" on rank {os.environ['RANK']}" if several else ""
    print(printable(f"error{where}: {message}"), file=sys.stderr, flush=True)
    if several:
        os._exit(status)  # an orderly exit would wait for ranks that are waiting for this one
    sys.exit(status)


if __name__ == "__main__":  # what pdsh starts on each node
    run_command(lambda argv: sys.exit(launcher.as_a_node(Path(argv[0]), int(argv[1]))))
