"""The output folder: what run it holds, and whether this run may carry that one on."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from tercet.utils import distributed
from tercet.utils.data.folders import list_files
from tercet.utils.errors import TercetError, UserError
from tercet.utils.log import say
from tercet.utils.models.export import versions
from tercet.utils.models.readme import README, write_readmes
from tercet.utils.options.flags import TrainFlags
from tercet.utils.options.launcher import SECONDS_TO_APPEAR
from tercet.utils.options.stored import CHECKPOINTS, RUN, SUMMARY, defaults, first_format, read_state, run_of
from tercet.utils.run import checkpoint
from tercet.utils.run.identity import changes, require_same_start
from tercet.utils.run.plan import Plan, Sizes
from tercet.utils.storage import hub, names
from tercet.utils.storage.ledger import STAGING, Ledger
from tercet.utils.storage.lock import LOCK, locked, require_usable

P = TypeVar("P", bound=Plan[TrainFlags])


@dataclass(frozen=True)
class Start:
    """What a run will do about its folder."""

    finished: bool = False  # it has nothing to do
    checkpoint: Path | None = None
    anew: bool = True  # it is not the run that the folder records


@contextmanager
def claimed(folder: Path) -> Iterator[Ledger]:
    """Hold the folder against other jobs, and make sure that every rank sees it. Only the first rank may write."""
    token = folder / f".shared-{secrets.token_hex(8)}"

    def claim() -> str:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            require_usable(folder)
            held.enter_context(locked(folder, folder / LOCK, "--output_dir"))
            token.touch()
        except OSError as error:
            raise UserError(f"Cannot write to --output_dir {folder}: {error.strerror}.") from error
        return token.name

    with ExitStack() as held:
        _require_shared(folder / distributed.on_first_rank(claim))
        yield Ledger(folder)


def survey(plan: Plan[TrainFlags], ledger: Ledger, retrain: bool) -> Start:
    """Anything that would lose work needs --overwrite. With `retrain`, a finished run is trained again."""
    flags, run, own = plan.flags, ledger.run, checkpoints(ledger)
    spare_inputs(flags.inputs(), ledger)
    for path in (ledger.folder / RUN, *names.wanted(ledger.folder, asdict(flags), flags.stage)):
        ledger.require_free(path)
    finished = is_finished(ledger)
    has_work, differences = finished or bool(own), changes(run, plan) if run else []
    origin = Path(flags.resume_from) if flags.resume_from else None
    inside = next((it for it in own if origin and it.resolve() == origin.resolve()), None)
    continues = origin is None or _began_at(run, origin) or (finished and own[-1:] == [inside])
    if has_work and continues and not differences and not (finished and retrain):
        if finished:
            return Start(finished=True)
        if sound := checkpoint.newest_sound(own):
            return Start(checkpoint=sound, anew=False)
        if not flags.overwrite:
            raise TercetError(f"Every checkpoint in {ledger.folder} is damaged. To start again, pass --overwrite.")
    if has_work and not flags.overwrite and own[-1:] != [inside]:
        raise UserError(_refusal(ledger, differences, inside))
    if origin:
        _require_fit(origin, plan)
    return Start(checkpoint=inside or origin)


def begin(plan: P, ledger: Ledger, start: Start) -> P:
    """Clear the folder for a new run, or take over the global batch of the run that it holds."""
    if not start.anew:
        distributed.on_first_rank(ledger.remove_leftovers)
        if (sizes := Sizes(**ledger.run["sizes"])) != plan.sizes:
            say(f"Keeping the saved global batch of {sizes.step} rows, split over {distributed.world_size()} ranks.")
        return replace(plan, sizes=sizes)
    run = distributed.gather(_record(plan, start.checkpoint))[0]  # now every rank has surveyed the folder

    def clear() -> None:
        if start.checkpoint in checkpoints(ledger):
            later = checkpoints(ledger)[checkpoints(ledger).index(start.checkpoint) + 1 :]
            ledger.remove([ledger.folder / SUMMARY, *(file for it in later for file in ledger.files(it))])
            ledger.remove_leftovers()
        else:
            discard(ledger)
        ledger.describe(run)

    distributed.on_first_rank(clear)
    ledger.run = run
    return plan


def discard(ledger: Ledger) -> None:
    """The run is marked first, so that what a kill leaves of it is never taken for work."""
    if ledger.run:
        ledger.describe(ledger.run | {"discarded": True})
        ledger.adopt(names.own_report(ledger.folder))
        ledger.remove(ledger.files())


def is_finished(ledger: Ledger) -> bool:
    summary = ledger.folder / SUMMARY
    return summary in ledger and summary.exists() and not ledger.run.get("discarded")


def checkpoints(ledger: Ledger) -> list[Path]:
    """The oldest first."""
    recorded = {file.parent for file in ledger.files() if not ledger.run.get("discarded") and file.exists()}
    return [step for step in names.steps_in(ledger.folder) if step in recorded]


def prune(ledger: Ledger, step: int, keep: int) -> None:
    """Any beyond this step were found damaged. The one that the run began at is an input, and stays."""
    own = [it for it in checkpoints(ledger) if not _began_at(ledger.run, it)]
    kept = [it for it in own if names.step_of(it) <= step][::-1][:keep]
    ledger.remove(file for old in own if old not in kept for file in ledger.files(old))


def remove_exports(ledger: Ledger) -> None:
    """Those of an earlier ending, which may have had other files."""
    lasting = (CHECKPOINTS, names.METRICS, names.ROLLOUTS, names.TRACE, STAGING)
    files = [file for file in ledger.files() if not file.name.startswith("events.out.tfevents")]
    ledger.remove(file for file in files if not file.relative_to(ledger.folder).parts[0].startswith(lasting))


def add_readmes(staged: Path, summary: dict[str, Any], ledger: Ledger) -> None:
    """Where the user keeps a README, that stays."""
    write_readmes(staged, summary)
    for file in list(staged.rglob(README)):
        if (target := ledger.folder / file.relative_to(staged)).exists() and target not in ledger:
            file.unlink()


def spare_inputs(inputs: Iterable[tuple[str, str]], ledger: Ledger) -> None:
    """Refuse an input that a run in this folder would delete."""
    own = {file.resolve() for file in ledger.files()}
    for flag, entry in inputs:
        path = Path(entry).expanduser()
        if flag.endswith("name_or_path"):
            if path.resolve() == ledger.folder.resolve() or not own.isdisjoint(it.resolve() for it in path.glob("*")):
                raise UserError(
                    f"--output_dir {ledger.folder} holds the starting model {entry}. Choose another folder."
                )
        elif not own.isdisjoint(it.resolve() for it in (list_files(path).files if "data" in flag else [path])):
            raise UserError(f"--{flag} {entry} is a file of the run in {ledger.folder}. Choose another --output_dir.")


def _began_at(run: dict[str, Any], checkpoint: Path) -> bool:
    return [it["checkpoint"] for it in run.get("resumed_from", ())][-1:] == [str(checkpoint.resolve())]


def _refusal(ledger: Ledger, differences: list[str], inside: Path | None) -> str:
    own = checkpoints(ledger)
    if inside:
        return (
            f"{ledger.folder} holds later checkpoints than {inside.name}. To branch from it, choose another "
            "--output_dir. To discard them, pass --overwrite."
        )
    held = f"{ledger.folder} holds {'a finished' if is_finished(ledger) else 'an unfinished'} run"
    listed = "".join(f"\n  {line}" for line in differences or ["it did not start from this --resume_from"])
    carry_on = f" carry that run on with them (--resume_from {own[-1]})," if own else ""
    return (
        f"{held} that differs from this one:{listed}\n"
        f"Undo the changes,{carry_on} choose another --output_dir, or discard that run with --overwrite."
    )


def _require_fit(origin: Path, plan: Plan[TrainFlags]) -> None:
    require_same_start(run_of(origin), plan, origin)
    if (step := read_state(origin)["position"]["step"]) > plan.steps:
        raise UserError(f"{origin} is at step {step}, and this run ends at {plan.steps}. Raise --max_steps.")
    if checkpoint.newest_sound([origin]) is None:
        raise UserError(f"--resume_from {origin} is damaged. Name an older checkpoint.")


def _record(plan: Plan[TrainFlags], origin: Path | None) -> dict[str, Any]:
    """All of run.json but its list of files."""
    history = []
    if origin:
        earlier, step = run_of(origin), read_state(origin)["position"]["step"]
        found = changes(earlier, plan, on_any_ranks=True)
        history = [
            *earlier.get("resumed_from", ()),
            {"checkpoint": str(origin.resolve()), "step": step, "changes": found},
        ]
        say(f"Carrying on from {origin}" + "".join(f"\n  {line}" for line in found))
    places = {name: Path(role.spec.path) for name, role in plan.roles.items()}
    record = {
        "id": secrets.token_hex(8),
        "identity": plan.identity,
        "sizes": asdict(plan.sizes),
        "ranks": distributed.world_size(),
        "flags": asdict(plan.flags),
        "defaults": defaults(type(plan.flags)),
        "first_format": first_format(run_of(origin) if origin else {}),
        "versions": versions(),
        "commits": hub.commits(),
        "folders": {name: str(place.resolve()) for name, place in places.items() if place.is_dir()},
        "chat_template": plan.contract.template.source,
        "resumed_from": history,
    }
    return json.loads(json.dumps(record))


def _require_shared(token: Path) -> None:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = distributed.gather(token.exists())
    if distributed.rank() == 0:
        token.unlink()
    if not all(seen):
        raise UserError(
            f"Rank {seen.index(False)} does not see rank 0's --output_dir {token.parent}. "
            "Checkpoints need a folder that all nodes share."
        )
