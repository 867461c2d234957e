"""The two commands. torch is imported only once the flags are known to be right."""

from collections.abc import Sequence
from pathlib import Path

from tercet.training.inference.flags import EvaluateFlags, GenerateFlags
from tercet.training.stages import parse
from tercet.utils.options.launch import relaunched


def generate(argv: Sequence[str]) -> Path:
    flags = parse(GenerateFlags, argv, "tercet generate")
    if not relaunched(flags, "generate", argv):
        from tercet.training.inference import generating

        generating.generate(flags)
    return Path(flags.output_path)


def evaluate(argv: Sequence[str]) -> Path:
    flags = parse(EvaluateFlags, argv, "tercet evaluate")
    if not relaunched(flags, "evaluate", argv):
        from tercet.training.inference import evaluating

        evaluating.evaluate(flags)
    return Path(flags.output_dir)
