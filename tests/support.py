"""Small real models, tokenizers and files, and ways to run Tercet on them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tercet.training.cli import dispatch
from tercet.utils.options.launcher import free_port
from tercet.utils.options.stored import read_state
from tercet.utils.run.metrics import Journal
from tercet.utils.storage.shards import Shards

ROOT = Path(__file__).parents[1]
BUNDLED_PAIRS = [json.loads(line) for line in (ROOT / "configs/quickstart_pairs.jsonl").read_text().splitlines()]
DEEPSPEED = (sys.executable, "-m", "deepspeed.launcher.runner")  # its script cannot start from a path with a space
EOS = "<|endoftext|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each passage of a turn has a header, and reasoning is a passage of its own.
CHANNELS = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|from|>notes<|body|>{{ m.thinking }}<|over|>{% endif %}"
    "<|from|>reply<|body|>{{ m.content }}<|done|>"
    "{% else %}<|from|>{{ m.role }}<|body|>{{ m.content }}<|over|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|from|>{% endif %}"
)

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_GROUPED = _SHAPE | {"intermediate_size": 64, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": _SHAPE,
    "opt": _SHAPE | {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.1},
    "gpt_neox": _SHAPE | {"intermediate_size": 64},
    "llama": _GROUPED,
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "mistral": _GROUPED | {"sliding_window": 6},
    "gemma2": _GROUPED | {"head_dim": 8, "sliding_window": 6},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}
PLAIN_PATH = {"bloom"}


def real_data(name):
    root = os.environ.get("TERCET_TEST_DATA")
    if not root or not (Path(root) / name).exists():
        pytest.skip(f"TERCET_TEST_DATA does not name a folder that holds {name}")
    return Path(root) / name


def function(name):
    """One of the tests' reward functions, as a flag names it."""
    return f"{ROOT}/tests/training/rewards.py:{name}"


def train_tokenizer(size=400):
    """Byte-level BPE like GPT-2's: one special token, and no pad token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[EOS], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(
        (f"Human: {row['prompt']} Assistant: {row['chosen']}" for row in BUNDLED_PAIRS), trainer
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, bos_token=EOS)


def save_model(folder, family="llama", tokenizer=None, kind=transformers.AutoModelForCausalLM, seed=0, **settings):
    tokenizer = tokenizer or train_tokenizer()
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    settings = {"vocab_size": len(tokenizer), "initializer_range": 0.1} | ids | ARCHITECTURES.get(family, {}) | settings
    torch.manual_seed(seed)
    kind.from_config(transformers.AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def reworded(file, folder):
    """Rows like those of a file, with other prompts, to hold out beside it."""
    rows = [
        {name: f"So: {it}" if name in ("prompt", "text") else it for name, it in row.items()} for row in read_rows(file)
    ]
    return write_rows(folder / "held_out.jsonl", rows)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def metrics(folder, name):
    return [line[name] for line in read_rows(Path(folder) / "metrics.jsonl")]


def weights(folder):
    """Every exported tensor under a run's folder."""
    files = [
        file
        for file in sorted(Path(folder).rglob("*model.safetensors"))
        if "checkpoints" not in file.relative_to(folder).parts
    ]
    assert files
    return {f"{file.relative_to(folder)}:{name}": it for file in files for name, it in load_file(file).items()}


def stored(checkpoint, role, kind="weight"):
    """One role's tensors in a checkpoint, flattened."""
    files, ends = read_state(checkpoint)["files"].values(), {}
    for own, name, own_kind, _, stop in (key.split(":") for file in files for key in file["pieces"]):
        if (own, own_kind) == (role, kind):
            ends[name] = max(ends.get(name, 0), int(stop))
    return {name: Shards(checkpoint).read(role, name, kind, 0, end) for name, end in sorted(ends.items())}


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def words(*command, **flags):
    """A command line. True is a switch, None leaves a flag out, and a list gives several values."""
    argv = list(map(str, command))
    for name, value in flags.items():
        if value is not None:
            argv += [f"--{name}", *map(str, [] if value is True else value if isinstance(value, list) else [value])]
    return argv


def tercet(*command, **flags):
    """Run a command in this process, and return its output folder."""
    dispatch(words(*command, **flags))
    return flags.get("output_dir")


@contextmanager
def stop_at(step, number=signal.SIGTERM, stage=None):
    """A signal arrives during this step, if it is not None."""
    record = Journal.record

    def signalling(self, now, *rest):
        record(self, now, *rest)
        if now == step and stage in (None, self._ledger.run["identity"]["stage"]):
            os.kill(os.getpid(), number)

    with patch.object(Journal, "record", signalling):
        yield


def environment(**extra):
    """For child processes: this checkout, this Python's commands, and no trace of this process's group."""
    inherited = {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}
    paths = {
        "PYTHONPATH": f"{ROOT / '.editable'}:{ROOT}",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    return inherited | paths | extra


def spawn(*argv, **options):
    options = {"env": environment(), "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(list(map(str, argv)), **options)


def execute(*argv, status=0, **options):
    """Run a program to its end, and return what it printed."""
    with spawn(*argv, **options) as process:
        try:
            output = process.communicate(timeout=900)[0]
        finally:
            process.kill()
    assert process.returncode == status, output[-6000:]
    return output


def on_ranks(folder, commands, ranks=2, gpus=False, program=ROOT / "tests/cluster/run_commands.py"):
    """Run Tercet commands one after another in the same processes, which saves starting them again.

    With `gpus`, each has a GPU, or the stand-in if there are too few.
    """
    script = write_rows(Path(folder) / "commands.jsonl", commands)
    launcher = [*DEEPSPEED, "--num_gpus", ranks, "--master_port", free_port()]
    if gpus and torch.cuda.device_count() < ranks:
        launcher = ["env", "STANDIN=1", "DS_ACCELERATOR=cpu", *launcher]
    return execute(*launcher, program, script)


def stage_flags(stage, assets, **flags):
    """A short run of each stage, with a global batch of 8 on one rank."""
    common = {"data_path": assets / "pairs.jsonl", "eval_fraction": 0.15, "max_steps": 3, "dtype": "fp32"}
    if stage != "rlhf":
        own = {"model_name_or_path": assets / "base", "learning_rate": 1e-3, "per_device_train_batch_size": 8}
        return common | own | {"add_eot_token": True, "eot_token": "<|end|>"} | flags
    own = {"actor_model_name_or_path": assets / "sft", "critic_model_name_or_path": assets / "reward"}
    lengths = {"max_prompt_seq_len": 48, "max_answer_seq_len": 12, "per_device_generation_batch_size": 8}
    return common | own | lengths | {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3} | flags


def make_assets(folder):
    """A base model, pairs of very unequal lengths, and what steps 1 and 2 make of them."""
    folder = Path(folder)
    save_model(folder / "base")
    rows = [
        {name: text if name == "prompt" else " ".join(text.split()[: 1 + index % 7]) for name, text in row.items()}
        | {"rejected": f"No, {index}."}
        for index, row in enumerate(BUNDLED_PAIRS[::2][:80])
    ]
    write_rows(folder / "pairs.jsonl", rows)
    longer = {"max_steps": None, "num_train_epochs": 3, "learning_rate": 1e-2}
    tercet("sft", **stage_flags("sft", folder, output_dir=folder / "sft", **longer))
    tercet("reward", **stage_flags("reward", folder, model_name_or_path=folder / "sft", output_dir=folder / "reward"))
    return folder
