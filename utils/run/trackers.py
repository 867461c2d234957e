"""accelerate's trackers. Each is fed by a thread of its own, so that an outage costs training nothing."""

import math
import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from tercet.utils.errors import UserError, first_line
from tercet.utils.log import warn

BUILT_IN = ("tensorboard", "none")  # names that need no tracker
PROJECT, TAG = "tercet", "tercet_run"
SECONDS_TO_FINISH, SECONDS_TO_RETRY = 60.0, 10.0
LAST_ATTEMPTS = 3  # that may fail once training has ended


def require_installed(names: tuple[str, ...]) -> None:
    if wanted := [name for name in names if name not in BUILT_IN]:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

        for name in wanted:
            if name not in LOGGER_TYPE_TO_CLASS:
                raise UserError(f"--report_to takes {', '.join(LOGGER_TYPE_TO_CLASS)}, not {name}.")
            if name not in map(str, get_available_trackers()):
                raise UserError(f"--report_to {name} is not installed: pip install {name}")


class Tracker:
    def __init__(self, name: str, run: Mapping[str, Any], folder: Path) -> None:
        """`run` is run.json, by whose id a resumed run finds its own in the tracker."""
        self.name, self._run, self._folder = name, run, folder.resolve()
        self._waiting: SimpleQueue[tuple[int, dict[str, float]] | None] = SimpleQueue()
        self._tracker: Any = None
        self._closing, self._warned = threading.Event(), False
        self._thread = threading.Thread(target=self._feed, daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        numbers = {name: it for name, it in metrics.items() if isinstance(it, int | float) and math.isfinite(it)}
        self._waiting.put((step, numbers))

    def close(self) -> None:
        self._closing.set()
        self._waiting.put(None)
        self._thread.join(SECONDS_TO_FINISH)
        if self._thread.is_alive() or not self._waiting.empty():
            warn(f"{self.name} did not get every step. metrics.jsonl has them all.")

    def _feed(self) -> None:
        entry, attempts = self._waiting.get(), LAST_ATTEMPTS
        while entry and attempts:
            if self._sent(*entry):
                entry = self._waiting.get()
            elif self._closing.wait(SECONDS_TO_RETRY):
                attempts -= 1
        if self._tracker:
            with suppress(Exception):
                self._tracker.finish()

    def _sent(self, step: int, metrics: dict[str, float]) -> bool:
        try:
            self._tracker = self._tracker or self._started()
            self._tracker.log({re.sub(r"[^\w./ -]", "_", name): it for name, it in metrics.items()}, step=step)
        except Exception as error:
            if not self._warned:
                warn(f"{self.name} failed, and is tried again while training goes on: {first_line(error)}")
            self._warned = True
            return False
        return True

    def _started(self) -> Any:
        from accelerate import PartialState
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        kind, id_, title = LOGGER_TYPE_TO_CLASS[self.name], self._run["id"], "/".join(self._folder.parts[-2:])
        project, settings = PROJECT, {"logging_dir": str(self._folder)} if kind.requires_logging_directory else {}
        if self.name == "wandb":
            project = os.environ.get("WANDB_PROJECT", PROJECT)
            settings = {"id": id_, "resume": "allow", "name": os.environ.get("WANDB_NAME", title)}
        elif self.name == "mlflow":
            settings = _mlflow_run(id_) or {"run_name": title}
        PartialState()  # its trackers log through that
        tracker = kind(project, **settings)
        tracker.start()
        if "run_id" not in settings:  # MLflow refuses to change a run's flags
            tracker.store_init_configuration(self._run["flags"] | {TAG: id_})
        return tracker


def _mlflow_run(id_: str) -> dict[str, str]:
    import mlflow

    mlflow.end_run()  # of an attempt that failed halfway
    found = mlflow.search_runs(
        filter_string=f"params.{TAG} = '{id_}'", search_all_experiments=True, output_format="list"
    )
    return {"run_id": found[0].info.run_id} if found else {}
