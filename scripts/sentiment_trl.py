"""TRL's RLOO on the task of configs/sentiment.yaml, as an outside check. Run scripts/sentiment_prompts.py first."""

import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import datasets
import torch
import transformers
import tyro

from scripts.bench.peers import TRL_WITH_PPO, use_trl
from tercet.training.step3_rlhf_finetuning.config import RLHFFlags
from tercet.training.step3_rlhf_finetuning.planning import make_plan
from tercet.training.step3_rlhf_finetuning.train import Reinforcement
from tercet.utils import distributed
from tercet.utils.flags import parse
from tercet.utils.log import figures

REWARD_DEVIATION = 2.7  # of the starting policy's rewards: Tercet's --kl_coef is in these units, TRL's beta is not


def main(seed: int = 1, generations: int = 4) -> None:
    """Train with the recipe's budget and settings, then measure the result with Tercet's own evaluation."""
    use_trl(TRL_WITH_PPO)
    from trl import RLOOConfig, RLOOTrainer

    flags = parse(RLHFFlags, ["--config", "sentiment", "--algorithm", "rloo", "--seed", str(seed)], "sentiment")
    plan, (classifier,) = make_plan(flags), flags.reward_models
    classify = transformers.pipeline("text-classification", classifier, top_k=None, function_to_apply="none")

    def positive(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        found = classify([prompt + text for prompt, text in zip(prompts, completions, strict=True)], batch_size=64)
        return [next(it["score"] for it in classes if it["label"] == flags.reward_label) for classes in found]

    update = flags.per_device_training_batch_size or flags.per_device_generation_batch_size
    updates = flags.per_device_generation_batch_size // update
    config = RLOOConfig(
        output_dir=tempfile.mkdtemp(),
        seed=seed,
        num_generations=generations,
        per_device_train_batch_size=update,
        steps_per_generation=updates,
        max_steps=plan.steps * updates,
        max_completion_length=flags.max_answer_seq_len,
        learning_rate=flags.actor_learning_rate,
        lr_scheduler_type=flags.lr_scheduler_type,
        beta=flags.kl_coef * REWARD_DEVIATION,
        disable_dropout=True,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    prompts = datasets.Dataset.from_json(flags.data_path[0])
    trainer = RLOOTrainer(flags.actor_model_name_or_path, positive, config, train_dataset=prompts)
    trainer.train()

    distributed.start()
    task = Reinforcement(plan)
    task.actor.network.model.load_state_dict(trainer.model.state_dict())
    print(figures(task.evaluate(plan.steps)))


if __name__ == "__main__":
    tyro.cli(main)
