"""Tercet beside its peers, on the same work. docs/performance.md has the method and the figures."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / ".editable")]

import numpy as np
import torch
import tyro
from rich.table import Table

from scripts.bench import workload
from scripts.bench.floor import Floor, Hardware
from scripts.bench.workload import GROUP, LORA_RANK, MAX_ANSWER, MAX_PROMPT, SHAPES, Workload
from tercet.utils.log import figures, results, say

GPU_SHAPES = ("opt-1.3b", "llama-1b", "llama-7b-lora")
SHORT_STEPS = ("sft", "lora", "dpo", "reward")
STOCK_KERNELS = "tercet_without_onednn"
SIDES = ("tercet", "baseline", "trl", "transformers", STOCK_KERNELS)
GENERATION = ["generation.dynamic_cache", "generation.compiled_static_cache", "generation.continuous_batching"]
TRL_SFT = ["trl_side.sft", "trl_side.sft:2", "trl_side.sft:1", "trl_side.sft_padding_free"]
TRL_PPO = ["trl_side.ppo", "trl_side.ppo:1"]
# For each case, the ways in which each side can do it. ":N" means micro-batches of N rows. A side's fastest way counts.
CASES = {
    "grpo_tail": {
        "tercet": ["ours.grpo"],
        "trl": ["trl_side.grpo_continuous_batching:8", "trl_side.grpo_continuous_batching:1", "trl_side.grpo:1"],
        STOCK_KERNELS: ["ours.grpo_without_onednn"],
    },
    "ppo_real": {"tercet": ["ours.ppo"], "baseline": ["baseline.ppo"], "trl": TRL_PPO},
    "ppo_fixed": {"tercet": ["ours.ppo"], "baseline": ["baseline.ppo"], "trl": TRL_PPO},
    "sft_real": {"tercet": ["ours.sft"], "baseline": ["baseline.sft"], "trl": TRL_SFT},
    "lora_real": {"tercet": ["ours.sft"], "trl": TRL_SFT},
    "dpo_real": {"tercet": ["ours.dpo"], "trl": ["trl_side.dpo", "trl_side.dpo:2", "trl_side.dpo:1"]},
    "reward_real": {
        "tercet": ["ours.reward"],
        "baseline": ["baseline.reward"],
        "trl": ["trl_side.reward", "trl_side.reward:2", "trl_side.reward:1"],
    },
    "rollouts_real": {"tercet": ["ours.rollouts"], "transformers": GENERATION},
    "rollouts_fixed": {"tercet": ["ours.rollouts"]},
}
LORA_CASES = {"ppo_fixed": {"tercet": ["ours.ppo"]}}  # these show that a large actor fits, and have no rival


def one_of(names: Iterable[str]) -> Any:
    return tyro.conf.arg(constructor=tyro.extras.literal_type_from_choices(names))


@dataclass(frozen=True)
class Options:
    """Time Tercet, a DeepSpeed-Chat baseline, TRL and transformers' generation, with random weights."""

    lengths_from: Path | None = None
    """An HH file whose lengths the "real" cases take. Without it, only the others run."""
    json: Path | None = None
    """Write everything to this file, again after each case."""
    shapes: tuple[Annotated[str, one_of(SHAPES)], ...] = ()
    """Default: small on a CPU; opt-1.3b, llama-1b and llama-7b-lora on a GPU. `speedup` is about the first."""
    cases: tuple[Annotated[str, one_of(CASES)], ...] = tuple(CASES)
    """Which cases to run."""
    sides: tuple[Annotated[str, one_of(SIDES)], ...] = SIDES
    """Which sides to run."""
    warmup: int = 1
    """Steps that are not timed."""
    repeats: int = 3
    """Steps that are timed. SFT, DPO and the reward model, whose steps are short, get three times as many."""
    scaling: bool = False
    """Instead, run Tercet's PPO at ten times the answer length, at ten times the batch, and for 200 iterations."""
    profile: bool = False
    """On a CPU, run each side's fastest way again under a profiler, and split its time by kind of operator."""
    counts: bool = False
    """Also count kernels, host waits, graph captures, cached tokens and ZeRO-3's fetches. That needs no GPU."""


def main(options: Options) -> None:
    hardware = Hardware.measure()
    device = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} {platform.machine()} cores"
    )
    versions = {name: version(name) for name in ("torch", "transformers", "deepspeed")}
    report: dict[str, Any] = {"hardware": {"device": device, **asdict(hardware)}, "versions": versions, "shapes": {}}
    say(f"{device}: {hardware.flops / 1e9:.0f} GFLOP/s, {hardware.bandwidth / 1e9:.0f} GB/s")
    if options.counts:
        counted = subprocess.run(
            [sys.executable, "-m", "tests.cuda.counts"], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        results.print(report.setdefault("counts", json.loads(counted.stdout[counted.stdout.rindex(b"{") :])))
    for shape in options.shapes or (GPU_SHAPES if torch.cuda.is_available() else ("small",)):
        with tempfile.TemporaryDirectory() as folder:
            workload.write_models(shape, Path(folder))
            torch.cuda.empty_cache()
            found = report["shapes"].setdefault(shape, {"cases": {}, "speedup": {}, "checks": {}})
            if options.scaling:
                found["scaling"] = scaling(shape, folder, options)
                write(report, options)
                continue
            for case, rivals in cases(shape, options).items():
                found["cases"][case] = run_case(case, rivals, shape, folder, hardware, options)
                found |= {"speedup": speedups(found["cases"]), "checks": checks(found["cases"])}
                write(report, options)
            write(report, options)
            if found["cases"]:
                show(shape, found)


def cases(shape: str, options: Options) -> dict[str, dict[str, list[str]]]:
    wanted = set(options.sides) - ({STOCK_KERNELS} if torch.cuda.is_available() else set())
    return {
        case: {side: ways for side, ways in sides.items() if side in wanted}
        for case, sides in (LORA_CASES if SHAPES[shape].lora_dim else CASES).items()
        if case in options.cases and (options.lengths_from or not case.endswith("real"))
    }


def workload_of(case: str, shape: str, folder: str, options: Options) -> Workload:
    (task, kind), sizes = case.split("_"), SHAPES[shape]
    steps = options.warmup + options.repeats * (3 if task in SHORT_STEPS else 1)
    if task == "grpo":
        shape, folder = sizes.llama or shape, f"{folder}/llama" if sizes.llama else folder
        if sizes.llama:
            workload.write_models(shape, Path(folder))
        answers = min(SHAPES[shape].sequences // 2, 16) * GROUP
        return Workload(folder, answers, answers, steps, workload.groups(shape, answers * steps), 0)
    lengths = [(MAX_PROMPT, MAX_ANSWER, MAX_ANSWER)] * sizes.sequences * steps
    if kind == "real" and options.lengths_from:
        lengths = workload.real_lengths(options.lengths_from, len(lengths))
    rank = LORA_RANK if task == "lora" else sizes.lora_dim
    return Workload(folder, sizes.sequences, sizes.update, steps, workload.examples(shape, lengths), rank)


def run_case(
    case: str, rivals: dict[str, list[str]], shape: str, folder: str, hardware: Hardware, options: Options
) -> dict[str, Any]:
    task, work = case.split("_")[0], workload_of(case, shape, folder, options)
    batches = list(work.batches(work.sequences if task in ("ppo", "rollouts") else work.update))[options.warmup :]
    floor = statistics.mean(Floor(work, hardware).seconds(task, batch) for batch in batches)
    timed = [example for batch in batches for example in batch]
    tokens = sum(len(it["chosen"]) + 1 + len(it["prompt"]) * (task != "rollouts") for it in timed)
    tokens += sum(len(it["prompt"]) + len(it["rejected"]) + 1 for it in timed) * (task in ("reward", "dpo"))
    sides = {}
    for side, names in rivals.items():
        ways = {way: measure(way, work, options.warmup) for way in names}
        way = min(ways, key=lambda way: ways[way].get("seconds", float("inf")))
        sides[side] = ways[way] | {"way": way, "other_ways": {it: ways[it] for it in ways if it != way}}
        if seconds := ways[way].get("seconds"):
            sides[side] |= {"tokens_per_second": tokens / len(batches) / seconds, "floor_share": floor / seconds}
            if options.profile and side != STOCK_KERNELS:
                sides[side]["profile"] = measure(way, work, options.warmup, profiled=True).get("profile")
    return sides


def measure(way: str, work: Workload, warmup: int, profiled: bool = False) -> dict[str, Any]:
    """Run one side in a process of its own, which also makes the peak memory its own."""
    task, result = Path(work.models) / "workload.json", Path(work.models) / "result.json"
    work.save(task)
    worker = [sys.executable, "-m", "scripts.bench.worker", way, str(task), str(result)]
    worker += [str(work.steps - warmup)] if profiled else []
    # A direct child would inherit this process's peak memory as its own. One started by `timeout` does not.
    command = ["timeout", "--foreground", "1h", *worker]
    paths = os.pathsep.join(filter(None, (*sys.path[:2], os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": paths, "USE_HUB_KERNELS": "NO"}  # every side has the stock kernels
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        say(f"{way} failed:\n{process.stderr[-1500:]}")
        return {"error": process.stderr[-1500:]}
    found = json.loads(result.read_text())
    steps = found["steps"][warmup:]
    seconds = [step["seconds"] for step in steps]
    say(f"{way}: {statistics.mean(seconds):.3f} s  {figures(found.get('profile', {}))}".rstrip())
    phases = {name: statistics.mean(step["phases"][name] for step in steps) for name in steps[0]["phases"]}
    return {"seconds": statistics.mean(seconds), "phases": phases} | found | {"steps": steps}


def speedups(cases: dict[str, Any]) -> dict[str, float]:
    found = {}
    for case, sides in cases.items():
        for side in sides.keys() - {"tercet", STOCK_KERNELS}:
            if "seconds" in sides[side] and "seconds" in sides.get("tercet", {}):
                name = case if side == "baseline" else f"{case.removesuffix('_real').removesuffix('_tail')}_vs_{side}"
                found[name] = sides[side]["seconds"] / sides["tercet"]["seconds"]
    return found


def checks(cases: dict[str, Any]) -> dict[str, float]:
    """Memory beside the baseline's and the estimate, whether the sampler is right, and what oneDNN gains."""
    found = {}
    for case, sides in cases.items():
        if all("seconds" in sides.get(side, {}) for side in ("tercet", STOCK_KERNELS)):
            found[f"{case}_gain_from_onednn"] = sides[STOCK_KERNELS]["seconds"] / sides["tercet"]["seconds"]
        if case.startswith(("ppo", "grpo")) and "steps" in (ours := sides.get("tercet", {})):
            notes = [step["notes"] for step in ours["steps"]]
            found[f"{case}_sampler_mismatch"] = max(it["sampler_mismatch"] for it in notes)
            if "peak_bytes" in sides.get("baseline", {}):
                found[f"{case}_peak_over_baseline"] = ours["peak_bytes"] / sides["baseline"]["peak_bytes"]
            if torch.cuda.is_available():  # a CPU's peak also counts the libraries
                found[f"{case}_estimate_over_peak"] = notes[0]["estimated_bytes"] / ours["peak_bytes"]
    return found


def scaling(shape: str, folder: str, options: Options) -> dict[str, Any]:
    """Prompts of 32 tokens. The long run has small batches, so that a leak would stand out, and no two alike."""
    size, steps = SHAPES[shape].update, options.warmup + options.repeats
    runs = {"base": (size, 25, steps), "10x answer": (size, 250, steps), "10x batch": (10 * size, 25, steps)}
    found = {}
    for name, (sequences, answer, count) in (runs | {"200 iterations": (3, 0, 200)}).items():
        varied = np.random.default_rng(0).integers(2, (96, 16, 16), (sequences * count, 3)).tolist()
        examples = workload.examples(shape, [(32, answer, answer)] * sequences * count if answer else varied)
        work = Workload(folder, sequences, min(size, sequences), count, examples, SHAPES[shape].lora_dim)
        found[name] = measure("ours.ppo", work, options.warmup)
        peaks = [step["notes"]["peak_bytes_so_far"] / 2**30 for step in found[name].get("steps", ())]
        say(f"  {name}: peak GiB " + " ".join(f"{peak:.3f}" for peak in peaks[:: max(len(peaks) // 9, 1)]))
    return found


def write(report: dict[str, Any], options: Options) -> None:
    if options.json:
        options.json.write_text(
            json.dumps(report | {"speedup": next(iter(report["shapes"].values()))["speedup"]}, indent=2)
        )


def show(shape: str, found: dict[str, Any]) -> None:
    table = Table("case", "side", "seconds", "phases", "tokens/s", "peak GiB", "of floor", title=shape, box=None)
    for column in table.columns[:2]:
        column.no_wrap = True
    for case, sides in found["cases"].items():
        for side, it in sides.items():
            if "error" in it:
                table.add_row(case, side, "failed")
                continue
            phases = " + ".join(f"{seconds:.2f}" for seconds in it["phases"].values())
            figures = f"{it['tokens_per_second']:.0f}", f"{it['peak_bytes'] / 2**30:.2f}", f"{it['floor_share']:.0%}"
            table.add_row(case, side, f"{it['seconds']:.2f}", phases, *figures)
    results.print(table)
    results.print("\n".join(f"{name}: {ratio:.2f}x" for name, ratio in found["speedup"].items()))
    results.print("\n".join(f"{name}: {value:.2g}" for name, value in found["checks"].items()))


if __name__ == "__main__":
    main(tyro.cli(Options, use_underscores=True))
