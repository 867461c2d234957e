"""The report, and its short form for the terminal."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from tercet.utils.errors import UserError
from tercet.utils.log import figures, printable, results, side_by_side
from tercet.utils.report import findings
from tercet.utils.report.charts import charts, overlays
from tercet.utils.report.runs import Folder, StageRun
from tercet.utils.storage.names import REPORT, is_report

TITLES = {
    "sft": "Step 1: supervised fine-tuning",
    "reward": "Step 2: reward model",
    "dpo": "Direct preference optimisation",
    "rlhf": "Step 3: reinforcement learning",
}
ANSWERS_IN_PAGE, ANSWERS_IN_TERMINAL = 20, 3


def write_report(path: Path, file: Path | None = None) -> Path:
    folder = Folder.at(path)
    headings, rows = folder.answers()
    values = {"folder": folder, "charts": charts, "headings": headings, "rows": rows[:ANSWERS_IN_PAGE]}
    return _write(file or path / REPORT, "page.html", name=path.resolve().name, **values)


def write_overlay(paths: list[Path], file: Path) -> Path:
    folders = {findings.label(path, paths): Folder.at(path) for path in paths}
    stages = {
        stage: runs
        for stage in TITLES
        if (runs := {name: run for name, it in folders.items() for run in it.runs if run.stage == stage})
    }
    values = {"folders": folders, "stages": stages, "overlays": overlays, "differing": _differing}
    return _write(file, "overlay.html", name=" against ".join(folders), **values)


def show_ending(path: Path) -> None:
    headings, rows = (folder := Folder.at(path)).answers()
    for row in rows[:ANSWERS_IN_TERMINAL]:
        titles = [f"{name} ({figures({'reward': it['reward']})})" for name, it in zip(headings, row, strict=True)]
        side_by_side(row[0]["prompt"], titles, [[it["answer"] for it in row]])
    parts = {
        "Verdict": findings.verdict(folder),
        "Against the model that you supplied": findings.against_supplied(folder),
        "Next": [f"{text} {command}".strip() for text, command in findings.next_steps(folder)],
    }
    for title in filter(parts.get, parts):
        results.print(f"\n{title}", style="bold")
        results.print(printable("\n".join(parts[title])), soft_wrap=True)


def _differing(runs: dict[str, StageRun]) -> list[str]:
    """The flags that are not the same in all."""
    names = dict.fromkeys(name for run in runs.values() for name in run.flags if name != "output_dir")
    return [name for name in names if len({repr(run.flags.get(name)) for run in runs.values()}) > 1]


def _write(file: Path, template: str, **values: Any) -> Path:
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    page = environment.get_template(template).render(titles=TITLES, findings=findings, **values)
    if file.exists() and not is_report(file):
        raise UserError(f"{file} is not a report of Tercet's, so it is left alone. Move it, then run `tercet report`.")
    try:
        file.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from error
    return file
