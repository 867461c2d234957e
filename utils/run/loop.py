"""The one training loop: checks, resume, steps, evaluation, checkpoints, export."""

import gc
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from tercet.utils import distributed, hardware
from tercet.utils.batch import Ints
from tercet.utils.engine.settings import check_settings
from tercet.utils.errors import StoppedError, TercetError, UserError, first_line
from tercet.utils.files import write_json
from tercet.utils.hardware import GIB
from tercet.utils.log import figures, progress, say, warn
from tercet.utils.options.flags import JobFlags, TrainFlags
from tercet.utils.options.stored import SUMMARY, continued_run, read_state, run_of
from tercet.utils.run import checkpoint, output, watchdog
from tercet.utils.run.checkpoint import Position
from tercet.utils.run.dry_run import describe
from tercet.utils.run.identity import changed
from tercet.utils.run.memory.estimate import peak
from tercet.utils.run.memory.load import Load
from tercet.utils.run.metrics import Journal, Step, finite, traced
from tercet.utils.run.plan import Plan
from tercet.utils.run.signals import StopSignals
from tercet.utils.run.task import Task
from tercet.utils.run.trackers import require_installed
from tercet.utils.storage import hub
from tercet.utils.storage.ledger import Ledger
from tercet.utils.storage.names import BOARD, TRACE

F = TypeVar("F", bound=TrainFlags)
P = TypeVar("P", bound=Plan[TrainFlags])

SPEED = ("tokens_per_second", "peak_memory_gb", "flop_utilisation")
OVERFITTED = 0.02  # the share by which the held-out loss may end above its lowest


def check(plan: Plan[TrainFlags], show: bool = True) -> None:
    """All that can be checked and shown without weights."""
    for role in plan.roles.values():
        check_settings(role, plan.flags)
    require_installed(plan.flags.report_to)
    if show:
        describe(plan)


def retrains(flags: TrainFlags) -> bool:
    """Whether a run that is finished is to be trained again. A job that Slurm has requeued has already done that."""
    return flags.overwrite and os.environ.get("SLURM_RESTART_COUNT", "0") == "0"


@contextmanager
def joined(flags: JobFlags, *later: JobFlags) -> Iterator[None]:
    """The setting in which stages are planned: the ranks know of each other, and hub names keep their commits."""
    if not flags.only_checks:
        distributed.start(flags.stall_minutes)
    commits = {name: it for stage in (flags, *later) for name, it in continued_run(stage).get("commits", {}).items()}
    with watchdog.watching(flags.stall_minutes), hub.pinned(commits):
        yield


def run(
    flags: F, make_plan: Callable[[F], P], make_task: Callable[[P], Task], alone: bool = True, last: bool = True
) -> None:
    """A stage that is not `alone` is never trained again once it is finished."""
    with joined(flags):
        plan = make_plan(flags)
        check(plan)
        if flags.dry_run:
            return
        if any(theirs != plan.identity for theirs in distributed.gather(plan.identity)):
            raise UserError("The ranks read different data, models or flags. Give every node the same files.")
        with output.claimed(Path(flags.folder)) as ledger:
            start = output.survey(plan, ledger, retrain=alone and retrains(flags))
            if start.finished:
                again = " To train it again, pass --overwrite." * (not flags.overwrite)
                say(f"{flags.folder} already holds this run, finished.{again}")
                return
            plan = output.begin(plan, ledger, start)
            stop = Training(plan, make_task(plan), ledger, start.checkpoint).run()
    gc.collect()
    hardware.current().start_afresh()  # for the next stage of `tercet run`
    if stop and not last:
        raise StoppedError("Stopped. This stage is finished.", stop)


class Training:
    def __init__(self, plan: Plan[TrainFlags], task: Task, ledger: Ledger, saved: Path | None) -> None:
        self.plan, self.flags, self.task, self.ledger = plan, plan.flags, task, ledger
        self.position = self._restore(saved) if saved else Position(before=self._evaluate(0, "Before"))
        board = Path(self.flags.tensorboard_path or ledger.folder / BOARD)
        self.journal = Journal(ledger, board, self.position.log_sizes, self.position.step, self.flags.report_to)
        self._saved_step, self._saved_at = self.position.step, time.monotonic()
        self._settle()

    def run(self) -> int:
        """Returns the number of a signal that came too late to stop it."""
        with closing(self.journal), StopSignals() as signals:
            try:
                self._steps(signals)
                self._finish()
            except Exception:
                self._save_after_failure()
                raise
            self.task.close()  # not after an error: it may wait for other ranks
            return signals.requested()

    def _steps(self, signals: StopSignals) -> None:
        flags, position = self.flags, self.position
        self.journal.plot(0, _held_out(position.before if position.step == 0 else {}))
        if position.unlogged:
            self._log(Step(**position.unlogged))
        with progress("Training", self.plan.steps, position.step, eager=flags.print_loss) as show:
            for step, indices in self.plan.batches(position.step):
                metrics = (taken := self._step(step, indices)).metrics
                position.step, position.seconds = step, position.seconds + metrics["seconds"]
                self._log(taken)
                shown = (name for name in (*self.task.shown, *SPEED) if finite(metrics.get(name)) is not None)
                show(step, figures({name: metrics[name] for name in shown}))
                stop = signals.requested()
                overdue = distributed.largest(int(0 < flags.save_minutes * 60 <= time.monotonic() - self._saved_at))
                if stop or overdue or (flags.save_steps and step % flags.save_steps == 0):
                    path = self._save()
                    if stop:
                        raise StoppedError(f"Stopped, and saved {path}. Run the same command to resume.", stop)

    def _step(self, step: int, indices: Ints) -> Step:
        task, dropout = self.task, np.random.default_rng([self.flags.seed, step, distributed.rank()])
        torch.manual_seed(int(dropout.integers(2**63)))
        for runner in task.runners.values():
            runner.flops = 0.0
        trace = self.ledger.folder / TRACE if self.flags.profile and step == min(2, self.plan.steps) else None
        if trace:
            distributed.on_first_rank(lambda: self.ledger.add(trace))
        with traced(trace):
            task.clock.start()
            taken = task.step(step, indices)
            flops = distributed.total(sum(runner.flops for runner in task.runners.values()))
            speed = task.clock.stop(taken.metrics["tokens"], flops)
        return Step(taken.metrics | speed | {"skipped_updates": task.skipped_updates}, taken.rollouts)

    def _log(self, taken: Step) -> None:
        """If the evaluation fails, the step is saved all the same, and a resumed run starts here."""
        step, asked = self.position.step, self.flags.eval_interval
        interval = max(math.ceil(self.plan.steps / 5), 5) if asked is None else asked
        self.position.unlogged, metrics = vars(taken), taken.metrics
        self._settle()
        if interval and step % interval == 0 and step < self.plan.steps:
            metrics = metrics | _held_out(self._evaluate(step, f"Step {step}"))
        self.journal.record(step, metrics, taken.rollouts)
        self.position.unlogged = None
        self._settle()

    def _evaluate(self, step: int, label: str) -> dict[str, float]:
        if not len(self.plan.held_out):
            return {}
        found = self.task.evaluate(step)
        say(f"{label}, on held-out rows: {figures(found)}")
        return found

    def _finish(self) -> None:
        plan, task, ledger = self.plan, self.task, self.ledger
        after = self._evaluate(plan.steps, "After")
        self.journal.plot(plan.steps, _held_out(after))
        summary = self._summary(after)
        with ExitStack() as publishing:
            staged = distributed.on_first_rank(lambda: publishing.enter_context(ledger.staging(ledger.folder)))
            summary |= task.finish(staged)
            distributed.on_first_rank(lambda: output.add_readmes(staged, finite(summary), ledger))
            distributed.on_first_rank(lambda: output.remove_exports(ledger))
            distributed.on_first_rank(publishing.close)
        if self.flags.keep_checkpoints and self._saved_step != plan.steps:
            try:
                self._save()
            except TercetError as error:
                warn(f"The model is saved, but not the last checkpoint, from which to extend this run: {error}")

        def conclude() -> None:
            ledger.add(ledger.folder / SUMMARY)
            write_json(ledger.folder / SUMMARY, finite(summary))
            output.prune(ledger, plan.steps, self.flags.keep_checkpoints)

        distributed.on_first_rank(conclude)
        say(f"Finished: {ledger.folder}")

    def _summary(self, after: dict[str, float]) -> dict[str, Any]:
        plan, task = self.plan, self.task
        return {
            "stage": self.flags.stage,
            "steps": plan.steps,
            "seconds": self.position.seconds,
            "skipped_updates": task.skipped_updates,
            "fast_path": all(trainer.network.is_fast for trainer in task.trainers.values()),
            "paths": {name: "fast" if runner.network.is_fast else "plain" for name, runner in task.runners.items()},
            "rows": {
                "train": len(plan.train),
                "held_out": len(plan.held_out),
                "overlap": plan.splits.overlap,
                "dropped_for_overlap": plan.splits.dropped_for_overlap,
            },
            "memory_gb": {"estimated": peak(Load.of(plan)) / GIB, "peak": hardware.current().peak_memory() / GIB},
            "before": self.position.before,
            "after": after,
            "warnings": distributed.on_first_rank(lambda: self._overfitting(after)),
        }

    def _overfitting(self, after: dict[str, float]) -> list[str]:
        lowest, step = min(self.journal.series("eval/loss"), default=(math.inf, 0))
        # Where every pair is ranked rightly, the loss says only how wide the margins are.
        if after.get("accuracy") == 1 or not after.get("loss", 0.0) > lowest * (1 + OVERFITTED) + OVERFITTED / 2:
            return []
        warn(
            text := (
                f"Overfitting: the held-out loss was lowest at step {step} ({lowest:.3g}), and ended at "
                f"{after['loss']:.3g}. Train for fewer steps, lower the learning rate, or add data."
            )
        )
        return [text]

    def _restore(self, saved: Path) -> Position:
        task, earlier = self.task, run_of(saved)
        if read_state(saved).get("run", {}).get("id") == self.ledger.run.get("id"):
            position, state = checkpoint.restore(task, saved)
            task.restore(state)
            checkpoint.restore_weight_copies(task, saved, list(task.weight_copies))
        else:  # another run's. Its figures may be for other rows or rewards, so the starting model is measured again.
            before = self._evaluate(0, "Before")
            position, state = checkpoint.restore(task, saved)
            checkpoint.restore_weight_copies(task, saved, task.carry_on(state, changed(earlier, self.plan).keys()))
            position.before = before
        say(f"Resuming from {saved}")
        return position

    def _settle(self) -> None:
        """Note a point to which a failure can go back."""
        self._settled = json.dumps(self.task.state()), self.task.applied_updates
        self.position.log_sizes = self.journal.sizes()

    def _save(self) -> Path:
        self._saved_step = self.position.step  # also if it fails: there is no use in trying again
        path = checkpoint.save(self.task, self.position, self.ledger)
        keep = max(self.flags.keep_checkpoints, 1)
        distributed.on_first_rank(lambda: output.prune(self.ledger, self.position.step, keep))
        self._saved_at = time.monotonic()
        return path

    def _save_after_failure(self) -> None:
        """That needs every rank to have failed, and none of them inside an optimizer's step."""
        task, (state, applied) = self.task, self._settled
        if self._saved_step == self.position.step:
            return
        standing = watchdog.meet_after_failure((self.position.step, task.applied_updates, task.is_sound))
        if not task.is_sound or standing is None or len(set(standing)) > 1:
            return
        task.restore(json.loads(state))
        try:
            path = self._save()
        except Exception as error:
            warn(f"Nothing more could be saved: {first_line(error)}")
            return
        partly = f", with a part of step {self.position.step + 1}'s updates" * (applied != task.applied_updates)
        say(f"Saved {path}{partly}.")


def _held_out(found: dict[str, float]) -> dict[str, float]:
    return {f"eval/{name}": value for name, value in found.items()}
