"""What a command held, gave up and would have cost on the card."""

import json
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tercet.utils import hardware
from tercet.utils.engine.runner import Runner
from tercet.utils.generation.sampler import FUSING, GRAPHS, Sampler
from tercet.utils.hardware import GIB
from tercet.utils.run import loop
from tercet.utils.run.memory.estimate import peak
from tercet.utils.run.memory.load import Load
from tercet.utils.run.metrics import Clock
from tests.nullgpu.patching import around

PRICED_STEP = 2  # the first also makes the optimizer's state


@dataclass
class Stage:
    """Memory is that of the whole stage. Times and counts are those of one step, on one rank."""

    name: str
    steps: int = 0  # that were completed
    estimated_gib: float | None = None
    peak_gib: float = 0.0
    reserved_gib: float = 0.0
    given_up: list = field(default_factory=list)
    step_seconds: float | None = None
    mfu: float | None = None
    host_waits: int | None = None
    launches: int | None = None
    cost_seconds: dict = field(default_factory=dict)  # by kind of work, the largest first
    phase_seconds: dict = field(default_factory=dict)

    def in_words(self):
        if self.estimated_gib and not self.steps and self.peak_gib < 0.1:
            return f"{self.name}:\n  No step ran, so nothing was measured. A finished folder needs --overwrite."
        estimated = "" if self.estimated_gib is None else f"; the dry run estimates {self.estimated_gib:.1f}"
        lines = [
            f"Memory: {self.peak_gib:.1f} GiB at the peak, {self.reserved_gib:.1f} reserved{estimated}",
            f"Given up: {'; '.join(self.given_up) or 'nothing'}",
        ]
        if self.step_seconds:
            subject = f"step {min(self.steps, PRICED_STEP)}" if self.steps else "the whole command"
            phases = " + ".join(f"{seconds:.3g} {name}" for name, seconds in self.phase_seconds.items())
            shares = (f"{kind} {seconds / self.step_seconds:.0%}" for kind, seconds in self.cost_seconds.items())
            lines += [
                f"Predicted for {subject}: {self.step_seconds:.3g} s{f' ({phases})' if phases else ''}, "
                f"MFU {self.mfu:.0%}, {self.host_waits:,} host waits, {self.launches:,} kernels",
                f"Largest costs: {', '.join(share for share in shares if not share.endswith(' 0%'))}",
            ]
        return "\n".join([f"{self.name}:", *(f"  {line}" for line in lines)])


class Report:
    def __init__(self, meter, command):
        self.meter, self.stages, self.error = meter, [Stage(command)], None
        self._model_flops = 0.0
        self._watch_training()
        self._watch_fallbacks()

    @contextmanager
    def pricing(self):
        """What runs inside is the current stage's step."""
        stage, self._model_flops = self.stages[-1], 0.0
        with self.meter.recording() as costs:
            yield
        stage.step_seconds, stage.cost_seconds = costs.total, dict(costs.seconds.most_common())
        stage.mfu = self._model_flops / (costs.total * self.meter.card.peak_flops) if costs.total else 0.0
        stage.host_waits, stage.launches = round(costs.waits), round(costs.launches)

    def note_memory(self):
        stage = self.stages[-1]
        stage.peak_gib = max(stage.peak_gib, torch.cuda.max_memory_allocated() / GIB)
        stage.reserved_gib = max(stage.reserved_gib, torch.cuda.max_memory_reserved() / GIB)

    def in_words(self, ranks):
        heading = f"== On the null GPU, as rank 0 of {ranks} on {self.meter.card.name} =="
        ending = "Nothing was computed: losses, rewards and verdicts mean nothing, and times are predictions."
        return "\n".join(["", heading, *(stage.in_words() for stage in self._shown), ending])

    def as_json(self, ranks):
        """At the top are the largest memory figures of any stage, and the step of the last one that has a step."""
        stages = self._shown
        last = next((stage for stage in reversed(stages) if stage.step_seconds), stages[-1])
        memory = {
            name: max((size for stage in stages if (size := getattr(stage, name)) is not None), default=None)
            for name in ("estimated_gib", "peak_gib", "reserved_gib")
        }
        whole = {"given_up": list(dict.fromkeys(it for stage in stages for it in stage.given_up))}
        whole |= {"card": self.meter.card.name, "ranks": ranks, "error": self.error}
        return json.dumps(asdict(last) | memory | whole | {"stages": list(map(asdict, stages))}, indent=2) + "\n"

    @property
    def _shown(self):
        """The first is for what a command does before it trains anything."""
        return self.stages[1:] or self.stages

    def _watch_training(self):
        @around(loop, "check")
        def estimating(check, plan, *args, **kwargs):
            check(plan, *args, **kwargs)
            if plan.flags.dry_run or not kwargs:  # `tercet run` also checks every stage beforehand, in silence
                self.stages.append(Stage(plan.flags.stage, estimated_gib=peak(Load.of(plan)) / GIB))

        @around(hardware.Gpu, "start_afresh")
        def before_the_peak_is_reset(reset, gpu):
            self.note_memory()
            reset(gpu)

        @around(loop.Training, "_step")
        def stepping(step, training, *args):
            stage, plan = self.stages[-1], training.plan
            offloads = any(role.options.offload for role in plan.roles.values())
            # A step has no large CPU operators to skip but an offloaded optimizer's, and looking for them is slow.
            with (
                nullcontext() if offloads else _disable_current_modes(),
                self.pricing() if stage.steps + 1 == min(PRICED_STEP, plan.steps) else nullcontext(),
            ):
                found = step(training, *args)
            stage.steps += 1
            return found

        @around(Clock, "phase")
        @contextmanager
        def in_a_phase(phase, clock, name):
            with phase(clock, name), self.meter.recording_a_part() as costs:
                yield
            self.meter.costs.add(costs)
            if self.meter.is_recording:
                phases = self.stages[-1].phase_seconds
                phases[name] = phases.get(name, 0.0) + costs.total

        @around(Runner, "count_work")
        def with_causal_attention(count, runner, rows, passes):
            """Tercet's own count has only the weights' arithmetic."""
            before, squares = runner.flops, sum(len(sample) ** 2 for row in rows for sample in row)
            count(runner, rows, passes)
            attention = 2 * runner.role.anatomy.queries * squares * (3 if passes > 1 else 1)
            self._model_flops += runner.flops - before + attention

    def _watch_fallbacks(self):
        @around(Runner, "announce")
        def on_the_plain_path(announce, runner, path):
            announce(runner, path)
            if "plain path" in path:
                self._give_up("fast path", f"{runner.name}: {path}")

        @around(Sampler, "_prepare")
        def without_some_means(prepare, sampler, policy, *args):
            decoder = prepare(sampler, policy, *args)
            for means in sorted({GRAPHS, FUSING} - set(sampler.means(policy))):
                self._give_up(means, sampler._failures.get(means, "not available with these settings"))
            return decoder

    def _give_up(self, what, reason):
        given_up = self.stages[-1].given_up
        if not any(entry.startswith(what) for entry in given_up):
            given_up.append(f"{what} ({reason})")
