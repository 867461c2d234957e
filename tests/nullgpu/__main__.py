"""What scripts/null_gpu.sh runs: builds the driver, and starts the command in a process that has it loaded."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from tests.nullgpu import build
from tests.nullgpu.cards import CARDS

HOME = Path(__file__).parents[2] / ".null_gpu"
# A rank's own variables, and those that hide a GPU.
UNWANTED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR")


def parse(argv):
    parser = argparse.ArgumentParser(
        prog="scripts/null_gpu.sh",
        description="Run a Tercet command on a mock GPU, without weights. See docs/null-gpu.md.",
        allow_abbrev=False,
    )
    parser.add_argument("--card", choices=CARDS, default="h100", help="the GPU to pose as (default: h100)")
    parser.add_argument(
        "--ranks",
        type=positive(int),
        metavar="N",
        help="run as the first of N ranks, in place of what the command's --num_gpus or --hostfile says",
    )
    parser.add_argument("--json", type=Path, metavar="F", help="also write the report to this file")
    parser.add_argument(
        "--answer_tokens",
        type=positive(int),
        metavar="N",
        help="give answers log-normal lengths with this median (default: every answer reaches its limit)",
    )
    parser.add_argument("--memory_gib", type=positive(float), metavar="X", help="give the card this much memory")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND ...",
        help="what would follow `tercet`; or `python` and its arguments, to run any program on the mock driver",
    )
    options = parser.parse_args(argv)
    if not options.command:
        parser.error("give a command, such as: sft --model_name_or_path MODEL --data_path DATA --max_steps 2")
    if options.command[0] != "python" and (late := {f"--{name}" for name in vars(options)} & set(options.command)):
        parser.error(f"{late.pop()} goes before the command, {options.command[0]}")
    if options.json and (options.json.is_dir() or not options.json.absolute().parent.is_dir()):
        parser.error(f"--json {options.json} must name a file in a folder that exists")
    return options


def positive(kind):
    def number(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def environment(options):
    HOME.mkdir(exist_ok=True)
    driver, card = build.built(HOME), CARDS[options.card]
    if options.memory_gib:
        card = replace(card, memory_bytes=int(options.memory_gib * 2**30))
    own = {
        # By its name alone, since LD_PRELOAD cannot hold a path with a space.
        "LD_PRELOAD": build.LIBRARY,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(driver), os.environ.get("LD_LIBRARY_PATH")])),
        "NULL_GPU_CARD": options.card,
        "TRITON_LIBCUDA_PATH": str(driver),
        # The autotuners' timings mean nothing here, so their choices must not reach a real GPU's caches.
        "TORCHINDUCTOR_CACHE_DIR": str(HOME / "inductor"),
        "TRITON_CACHE_DIR": str(HOME / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        # Every large CPU tensor then gets fresh pages, which hold zeros and take no memory until they are written.
        "MALLOC_MMAP_THRESHOLD_": str(2**20),
    }
    return {name: value for name, value in os.environ.items() if name not in UNWANTED} | card.variables | own


def main():
    options = parse(sys.argv[1:])
    program = options.command[1:] if options.command[0] == "python" else ["-m", "tests.nullgpu.command", *sys.argv[1:]]
    os.execve(sys.executable, [sys.executable, *program], environment(options))


if __name__ == "__main__":
    main()
