"""Two models' answers, side by side. Also runs as `tercet compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tercet.training.stages import parse
from tercet.training.step1_supervised_finetuning.prompts import PROMPTS
from tercet.utils.log import side_by_side
from tercet.utils.options.flags import DecodingFlags
from tercet.utils.options.launch import run_command

PROMPTS_AT_ONCE = 16


@dataclass(frozen=True, kw_only=True)
class CompareFlags(DecodingFlags):
    """Show two models' answers side by side."""

    # Models
    model_name_or_path_baseline: str
    """The model before tuning."""
    model_name_or_path_finetune: str
    """The model after tuning."""

    # Data
    language: Literal["English", "Chinese", "Japanese"] = "English"
    """Which built-in prompts to use."""
    prompts: tuple[str, ...] = ()
    """Your own prompts, or files of them in any layout, in place of the built-in ones."""


def main(argv: Sequence[str]) -> None:
    flags = parse(CompareFlags, argv, "tercet compare")

    from tercet.utils.data.prompts import read_prompts
    from tercet.utils.generation.chat_model import ChatModel

    prompts = read_prompts(flags.prompts or PROMPTS[flags.language])
    at_once = min(len(prompts), PROMPTS_AT_ONCE)
    tuned = ChatModel(flags.model_name_or_path_finetune, flags, at_once=at_once)
    baseline = ChatModel(flags.model_name_or_path_baseline, flags, tuned.contract.objective, at_once)
    for start in range(0, len(prompts), at_once):
        asked = prompts[start : start + at_once]
        answers = [model.answers(asked) for model in (baseline, tuned)]
        for prompt, before, after in zip(asked, *answers, strict=True):
            rows = []
            for pair in zip(before, after, strict=True):
                thoughts = [message.get("reasoning_content", "") for message in pair]
                if any(thoughts):
                    rows.append([f"Reasoning: {thought}" if thought else "" for thought in thoughts])
                rows.append([message["content"] for message in pair])
            side_by_side(prompt[-1]["content"], ("baseline", "fine-tuned"), rows)


if __name__ == "__main__":
    run_command(main)
