"""TRL at its fastest settings: PPO from the last release that has it, and all else from the current one."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import datasets
import peft
import torch
import transformers

from scripts.bench.generation import answer_all, batching
from scripts.bench.peers import TRL_WITH_PPO, use_trl
from scripts.bench.trl_on_cpu import use_current_trl
from scripts.bench.workload import (
    EOS,
    GROUP,
    MAX_ANSWER,
    PAD,
    Timing,
    Workload,
    dtype,
    forcing,
    noise,
    padded,
    text,
)
from tercet.utils import hardware
from tercet.utils.run.metrics import now


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(now())

    on_step_end = on_train_begin


def sft(work: Workload, padding_free: bool = False) -> Iterator[Timing]:
    use_current_trl()
    from trl import SFTConfig, SFTTrainer

    rows = [
        {
            "input_ids": [*example["prompt"], *example["chosen"], EOS],
            "completion_mask": [0] * len(example["prompt"]) + [1] * (len(example["chosen"]) + 1),
        }
        for example in work.examples
    ]
    config = SFTConfig(**_in_order(work), padding_free=padding_free, completion_only_loss=True, max_length=None)
    adapter = peft.LoraConfig(r=work.lora_dim, target_modules="all-linear") if work.lora_dim else None
    data, tokenizer = datasets.Dataset.from_list(rows), _tokenizer(work)
    return _run(SFTTrainer(_policy(work), config, train_dataset=data, processing_class=tokenizer, peft_config=adapter))


def sft_padding_free(work: Workload) -> Iterator[Timing]:
    return sft(work, padding_free=True)


def reward(work: Workload) -> Iterator[Timing]:
    use_current_trl()
    from trl import RewardConfig, RewardTrainer

    rows = [
        {"chosen_ids": [*it["prompt"], *it["chosen"], EOS], "rejected_ids": [*it["prompt"], *it["rejected"], EOS]}
        for it in work.examples
    ]
    data, config = datasets.Dataset.from_list(rows), RewardConfig(**_in_order(work))
    return _run(RewardTrainer(_scorer(work), config, train_dataset=data, processing_class=_tokenizer(work)))


def dpo(work: Workload) -> Iterator[Timing]:
    use_current_trl()
    from trl import DPOConfig, DPOTrainer

    rows = [
        {name: text(it[name]) + " " * (name != "prompt") for name in ("prompt", "chosen", "rejected")}
        for it in work.examples
    ]
    data, config = datasets.Dataset.from_list(rows), DPOConfig(**_in_order(work), max_length=None)
    return _run(DPOTrainer(_policy(work), _policy(work), config, train_dataset=data, processing_class=_tokenizer(work)))


def grpo(work: Workload, continuous: bool = False) -> Iterator[Timing]:
    use_current_trl()
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        **_settings(work),
        max_steps=work.steps,
        shuffle_dataset=False,
        num_generations=GROUP,
        max_completion_length=work.answer_limit,
        beta=0.0,
        use_transformers_continuous_batching=continuous,
    )
    policy = _with_forced_lengths(_policy(work), work)
    data = datasets.Dataset.from_list([{"prompt": text(example["prompt"])} for example in work.examples[::GROUP]])
    return _run(GRPOTrainer(policy, noise, config, train_dataset=data, processing_class=_tokenizer(work)))


def grpo_continuous_batching(work: Workload) -> Iterator[Timing]:
    return grpo(work, continuous=True)


def ppo(work: Workload) -> Iterator[Timing]:
    use_trl(TRL_WITH_PPO)
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    policy, updates = _with_forced_lengths(_policy(work), work), work.sequences // work.update
    config = PPOConfig(
        **_settings(work) | {"gradient_accumulation_steps": work.sequences // (work.micro_batch or work.update)},
        total_episodes=work.steps * work.sequences,
        local_rollout_forward_batch_size=work.sequences,
        response_length=MAX_ANSWER,
        num_ppo_epochs=1,
        num_mini_batches=updates,
        num_sample_generations=0,
        stop_token="eos",
    )
    data = datasets.Dataset.from_list([{"input_ids": example["prompt"]} for example in work.examples])
    trainer = PPOTrainer(
        config, _tokenizer(work), policy, _policy(work), _scorer(work), data, _scorer(work), eval_dataset=data
    )
    prompts = [[example["prompt"] for example in batch] for batch in work.batches(work.sequences)]
    trainer.dataloader = [{"input_ids": padded(rows, max(map(len, rows)), left=True)} for rows in prompts]
    return _run(trainer)


def _with_forced_lengths(policy: Any, work: Workload) -> Any:
    generate = policy.generate

    def forced(input_ids: torch.Tensor, attention_mask: torch.Tensor, **settings: Any) -> Any:
        wanted = work.answer_lengths(
            row[real].tolist() for row, real in zip(input_ids, attention_mask.bool(), strict=True)
        )
        settings |= {
            "logits_processor": [forcing(wanted, input_ids.shape[1])],
            "eos_token_id": EOS,
            "pad_token_id": PAD,
        }
        return generate(input_ids=input_ids, attention_mask=attention_mask, **settings)

    def forced_batch(prompts: list[list[int]], **_: Any) -> dict[str, Any]:
        with batching(policy, work.sequences) as manager:
            return answer_all(manager, prompts, work.answer_lengths(prompts))

    policy.generate, policy.generate_batch = forced, forced_batch
    return policy


def _settings(work: Workload) -> dict[str, Any]:
    cuda = hardware.current().is_gpu
    os.environ.pop("LOCAL_RANK", None)  # choosing a GPU sets this, and accelerate would then look for other ranks
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "output_dir": f"{work.models}/trl"}
    speed = {"gradient_checkpointing": work.recomputes, "optim": "adamw_torch_fused", "bf16": cuda, "use_cpu": not cuda}
    rows = min(work.micro_batch or work.update, work.update)
    return quiet | speed | {"per_device_train_batch_size": rows, "gradient_accumulation_steps": work.update // rows}


def _in_order(work: Workload) -> dict[str, Any]:
    return _settings(work) | {"max_steps": work.steps, "train_sampling_strategy": "sequential"}


def _run(trainer: Any) -> Iterator[Timing]:
    trainer.add_callback(stopwatch := Stopwatch())
    trainer.train()
    return ({"seconds": end - start, "end": end, "phases": {}} for start, end in itertools.pairwise(stopwatch.times))


def _policy(work: Workload) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(work.actor, dtype=dtype())


def _scorer(work: Workload) -> Any:
    return transformers.AutoModelForSequenceClassification.from_pretrained(work.critic, dtype=dtype())


def _tokenizer(work: Workload) -> Any:
    return transformers.AutoTokenizer.from_pretrained(work.actor, padding_side="left")
