"""Runs the Tercet commands in a file, one after another, as one rank of a launcher."""

import json
import sys
from pathlib import Path

from tercet.training.cli import dispatch
from tercet.utils.launch import run_command

if __name__ == "__main__":
    run_command(lambda _: [dispatch(json.loads(line)) for line in Path(sys.argv[-1]).read_text().splitlines()])
