"""`tercet generate` against transformers' ways, as whole processes on the same prompts and matrix kernels."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro

WAYS = ("tercet", "batches", "continuous")


def with_transformers(way: str, model_name: str, answered: Path, limit: int, batch: int) -> int:
    """The tokens that it samples for the prompts of Tercet's output."""
    import torch
    import transformers

    from scripts.bench.kernels import share_with_this_process
    from scripts.bench.workload import dtype
    from tercet.utils import distributed

    _kernels = share_with_this_process()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype()).to(distributed.device())
    talks = [json.loads(line)["generated_messages"][:-1] for line in answered.read_bytes().splitlines()]
    prompts = sorted(tokenizer.apply_chat_template(talks, add_generation_prompt=True)["input_ids"], key=len)
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    sampling = transformers.GenerationConfig(do_sample=True, top_k=0, max_new_tokens=limit, **ends)
    if way == "continuous":
        blocks = batch * (len(prompts[-1]) + limit) // 32
        cache = transformers.ContinuousBatchingConfig(block_size=32, num_blocks=blocks, max_batch_tokens=batch * 2)
        results = model.generate_batch(prompts, sampling, continuous_batching_config=cache, progress_bar=False)
        return sum(len(it.generated_tokens) for it in results.values())
    tokens = 0
    for start in range(0, len(prompts), batch):
        inputs = tokenizer.pad({"input_ids": prompts[start : start + batch]}, return_tensors="pt").to(model.device)
        new = model.generate(**inputs, generation_config=sampling)[:, inputs["input_ids"].shape[1] :]
        tokens += int(torch.clamp((new != tokenizer.eos_token_id).sum(1) + 1, max=limit).sum())
    return tokens


def main(model: str, data: str, /, max_new_tokens: int = 64, batch: int = 128, ways: tuple[str, ...] = WAYS) -> None:
    """Print each way's seconds, tokens and peak memory.

    Args:
        model: A chat model.
        data: Prompts, as for --data_path.
        max_new_tokens: Most tokens in an answer.
        batch: transformers' batch size. For `generate`, the prompts are sorted by length.
        ways: Those to time, from tercet on.
    """
    with tempfile.TemporaryDirectory() as scratch:
        file, flags = Path(scratch, "answers.jsonl"), ["--max_new_tokens", str(max_new_tokens)]
        ours = ["-m", "tercet.training.cli", "generate", "--model_name_or_path", model, "--data_path", data, *flags]
        for way in ways:
            call = f"with_transformers({way!r}, {model!r}, Path({str(file)!r}), {max_new_tokens}, {batch})"
            theirs = ["-c", f"from scripts.measure_generate import *; print({call})"]
            command = [*ours, "--output_path", str(file), "--data_output_path", scratch] if way == "tercet" else theirs
            start, process = time.perf_counter(), subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE)
            printed = process.stdout.read() if process.stdout else b""
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            if status:
                print(f"{way}: failed")
                continue
            lines = map(json.loads, file.read_bytes().splitlines())
            tokens = sum(it["generated_tokens"] for it in lines) if way == "tercet" else int(printed.split()[-1])
            print(f"{way}: {seconds:.0f} s, {tokens} tokens, {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
