"""The `tercet` command."""

from collections.abc import Sequence
from importlib import import_module

from tercet.utils.errors import UserError
from tercet.utils.options.launch import run_command

COMMANDS = {
    "run": ("pipeline", "all three stages, from a recipe"),
    "sft": ("step1_supervised_finetuning.main", "step 1: supervised fine-tuning"),
    "reward": ("step2_reward_model_finetuning.main", "step 2: the reward model"),
    "rlhf": ("step3_rlhf_finetuning.main", "step 3: PPO, GRPO and its relatives, or distillation"),
    "dpo": ("step2_dpo_finetuning.main", "direct preference optimisation"),
    "compare": ("step1_supervised_finetuning.prompt_eval", "two models' answers side by side"),
    "score": ("step2_reward_model_finetuning.rw_eval", "the reward of a pair, one sample or a file"),
    "chat": ("chat", "talk to a model"),
    "export": ("exporting", "a model folder from a checkpoint"),
    "report": ("reporting", "write report.html for a run"),
}


def dispatch(argv: Sequence[str]) -> None:
    argv = [word for word in argv if not word.startswith("--local_rank=")]  # the launcher puts it first
    if not argv or argv[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:<8} {job}" for name, (_, job) in COMMANDS.items())
        print(f"usage: tercet COMMAND [flags]\n\n{listing}\n\n`tercet COMMAND --help` lists a command's flags.")
    elif argv[0] in COMMANDS:
        import_module(f"tercet.training.{COMMANDS[argv[0]][0]}").main(argv[1:])
    else:
        raise UserError(f"Unknown command {argv[0]!r}. The commands are {', '.join(COMMANDS)}.")


def main() -> None:
    run_command(dispatch)


if __name__ == "__main__":
    main()
