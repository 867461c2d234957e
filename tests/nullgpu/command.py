"""Runs a Tercet command in a process that has the mock driver loaded, and reports on it."""

import os
import sys
from contextlib import nullcontext

from tercet.training import cli
from tercet.utils.errors import first_line
from tercet.utils.options.launch import run_command
from tests.nullgpu.__main__ import parse

TRAINING = ("run", "sft", "reward", "dpo", "rlhf")


def install(options):
    """Make Tercet run without values. Returns the report, and the mode under which to run."""
    from tests.nullgpu import decoding, hollow, meter, passes, ranks, report, values

    meter.without_cudnn()
    costs = meter.Meter()
    values.install()
    ranks.install(options.ranks)
    passes.install(costs)
    decoding.install(costs, options.answer_tokens)
    return report.Report(costs, options.command[0]), hollow.install()


def main(argv):
    options = parse(argv)
    if {"-h", "--help"} & set(options.command) or options.command[0] not in cli.COMMANDS:
        cli.dispatch(options.command)
        return
    report, without_values = install(options)
    try:
        with without_values, nullcontext() if options.command[0] in TRAINING else report.pricing():
            cli.dispatch(options.command)
    except Exception as error:
        report.error = first_line(error)
        raise
    finally:
        report.note_memory()
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        if options.json:
            options.json.write_text(report.as_json(ranks))
        if not report.error or report.stages[-1].peak_gib > 0.01:
            print(report.in_words(ranks), file=sys.stderr if options.command[0] == "score" else sys.stdout, flush=True)


if __name__ == "__main__":
    run_command(main)
