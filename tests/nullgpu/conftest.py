"""These tests start scripts/null_gpu.sh as users do. The test process itself needs no CUDA build of torch."""

import json

import numpy as np
import pytest

from tercet.utils.run.memory.load import HEADROOM
from tests.nullgpu import shapes
from tests.nullgpu.cards import CARDS
from tests.support import ROOT, execute, words, write_rows

NULL_GPU = ROOT / "scripts/null_gpu.sh"


@pytest.fixture
def model(tmp_path):
    return lambda name, **changes: shapes.write(name, tmp_path / name, **changes)


@pytest.fixture
def pairs(tmp_path):
    """Writes pairs with log-normal lengths. A quarter of them reach the most tokens for a prompt and an answer."""

    def write(count, prompt=250, answer=250):
        lengths = np.random.default_rng(0).lognormal(-1.2, 0.8, (count, 3)).clip(0.02, 1) * [prompt, answer, answer]
        lengths[::4] = prompt, answer, answer
        rows = [  # each of these signs is one token
            {"prompt": f"{at} " + "~" * asked, "chosen": "^" * good, "rejected": "|" * bad, "answer": "#### 1"}
            for at, (asked, good, bad) in enumerate(lengths.astype(int).tolist())
        ]
        return write_rows(tmp_path / "pairs.jsonl", rows)

    return write


@pytest.fixture
def null_gpu(tmp_path):
    """Runs a command, and returns its report with what it printed as "output"."""

    def run(*command, card="h100", ranks=None, tool=None, status=0, **flags):
        file = tmp_path / "report.json"
        output = execute(
            NULL_GPU, *words(card=card, ranks=ranks, json=file, **tool or {}), *words(*command, **flags), status=status
        )
        print(output[output.find("== On the null GPU") :])
        return json.loads(file.read_text()) | {"output": output}

    return run


@pytest.fixture
def two_steps(null_gpu, tmp_path):
    """Runs two steps of each of a command's stages, which the dry run must accept and the card must hold."""

    def run(*command, card="h100", others_gib=0, **flags):
        report = null_gpu(*command, card=card, max_steps=2, output_dir=tmp_path / "out", **flags)
        assert "does not fit" not in report["output"] and "Skipped an update" not in report["output"]
        for stage in report["stages"]:
            headroom = HEADROOM * CARDS[card].memory_bytes / 2**30
            assert stage["steps"] == 2 and stage["reserved_gib"] - others_gib <= stage["estimated_gib"] + headroom, (
                stage
            )
        return report

    return run
