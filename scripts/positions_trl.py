"""TRL's GRPO on the task of configs/positions.yaml. It takes the flags of `tercet rlhf`, and Tercet's kernels.

It prints held-out accuracy against the seconds spent training, and saves the final model in --output_dir.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import datasets
import torch
import transformers

from scripts.bench.kernels import share_with_this_process
from scripts.bench.trl_on_cpu import use_current_trl
from tercet.training.stages import parse
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.training.step3_rlhf_finetuning.planning import make_plan
from tercet.training.step3_rlhf_finetuning.train import Reinforcement
from tercet.training.step3_rlhf_finetuning.user_code import Code
from tercet.utils import distributed
from tercet.utils.options.launch import run_command

MICRO_BATCH = 16  # answers. TRL takes about as long on this task with 4 or 64.


class Curve(transformers.TrainerCallback):
    """Tercet's own evaluation measures the policy, so that the figures compare. Its time does not count."""

    def __init__(self, task: Reinforcement) -> None:
        self.task, self.seconds, self.started = task, 0.0, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, _args: Any, state: Any, _control: Any, model: Any, **_: Any) -> None:
        self.seconds += time.perf_counter() - self.started
        if state.global_step % (self.task.flags.eval_interval or state.max_steps) == 0:
            self.task.actor.network.model.load_state_dict(model.state_dict())
            accuracy = self.task.exam(state)[1]["greedy_accuracy"]
            print(f"step {state.global_step}  seconds {self.seconds:.0f}  greedy_accuracy {accuracy:.3f}", flush=True)


def main(argv: Sequence[str]) -> None:
    use_current_trl()
    from trl import GRPOConfig, GRPOTrainer

    plan = make_plan(parse(RLHFFlags, ["--config", "positions", *argv], "positions_trl.py"))
    flags, check = plan.flags, Code(plan.flags.reward_function[0], plan.flags.reward_timeout).target
    records = plan.splits.train.records(range(len(plan.train)))
    rows = [{"prompt": it.asked.messages, "answer": it.columns["answer"]} for it in records]

    def reward(completions: list[Any], **columns: Any) -> Any:
        return check([turns[0]["content"] for turns in completions], **columns)

    config = GRPOConfig(
        output_dir=flags.folder,
        seed=flags.seed,
        num_generations=flags.answers_per_prompt,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=plan.sizes.update // MICRO_BATCH,
        max_steps=plan.steps,
        max_completion_length=flags.max_answer_seq_len,
        learning_rate=flags.actor_learning_rate,
        lr_scheduler_type=flags.lr_scheduler_type,
        warmup_steps=0.03,
        adam_beta2=flags.adam_betas[1],
        beta=flags.kl_coef,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=plan.roles["actor"].dtype == torch.bfloat16,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.actor_model_name_or_path, dtype=torch.float32)
    trainer = GRPOTrainer(model, reward, config, train_dataset=datasets.Dataset.from_list(rows))
    distributed.start()
    trainer.add_callback(Curve(Reinforcement(plan)))
    _kernels = share_with_this_process()
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    run_command(main)
