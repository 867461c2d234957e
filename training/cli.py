"""The `tercet` command."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from tercet.utils.errors import UserError
from tercet.utils.options.launch import run_command

COMMANDS = {
    "run": ("pipeline:main", "all three stages, or step 1 and DPO"),
    "sft": ("step1_supervised_finetuning.main:main", "step 1: supervised fine-tuning"),
    "reward": ("step2_reward_model_finetuning.main:main", "step 2: the reward model"),
    "rlhf": ("step3_rlhf_finetuning.main:main", "step 3: PPO, GRPO and its relatives, or distillation"),
    "dpo": ("step2_dpo_finetuning.main:main", "direct preference optimisation"),
    "generate": ("inference.commands:generate", "answers to a file of prompts, or the best of several"),
    "evaluate": ("inference.commands:evaluate", "a verdict on any models"),
    "compare": ("step1_supervised_finetuning.prompt_eval:main", "two models' answers side by side"),
    "score": ("step2_reward_model_finetuning.rw_eval:main", "the reward of a pair, one sample or a file"),
    "chat": ("chat:main", "talk to a model"),
    "export": ("exporting:main", "a model folder from a checkpoint"),
    "report": ("reporting:main", "report.html for a run, or for several on the same axes"),
}


def dispatch(argv: Sequence[str]) -> Path | None:
    """Returns where the command wrote, if Python may call it."""
    argv = [word for word in argv if not word.startswith("--local_rank=")]  # the launcher puts it first
    if not argv or argv[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:<9} {job}" for name, (_, job) in COMMANDS.items())
        print(f"usage: tercet COMMAND [flags]\n\n{listing}\n\n`tercet COMMAND --help` lists a command's flags.")
        return None
    if argv[0] not in COMMANDS:
        raise UserError(f"Unknown command {argv[0]!r}. The commands are {', '.join(COMMANDS)}.")
    module, _, function = COMMANDS[argv[0]][0].partition(":")
    return getattr(import_module(f"tercet.training.{module}"), function)(argv[1:])


def main() -> None:
    run_command(dispatch)


if __name__ == "__main__":
    main()
