"""Times what one rank does on the host in an iteration of step 3, for 8,192 answers of 4,000 tokens.

    .venv/bin/python -m scripts.measure_host

The models' passes, the sampler and the optimizer are replaced by stubs that cost nothing. The other ranks are
imagined: each sends what this one does, and all of that is unpickled here.
"""

import json
import pickle
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
import tyro

from tercet.training.step3_rlhf_finetuning.algorithms import Name
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.training.step3_rlhf_finetuning.planning import make_plan
from tercet.training.step3_rlhf_finetuning.train import Reinforcement
from tercet.utils import distributed
from tercet.utils.batch import Batch
from tercet.utils.generation.draw import Answer, Request

PROMPTS, GROUP, TOKENS = 1024, 8, 4000


class Idle:
    """In place of an engine."""

    def __call__(self, batch: Batch) -> torch.Tensor:
        return torch.zeros(len(batch.targets), requires_grad=True)

    def __getattr__(self, _name: str) -> Any:
        return lambda *_: None


def task_for(folder: Path, tokenizer_name: str, algorithm: Name) -> Reinforcement:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=len(tokenizer), max_position_embeddings=8192, **shape
    )
    for part in (transformers.AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained(folder / "model")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"{at} " * 100}) + "\n" for at in range(PROMPTS)))
    (folder / "reward.py").write_text("def reward(completions):\n    return [len(it) for it in completions]\n")
    flags = RLHFFlags(
        actor_model_name_or_path=str(folder / "model"),
        data_path=(str(folder / "rows.jsonl"),),
        data_output_path=str(folder),
        reward_function=(f"{folder / 'reward.py'}:reward",),
        eval_fraction=0,
        algorithm=algorithm,
        num_generations=GROUP,
        max_answer_seq_len=TOKENS,
        per_device_generation_batch_size=PROMPTS,
    )
    return Reinforcement(make_plan(flags))


def measure(task: Reinforcement, ranks: int) -> tuple[float, int]:
    """Seconds, and the bytes that the rank sends."""
    ids = np.random.default_rng(0).integers(1000, 20000, (PROMPTS * GROUP // ranks, TOKENS))
    answers, sent = [Answer(row, np.full(TOKENS, -1, np.float32), stopped=True) for row in ids], []

    def gather(value: Any) -> list[Any]:
        sent.append(pickle.dumps(value))
        return [pickle.loads(sent[-1]) if rank else value for rank in range(ranks)]

    def sample(_policy: object, requests: Sequence[Request]) -> list[Answer]:
        return answers[: len(requests)]

    def collected(_rollout: object, lines: list[Any]) -> list[Any]:
        return gather(lines)[0]

    with ExitStack() as stubs:
        stubs.enter_context(patch.multiple(distributed, gather=gather, world_size=lambda: ranks, largest=int))
        stubs.enter_context(patch.object(task.rollouts.actor.sampler, "sample", sample))
        stubs.enter_context(patch("tercet.training.step3_rlhf_finetuning.trajectory.Rollout.collected", collected))
        for runner in task.runners.values():
            stubs.enter_context(patch.object(runner, "model", Idle()))
            stubs.enter_context(patch.object(runner, "step", lambda _: {}, create=True))
        start = time.perf_counter()
        task.step(1, np.arange(PROMPTS))
        return time.perf_counter() - start, sum(map(len, sent))


def main(ranks: tuple[int, ...] = (8, 16, 64, 256), tokenizer: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    distributed.start()
    algorithms: tuple[Name, ...] = ("grpo", "ppo")
    for algorithm in algorithms:
        with tempfile.TemporaryDirectory() as folder:
            task = task_for(Path(folder), tokenizer, algorithm)
            for count in ranks:
                seconds, size = measure(task, count)
                print(f"{algorithm}, {count} ranks: {seconds:.2f} s, {size / 1e3:.0f} kB sent", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
