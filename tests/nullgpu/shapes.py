"""Folders with the configs of well-known models at their real sizes, and no weights.

scripts/null_gpu.sh python -m tests.nullgpu.shapes NAME FOLDER [TOKENIZER] writes one.
"""

import argparse
from pathlib import Path

import transformers

from tests.support import train_tokenizer


def _shape(family, width, inner, layers, heads, key_heads, head_size, vocabulary, **rest):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head_size}
    return {"model_type": family, "max_position_embeddings": 131072, **sizes, **rest}


_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_OSS_EXPERTS = {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
SHAPES = {
    "Qwen2.5-0.5B": _shape("qwen2", 896, 4864, 24, 14, 2, 64, 151936, tie_word_embeddings=True),
    "Qwen3-0.6B": _shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, tie_word_embeddings=True),
    "Qwen3-4B": _shape("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, tie_word_embeddings=True),
    "Llama-3.1-8B": _shape("llama", 4096, 14336, 32, 32, 8, 128, 128256),
    "Gemma-2-9B": _shape("gemma2", 3584, 14336, 42, 16, 8, 256, 256000, sliding_window=4096),
    "gpt-oss-20b": _shape("gpt_oss", 2880, 2880, 24, 64, 8, 64, 201088, **_OSS_EXPERTS),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, **_QWEN_EXPERTS),
    "Llama-3.1-70B": _shape("llama", 8192, 28672, 80, 64, 8, 128, 128256),
}


def write(name, folder, tokenizer=None, **changes):
    """Without a `tokenizer`, it gets the tests' small one, in which English has two or three times as many tokens."""
    tokenizer = tokenizer or train_tokenizer()
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    transformers.AutoConfig.for_model(**SHAPES[name] | ids | changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a folder with a well-known model's config, and no weights.")
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder")
    parser.add_argument("tokenizer", nargs="?", help="a hub name or a folder (default: the tests' small tokenizer)")
    given = parser.parse_args()
    write(given.name, given.folder, given.tokenizer and transformers.AutoTokenizer.from_pretrained(given.tokenizer))
