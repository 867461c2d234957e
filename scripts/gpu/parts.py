"""The parts of the GPU check. Each returns its figures, and notes in the trial what failed."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from scripts.bench import peers
from scripts.bench.workload import text, write_model
from tercet.utils import hardware
from tercet.utils.files import read_json
from tercet.utils.report.runs import Folder

ROOT = Path(__file__).parents[2]
ESTIMATE_TOLERANCE = 0.2
MISMATCH_LIMIT = 0.05


def _shape(family: str, width: int, inner: int, layers: int, heads: tuple[int, int], tokens: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": tokens}
    attention = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    return {"model_type": family, "tie_word_embeddings": width < 4096, **sizes, **attention}


SHAPES = {
    "0.5b": _shape("llama", 896, 4864, 24, (14, 2), 151936),
    "2b-plain": _shape("gemma2", 2304, 9216, 26, (8, 4), 256000),
    "8b": _shape("llama", 4096, 14336, 32, (32, 8), 128256),
}
TINY: dict[str, Any] = {
    "hidden_size": 224,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "vocab_size": 512,
    "head_dim": 8,
}


@dataclass
class Trial:
    folder: Path
    deadline: float
    lengths_from: Path | None
    failures: list[str] = field(default_factory=list)

    @property
    def rehearsing(self) -> bool:
        return not hardware.current().is_gpu

    def python(self, *arguments: object) -> str:
        """What the program printed. `timeout` also ends the processes that it has started."""
        seconds = max(round(self.deadline - time.monotonic()), 1)
        command = ["timeout", "--kill-after=10", str(seconds), sys.executable, *map(str, arguments)]
        lines = []
        with subprocess.Popen(
            command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            for line in process.stdout or ():
                print(line, end="")
                lines.append(line)
        if process.returncode:
            cause = "out of time" if time.monotonic() >= self.deadline - 1 else "".join(lines[-15:])
            self.failures.append(f"{' '.join(command[4:8])}: {cause}")
        return "".join(lines)

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            self.failures.append(otherwise)

    def tercet(self, command: str, name: str, flags: str) -> str:
        """Train on made-up pairs, into a folder of this name."""
        data = self.folder / "pairs.jsonl"
        data.write_text("".join(json.dumps(pair) + "\n" for pair in _pairs(64 if self.rehearsing else 1000)))
        places = ["--data_path", data, "--data_output_path", self.folder, "--output_dir", self.folder / name]
        program = "tests.standin" if self.rehearsing else "tercet.training.cli"
        return self.python("-m", program, command, *places, *flags.split())

    def model(self, shape: str) -> Path:
        settings = SHAPES[shape] | (TINY if self.rehearsing else {})
        write_model(settings, self.folder / shape, settings["vocab_size"])
        hardware.current().start_afresh()
        return self.folder / shape


def tests(*selection: str, trial: Trial) -> dict[str, Any]:
    results = trial.folder / "results.xml"
    workers = ["--numprocesses", "auto", "--maxprocesses", "6", "--dist", "worksteal"]
    trial.python("-m", "pytest", "-m", "cuda", "--quiet", "--tb=short", f"--junitxml={results}", *workers, *selection)
    cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    return {"tests": len(cases), "not_passed": [case.get("name") for case in cases if len(case)]}


def three_stages(trial: Trial) -> dict[str, Any]:
    """The default path: bf16 and LoRA, with an added end token."""
    flags = f"--model_name_or_path {trial.model('0.5b')} --lora_dim 16 --add_eot_token --eot_token <|end|>"
    sizes = "--max_steps 2 --max_answer_seq_len 16" if trial.rehearsing else "--max_steps 8 --max_eval_rows 32"
    log = trial.tercet("run", "out", f"{flags} {sizes} --eval_interval 0 --save_steps 8")
    trial.require("plain path" not in log, "a model took the plain path")
    trial.require("without CUDA graphs" not in log, "decoding ran without graphs")
    runs = Folder.at(trial.folder / "out").runs if (trial.folder / "out/sft/run.json").exists() else []
    for mismatch in (max(run.series("sampler_mismatch")[1], default=0) for run in runs):
        trial.require(mismatch < MISMATCH_LIMIT, f"the sampler's mismatch is {mismatch:.3f}")
    return {"stages": {run.stage: {"summary": run.summary, "last_step": run.metrics[-1:]} for run in runs}}


def memory(*shapes: str, trial: Trial) -> dict[str, Any]:
    """Step 1's estimate over its real peak. A CPU's peak also counts the libraries, so a rehearsal cannot fail."""
    found = {}
    for shape in shapes:
        common = f"--model_name_or_path {trial.model(shape)} --eval_fraction 0 --data_weights 0.2"
        for name in ("lora",) if shape == "8b" else ("full", "lora"):
            trial.tercet("sft", case := f"{shape}-{name}", common + " --lora_dim 16" * (name == "lora"))
            if (summary := trial.folder / case / "summary.json").exists():
                sizes = read_json(summary)["memory_gb"]
                found[case] = sizes | {"ratio": (ratio := sizes["estimated"] / sizes["peak"])}
                trial.require(trial.rehearsing or abs(ratio - 1) <= ESTIMATE_TOLERANCE, f"{case}: {ratio:.2f}")
    return {"memory_gb": found}


def benchmark(shape: str, *cases: str, trial: Trial) -> dict[str, Any]:
    """TRL takes part if `.peers/` holds it already."""
    results, lengths = trial.folder / "benchmark.json", trial.lengths_from or _dialogues(trial.folder)
    sides = ["tercet", "baseline", "transformers", *["trl"] * peers.installed()]
    sizes = ["--shapes", shape]
    if trial.rehearsing:
        sizes = ["--shapes", "tiny-lora" if "lora" in shape else "tiny", "--warmup", "0", "--repeats", "1"]
    choices = [*sizes, "--cases", *cases, "--sides", *sides]
    trial.python("scripts/benchmark.py", *choices, "--lengths_from", lengths.resolve(), "--json", results)
    report = read_json(results) if results.exists() else {"shapes": {}}
    for name, sides_found in (case for found in report["shapes"].values() for case in found["cases"].items()):
        trial.failures += [f"{name}, {side}: {it['error']}" for side, it in sides_found.items() if "error" in it]
    return {"lengths": trial.lengths_from.name if trial.lengths_from else "log-normal", "benchmark": report}


def _lengths(count: int) -> list[list[int]]:
    """Of prompts and both answers, in tokens."""
    return np.random.default_rng(0).lognormal(np.log([94, 28, 38]), 1, (count, 3)).clip(4, 400).astype(int).tolist()


def _pairs(count: int) -> Iterator[dict[str, str]]:
    generator = np.random.default_rng(1)
    for lengths in _lengths(count):
        texts = (text(generator.integers(3, TINY["vocab_size"], length).tolist()) for length in lengths)
        yield dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))


def _dialogues(folder: Path) -> Path:
    """In HH's layout, at four bytes a token."""
    with (file := folder / "dialogues.jsonl").open("w") as stream:
        for prompt, *answers in _lengths(1000):
            chosen, rejected = (f"{' and' * prompt}\n\nAssistant:{' and' * length}" for length in answers)
            stream.write(json.dumps({"chosen": chosen, "rejected": rejected}) + "\n")
    return file


PARTS: dict[str, Callable[..., dict[str, Any]]] = {
    "kernels": partial(tests, "tests/cuda/test_kernels.py", "tests/utils/models"),
    "run": three_stages,
    "tests": partial(tests, "--ignore=tests/cuda/test_kernels.py", "--ignore=tests/utils/models"),
    "memory": partial(memory, "0.5b", "2b-plain"),
    "bench-grpo": partial(benchmark, "llama-1b", "grpo_tail"),
    "bench-ppo": partial(benchmark, "opt-1.3b", "ppo_real"),
    "bench-supervised": partial(benchmark, "opt-1.3b", "sft_real", "reward_real", "dpo_real"),
    "bench-rollouts": partial(benchmark, "llama-1b", "rollouts_real", "rollouts_fixed"),
    "memory-8b": partial(memory, "8b"),
    "bench-fixed": partial(benchmark, "opt-1.3b", "ppo_fixed"),
    "bench-lora": partial(benchmark, "llama-7b-lora", "ppo_fixed"),
}
