"""`tercet report`: one page for a run, or for several on the same axes."""

from collections.abc import Sequence
from pathlib import Path

import tyro


def report(folder: Path, others: tuple[Path, ...] = (), /, output_path: Path | None = None) -> None:
    """Write one page that works offline.

    Args:
        folder: The --output_dir of `tercet run`, of one stage, or of `tercet evaluate`.
        others: More runs, to draw on the same axes.
        output_path: Where the page goes. Default: report.html in the folder, or for several, runs.html here.
    """
    from tercet.utils.report.page import write_overlay, write_report

    print(
        write_overlay([folder, *others], output_path or Path("runs.html"))
        if others
        else write_report(folder, output_path)
    )


def main(argv: Sequence[str]) -> None:
    tyro.cli(report, args=argv, prog="tercet report", use_underscores=True)
