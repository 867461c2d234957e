"""Sampling in which a token depends on its own seed and logits alone, not on its batch or rank."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tercet.utils.batch import Floats, Ints
from tercet.utils.models.head import Distribution
from tercet.utils.tokens.contract import Contract

BLOCK = 256
ALL = 2**24  # more tokens than a vocabulary has


@dataclass(frozen=True)
class Request:
    prompt: Ints
    limit: int  # most tokens in the answer
    seed: int
    temperature: float | None = None  # in place of the rule's
    top_k: int = ALL  # 1 is greedy
    top_p: float = 1.0
    drawn: int = 0  # tokens that earlier turns have drawn with this seed


@dataclass(frozen=True)
class Answer:
    ids: Ints  # with the stop id, if it came
    log_probs: Floats  # at the request's temperature, before top-k and top-p
    stopped: bool


def candidates(requests: Iterable[Request]) -> int:
    """How many of the likeliest tokens a draw must rank for these requests."""
    return max((it.top_k for it in requests if it.top_k > 1 and (it.top_k < ALL or it.top_p < 1)), default=0)


def needs(requests: Sequence[Request]) -> tuple[int, int, int]:
    """The length, the candidates and the rows that a sampler must be opened for."""
    return max((len(it.prompt) + it.limit for it in requests), default=1), candidates(requests), max(len(requests), 1)


class Choices:
    """The settings of some requests, in tensors that never move."""

    def __init__(self, rows: int, ranked: int, device: torch.device) -> None:
        self.ranked = ranked
        self.seeds = torch.zeros(rows, dtype=torch.long, device=device)
        self.dials = torch.ones(3, rows, device=device)

    def set(self, requests: Sequence[Request], temperature: float) -> None:
        dials = np.array([(it.temperature or temperature, it.top_k, it.top_p) for it in requests], dtype=np.float32)
        seeds = np.array([it.seed for it in requests], dtype=np.int64)
        self.dials[:, : len(requests)].copy_(torch.from_numpy(dials.T), non_blocking=True)
        self.seeds[: len(requests)].copy_(torch.from_numpy(seeds), non_blocking=True)


@dataclass(frozen=True)
class Rule:
    """How tokens are chosen, and which of them end an answer."""

    stop_ids: tuple[int, ...]
    distribution: Distribution
    stop_strings: tuple[str, ...] = ()
    decode: Callable[[list[int]], str] = str

    @classmethod
    def of(cls, contract: Contract, distribution: Distribution, stop_strings: tuple[str, ...] = ()) -> Self:
        return cls(contract.stop_ids, distribution, stop_strings, contract.tokenizer.decode)

    @cached_property
    def look_back(self) -> int:
        """The most tokens that a stop string may span."""
        return max((len(text.encode()) for text in self.stop_strings), default=0)

    def ending(self, before: list[int], ids: list[int]) -> int | None:
        """How many of `ids` complete a turn, if they do. `before` are its latest tokens so far."""

        def spelt(count: int) -> bool:
            text = self.decode(before + ids[:count])
            return any(stop in text for stop in self.stop_strings)

        count = next((at + 1 for at, id_ in enumerate(ids) if id_ in self.stop_ids), None)
        if self.stop_strings and spelt(count or len(ids)):
            return bisect_left(range(count or len(ids)), True, key=spelt)
        return count

    def draw(self, logits: Tensor, choices: Choices, counts: Tensor) -> tuple[Tensor, Tensor]:
        """[n, rows] logits and [n] tokens drawn so far -> [n] tokens and their log-probabilities.

        The exponential race (Gumbel-max) picks a block of the vocabulary, then a token in it. That is exact,
        needs little noise, and unlike a cumulative sum it is hardly ever swayed by rounding.
        """
        temperature, top_k, top_p = choices.dials[:, : len(logits), None]
        probs = replace(self.distribution, temperature=1).scores(logits).div_(temperature).softmax(-1)
        weights = _likeliest(probs, choices.ranked, top_k, top_p) if choices.ranked else probs
        blocks = pad(weights, (0, -probs.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        noise = _exponentials(choices.seeds[: len(logits)], counts, BLOCK + blocks.shape[1])
        noise = torch.where(top_k == 1, 1.0, noise)
        block = (torch.where(top_k == 1, blocks.amax(-1), blocks.sum(-1)) / noise[:, BLOCK:]).argmax(-1)
        inside = blocks.gather(1, block[:, None, None].expand(-1, 1, BLOCK)).squeeze(1)
        tokens = block * BLOCK + (inside / noise[:, :BLOCK]).argmax(-1)
        return tokens, probs.gather(1, tokens[:, None]).squeeze(1).log()


def _likeliest(probs: Tensor, ranked: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Zero for all but the first `top_k`, and of those all but the fewest that hold `top_p` of their sum."""
    values, ids = probs.topk(min(ranked, probs.shape[1]))
    values = values * (torch.arange(values.shape[1], device=probs.device) < top_k)
    values = values * ((values.cumsum(1) - values < top_p * values.sum(1, keepdim=True)) | (top_p == 1))
    return torch.where((top_k < ALL) | (top_p < 1), torch.zeros_like(probs).scatter_(1, ids, values), probs)


def _exponentials(seeds: Tensor, counts: Tensor, size: int) -> Tensor:
    """[n, size] Exp(1) variates by SplitMix64 (Steele et al., 2014) in wrapping int64: no generator, so no state."""
    counter = counts[:, None] * size + torch.arange(size, device=seeds.device)
    bits = seeds[:, None] + counter * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return -((_shifted(bits, 12).double() + 0.5) / 2**52).log().float()


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & ((1 << (64 - places)) - 1)
