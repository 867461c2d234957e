import os
import signal
import tempfile
from contextlib import nullcontext

import pytest
import torch
import transformers
from hypothesis import settings

from tercet.utils.errors import StoppedError
from tests import standin, support

settings.register_profile("tercet", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("tercet")

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and tests run side by side
torch.set_num_threads(1)


def pytest_configure(config):
    """DeepSpeed settles on one device for a process, so a GPU serves only a run of nothing but the `cuda` tests."""
    if config.option.markexpr.split(" and ")[0] != "cuda":
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


def pytest_report_header():
    return f"cuda tests: on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the stand-in'}"


@pytest.fixture(autouse=True)
def gpu(request):
    """In a test marked `cuda`: the real one, or else the stand-in."""
    stands_in = request.node.get_closest_marker("cuda") and not torch.cuda.is_available()
    with standin.installed() if stands_in else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def private_data_cache():
    """Set after the hub client has read the variable, so downloaded models stay where they are."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        from huggingface_hub.constants import HF_HOME

        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", folder)
        yield


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    return support.make_assets(tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return support.save_model(tmp_path_factory.mktemp("base"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def opt(tmp_path_factory):
    """A small random OPT with OPT's real vocabulary and embedding rows."""
    ends = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    files = support.real_data("tokenizers/opt")
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(files, pad_token="<pad>", add_bos_token=True, **ends)
    return support.save_model(
        tmp_path_factory.mktemp("opt"), "opt", tokenizer, vocab_size=50272, max_position_embeddings=2048
    )


@pytest.fixture
def train(assets, tmp_path):
    """Run a stage briefly on the shared assets, and return its folder."""

    def run(stage, name="out", **flags):
        return support.tercet(stage, **support.stage_flags(stage, assets, output_dir=tmp_path / name, **flags))

    return run


@pytest.fixture
def optimise(train):
    """Run step 3 with one of the tests' reward functions, or none, in place of the reward model."""

    def run(reward, name="out", **flags):
        rewarded = {"critic_model_name_or_path": None, "reward_function": reward and support.function(reward)}
        return train("rlhf", name, **rewarded | flags)

    return run


@pytest.fixture
def interrupted(train):
    """Run a stage until a signal arrives during the given step."""

    def run(stage, at, number=signal.SIGTERM, **flags):
        with support.stop_at(at, number), pytest.raises(StoppedError) as stop:
            train(stage, **flags)
        assert stop.value.status == 128 + number

    return run


@pytest.fixture
def dump(base, tmp_path):
    """The rows that a stage would train on."""

    def run(data, stage="sft", model=base, **flags):
        flags = {
            "actor_model_name_or_path" if stage == "rlhf" else "model_name_or_path": model,
            "eval_fraction": 0,
        } | flags
        if stage == "rlhf":
            (tmp_path / "zero.py").write_text("def zero(completions, **_):\n    return [0] * len(completions)\n")
            flags["reward_function"] = f"{tmp_path / 'zero.py'}:zero"
        support.tercet(stage, data_path=data, dry_run=True, dump_samples=tmp_path / "dump.jsonl", **flags)
        return support.read_rows(tmp_path / "dump.jsonl")

    return run


@pytest.fixture
def eager_release(tmp_path):
    """A --deepspeed_config under which ZeRO-3 frees a tiny model's weights as it would a large one's."""
    limits = ("stage3_param_persistence_threshold", "stage3_max_reuse_distance", "stage3_max_live_parameters")
    return support.write_rows(tmp_path / "release.json", [{"zero_optimization": dict.fromkeys(limits, 0)}])
