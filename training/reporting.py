"""`tercet report FOLDER`: write FOLDER/report.html for a `tercet run`, or for one stage."""

from collections.abc import Sequence
from pathlib import Path

import tyro


def report(folder: Path, /) -> None:
    """Write report.html, one page that works offline.

    Args:
        folder: The --output_dir of `tercet run`, or of one stage.
    """
    from tercet.utils.report.page import write_report

    print(write_report(folder))


def main(argv: Sequence[str]) -> None:
    tyro.cli(report, args=argv, prog="tercet report")
