"""The work that every side does: the same random weights, tokens and lengths."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tercet.utils import distributed, hardware
from tercet.utils.data.readers import read_rows
from tercet.utils.run.metrics import now

PAD, EOS = 1, 2
MAX_PROMPT = MAX_ANSWER = 256
GROUP, GROUP_PROMPT, GROUP_LIMIT = 8, 160, 384  # GRPO's answers to a prompt, and their lengths
LORA_RANK = 16
BYTES_PER_TOKEN = 4  # with OPT's tokenizer, HH prompts have 3.95 and answers 4.17


def _opt(width: int, layers: int, heads: int, **settings: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "ffn_dim": 4 * width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {"model_type": "opt", "vocab_size": 50272, "dropout": 0.0, **sizes, **settings}


def _llama(width: int, layers: int, heads: int, **settings: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
    return {"model_type": "llama", "vocab_size": 50272, "tie_word_embeddings": True, **sizes, **settings}


@dataclass(frozen=True)
class Shape:
    actor: dict[str, Any]
    critic: dict[str, Any]
    sequences: int  # in an iteration
    update: int  # and in an update
    lora_dim: int = 0  # the actor's, in PPO
    llama: str | None = None  # the shape for GRPO, since transformers' continuous batching fails on OPT


_OPT_350M = _opt(1024, 24, 16, word_embed_proj_dim=512, do_layer_norm_before=False)
_LLAMA_1B = _llama(2048, 16, 32, vocab_size=128256)
SHAPES = {
    "tiny": Shape(_opt(32, 2, 2, vocab_size=512), _opt(16, 2, 2, vocab_size=512), 4, 2, llama="tiny-llama"),
    "tiny-llama": Shape(_llama(32, 2, 4, vocab_size=512), _opt(16, 2, 2, vocab_size=512), 2, 2),
    "tiny-lora": Shape(_llama(32, 2, 4, vocab_size=512), _opt(16, 2, 2, vocab_size=512), 4, 2, lora_dim=4),
    "small": Shape(_opt(512, 6, 8), _opt(256, 6, 4), 8, 8, llama="small-llama"),
    "small-llama": Shape(_llama(512, 6, 8), _llama(256, 6, 4), 8, 8),
    "opt-1.3b": Shape(_opt(2048, 24, 32), _OPT_350M, 64, 16, llama="llama-1b"),
    "llama-1b": Shape(_LLAMA_1B, _LLAMA_1B, 64, 16),
    "llama-7b-lora": Shape(_llama(4096, 32, 32, intermediate_size=14336), _OPT_350M, 64, 16, lora_dim=16),
}


class Example(TypedDict):
    prompt: list[int]
    chosen: list[int]  # without the end token, which makes an answer one longer
    rejected: list[int]


class Timing(TypedDict):
    seconds: float
    end: float  # by `now`
    phases: dict[str, float]
    notes: NotRequired[dict[str, float]]


@dataclass(frozen=True)
class Workload:
    models: str  # holds actor/ and critic/
    sequences: int
    update: int
    steps: int  # the warm-up included
    examples: list[Example]
    lora_dim: int
    micro_batch: int | None = None  # rows in one pass of a peer, if not all those of an update
    answer_limit: int = GROUP_LIMIT  # in GRPO
    recomputes: bool = False  # gradient checkpointing

    @property
    def actor(self) -> str:
        return f"{self.models}/actor"

    @property
    def critic(self) -> str:
        return f"{self.models}/critic"

    def batches(self, size: int) -> Iterator[list[Example]]:
        return (self.examples[step * size : (step + 1) * size] for step in range(self.steps))

    def answer_lengths(self, prompts: Iterable[Sequence[int]]) -> list[int]:
        """How many tokens the answers to these prompts are forced to have."""
        wanted = defaultdict(list)
        for example in self.examples:
            wanted[tuple(example["prompt"])].append(len(example["chosen"]) + 1)
        return [wanted[tuple(prompt)].pop(0) for prompt in prompts]

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self)))


def dtype() -> torch.dtype:
    return hardware.current().dtype


def text(ids: list[int]) -> str:
    return "".join(f" t{id_}" for id_ in ids)


def timed(action: Callable[..., object], *arguments: Any) -> Timing:
    start = now()
    action(*arguments)
    end = now()
    return {"seconds": end - start, "end": end, "phases": {}}


def write_models(shape: str, folder: Path) -> None:
    actor, critic = SHAPES[shape].actor, SHAPES[shape].critic
    torch.manual_seed(0)
    write_model(actor, folder / "actor", actor["vocab_size"])
    write_model(critic, folder / "critic", actor["vocab_size"], transformers.AutoModelForSequenceClassification)


def write_model(
    settings: dict[str, Any], folder: Path, tokens: int, kind: Any = transformers.AutoModelForCausalLM
) -> None:
    """With random weights."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**settings, pad_token_id=PAD, eos_token_id=EOS, num_labels=1)
    with distributed.device():
        kind.from_config(config, dtype=dtype()).save_pretrained(folder)
    tokenizer(tokens).save_pretrained(folder)


def tokenizer(tokens: int) -> Any:
    """One in which each word of `text` is one id."""
    words = ["<unk>", "<pad>", "</s>", *(f"t{id_}" for id_ in range(3, tokens))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def real_lengths(file: Path, count: int) -> list[tuple[int, int, int]]:
    """Prompt, chosen and rejected lengths of a seeded sample of an HH file."""

    def tokens(part: str, most: int) -> int:
        return min(max(round(len(part.encode()) / BYTES_PER_TOKEN), 2), most)

    lengths = []
    for _, row in read_rows(file):
        (prompt, marker, chosen), rejected = (row[side].rpartition("\n\nAssistant:") for side in ("chosen", "rejected"))
        lengths.append(
            (tokens(prompt + marker, MAX_PROMPT), tokens(chosen, MAX_ANSWER), tokens(rejected[2], MAX_ANSWER))
        )
    return [
        lengths[index] for index in np.random.default_rng(0).choice(len(lengths), count, replace=count > len(lengths))
    ]


def examples(shape: str, lengths: list[tuple[int, int, int]]) -> list[Example]:
    generator = np.random.default_rng(0)

    def ids(count: int) -> list[int]:
        return generator.integers(3, SHAPES[shape].actor["vocab_size"], count).tolist()

    return [{"prompt": ids(prompt), "chosen": ids(good - 1), "rejected": ids(bad - 1)} for prompt, good, bad in lengths]


def groups(shape: str, count: int) -> list[Example]:
    """`count` answers, in groups to one prompt. Their lengths have a long tail."""
    answers = np.random.default_rng(0).lognormal(np.log(96), 0.7, count).clip(2, GROUP_LIMIT).astype(int).tolist()
    found = examples(shape, [(GROUP_PROMPT, answer, 1) for answer in answers])
    return [{**example, "prompt": found[at - at % GROUP]["prompt"]} for at, example in enumerate(found)]


def noise(completions: list[Any], **_: object) -> list[float]:
    """A reward that costs nothing, and leaves no group tied."""
    return np.random.default_rng(0).random(len(completions)).tolist()


def forcing(lengths: list[int], prompt_width: int) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """A logits processor under which each row of `generate` ends exactly at its length."""
    ends = torch.tensor(lengths, device=distributed.device()) + prompt_width - 1

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, PAD] = -1e4
        scores[:, EOS] = torch.where(ends == ids.shape[1], 1e4, -1e4)
        return scores

    return force


def padded(rows: list[list[int]], width: int, left: bool = False) -> torch.Tensor:
    filled = [[PAD] * (width - len(row)) + row if left else row + [PAD] * (width - len(row)) for row in rows]
    return torch.tensor(filled, device=distributed.device())
