"""What a person sees: log lines and progress on standard error, results on standard output."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

# Markup and emoji codes are off because users' text passes through.
results = Console(markup=False, highlight=False, emoji=False)
console = Console(markup=False, highlight=False, emoji=False, stderr=True)

SECONDS_BETWEEN_LINES = 10
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of show."""
    return _TERMINAL_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def speaks() -> bool:
    """Only the first rank reports."""
    return os.environ.get("RANK", "0") == "0"


def say(text: str, style: str | None = None) -> None:
    if speaks():
        console.print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow")


def figures(values: Mapping[str, object]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in values.items()
    )


def side_by_side(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    results.print(f"\n{printable(title)}", style="bold", soft_wrap=True)
    table = Table(*(Column(heading, ratio=1, overflow="fold") for heading in headings), expand=True, show_lines=True)
    for row in rows:
        table.add_row(*(printable(cell.strip()) for cell in row))
    results.print(table)


@contextmanager
def progress(label: str, total: int, done: int = 0, eager: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Yield `update(done, detail)`, which drives a bar on a terminal and writes plain lines to a log.

    A log gets a line every few seconds, or for every update if `eager`.
    """
    if console.is_terminal and speaks() and not eager:
        columns = (TextColumn(label), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn())
        # The figures take what room is left, so that a narrow terminal keeps the bar and the ETA.
        detail_column = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
        with Progress(*columns, detail_column, console=console, transient=True, expand=True) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda now, detail: bar.update(task, completed=now, description=detail)
        return

    start = last_line = time.monotonic()

    def write_line(now: int, detail: str) -> None:
        nonlocal last_line
        if eager or time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            left = timedelta(seconds=round((last_line - start) * (total - now) / max(now - done, 1)))
            say(f"{label} {now}/{total}  ETA {left}  {detail}".rstrip())

    yield write_line
