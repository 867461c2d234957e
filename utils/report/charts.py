"""Charts, as images that live inside the page."""

import base64
import io
from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tercet.utils.report.runs import StageRun

TRAINING, HELD_OUT = "#7c9cc4", "#c2410c"
CURVES = {
    "sft": {"loss": "Loss", "grad_norm": "Gradient norm", "learning_rate": "Learning rate"},
    "reward": {"loss": "Loss", "accuracy": "Accuracy"},
    "dpo": {"loss": "Loss", "accuracy": "Accuracy", "grad_norm": "Gradient norm"},
    "rlhf": {
        "reward": "Reward",
        "greedy_accuracy": "Greedy accuracy",
        "teacher_kl": "KL to the teacher (nats a token)",
        "kl": "KL (nats an answer)",
        "answer_length": "Answer length (tokens)",
        "stop_rate": "Stop rate",
        "entropy": "Entropy (nats a token)",
        "tied_groups": "Share of tied groups",
        "tool_calls": "Tool calls an answer",
    },
}


def charts(run: StageRun) -> Iterator[tuple[str, str]]:
    """Each chart's title and data URL."""
    for name, axes in _curves([run]):
        if (training := run.series(name))[0]:
            axes.plot(*training, color=TRAINING, label="training", marker="." if len(run.metrics) < 3 else "")
        if (held_out := run.held_out_series(name))[0]:
            axes.plot(*held_out, "o-", color=HELD_OUT, markersize=4, label="held out")
            axes.legend(frameon=False)
        yield axes.get_title("left"), _data_url(axes)
    if run.stage == "rlhf" and (run.series("kl")[0] or run.held_out_series("kl")[0]):
        axes = _axes("Reward against KL", "KL (nats an answer)")
        points = [(it["kl"], it["reward"]) for it in run.metrics if None not in (it.get("kl"), it.get("reward"))]
        axes.plot([kl for kl, _ in points], [reward for _, reward in points], ".", color=TRAINING)
        kl, reward = (dict(zip(*run.held_out_series(name), strict=True)) for name in ("kl", "reward"))
        axes.plot(
            [kl[step] for step in kl if step in reward],
            [reward[step] for step in kl if step in reward],
            "o-",
            color=HELD_OUT,
            markersize=4,
        )
        yield axes.get_title("left"), _data_url(axes)
    if bins := run.summary.get("audit", {}).get("calibration"):
        axes = _axes("Calibration: accuracy by confidence", "the model's confidence")
        axes.plot([0.5, 1], [0.5, 1], "--", color=TRAINING)
        axes.plot(
            [it["confidence"] for it in bins], [it["accuracy"] for it in bins], "o-", color=HELD_OUT, markersize=4
        )
        yield axes.get_title("left"), _data_url(axes)


def overlays(runs: dict[str, StageRun]) -> Iterator[tuple[str, str]]:
    """The same for runs of one stage, by their labels."""
    for name, axes in _curves(list(runs.values())):
        for number, run in enumerate(runs.values()):
            held_out = run.held_out_series(name)
            axes.plot(*held_out, "o-", color=f"C{number}", markersize=4)
            axes.plot(*run.series(name), color=f"C{number}", alpha=0.35 if held_out[0] else 1)
        legend = axes.legend(axes.lines[::2], list(runs), frameon=False, fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a folder's name is text
        yield axes.get_title("left"), _data_url(axes)


def _curves(runs: list[StageRun]) -> Iterator[tuple[str, Axes]]:
    """Empty axes for each metric that any of them has."""
    for name, title in CURVES[runs[0].stage].items():
        if any(run.series(name)[0] or run.held_out_series(name)[0] for run in runs):
            axes = _axes(title, "step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            yield name, axes


def _axes(title: str, x_label: str) -> Axes:
    axes = Figure(figsize=(3.9, 2.6), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def _data_url(axes: Axes) -> str:
    image, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
