"""Decoding without values: answers have forced lengths, and steps that repeat an earlier one are priced, not run.

The scheduler, the cache, reading prompts, compiling and capturing graphs all run as they are.
"""

import math
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np

from tercet.utils import hardware
from tercet.utils.generation.cached_attention import Decode
from tercet.utils.generation.decoder import GPU_STEPS, Decoder
from tercet.utils.generation.graphs import bucket
from tercet.utils.generation.schedule import STEPS_TO_ADMIT
from tercet.utils.generation.spaces import Pool
from tests.nullgpu.patching import around
from tests.nullgpu.roofline import ATTENTION

BURSTS_IN_AN_ANSWER = 64  # of the greatest length. The scheduler looks at long answers less often than it really does.
SIGMA = 0.7  # of log-normal lengths


def install(meter, median_length):
    """Without a `median_length`, every answer stops at its limit."""
    known_steps = WeakKeyDictionary()  # for each decoder, the costs of one step by its number of rows

    @around(Decoder, "__init__")
    def with_longer_bursts(build, decoder, *args):
        build(decoder, *args)
        usual_bursts = max(decoder.size.length // BURSTS_IN_AN_ANSWER // GPU_STEPS, 1)
        decoder.steps, known_steps[decoder] = min(usual_bursts * GPU_STEPS, STEPS_TO_ADMIT), {}

    @around(Decoder, "decode")
    def skipping_ahead(decode, decoder, jobs, steps):
        known, rows = known_steps[decoder], bucket(len(jobs), decoder.space.rows)
        if rows not in known:
            with meter.recording() as known[rows]:
                decode(decoder, jobs, 1)
            known[rows].waits -= 1  # for the tokens, which happens once in a burst
        left = [_forced_length(job, median_length) - len(job.log_probs) for job in jobs]
        _charge(meter, known[rows], jobs, min(steps, max(left)))
        ids = [_tokens(decoder.rule, job, steps, count) for job, count in zip(jobs, left, strict=True)]
        return ids, [[0.0] * steps] * len(jobs)

    @around(Decode, "__call__")
    def noting_what_it_reads(attend, attention, query, key, value, layer):
        if isinstance(attention.cache.space, Pool):
            meter.costs.cache_reads.append((layer.window or layer.chunk, key[0].nbytes + value[0].nbytes))
        return attend(attention, query, key, value, layer)

    @around(hardware.Gpu, "capture")
    def with_its_costs(capture, *args):
        with meter.recording() as costs:
            replay = capture(*args)
        costs.waits = 0  # those of starting a capture

        def priced_replay():
            replay()
            meter.costs.add(costs)

        return priced_replay


def _charge(meter, step, jobs, count):
    costs, lengths = meter.costs, np.array([len(job.ids) + count / 2 for job in jobs])
    costs.add(step, count)
    costs.waits += math.ceil(count / GPU_STEPS)
    tokens_read = {window: lengths.clip(max=window).sum() for window in {window for window, _ in step.cache_reads}}
    bytes_read = sum(tokens_read[window] * size for window, size in step.cache_reads)
    costs.seconds[ATTENTION] += count * bytes_read / meter.card.bandwidth
    costs.cache_reads = []


def _forced_length(job, median):
    limit = job.end - len(job.ids) + len(job.log_probs)
    return min(max(round(median * _spread(job.request.seed)), 1), limit) if median else limit


@cache
def _spread(seed):
    return np.random.default_rng(seed).lognormal(0, SIGMA)


def _tokens(rule, job, count, left):
    """The next `count` of an answer, which ends with a stop token after `left` more."""
    filler = _filler(rule.stop_ids, rule.distribution.vocabulary)
    start = (job.request.seed + job.drawn) % (len(filler) - count)
    ids = filler[start : start + count]
    if left <= count and rule.stop_ids:
        ids[left - 1] = rule.stop_ids[0]
    return ids


@cache
def _filler(stop_ids, vocabulary):
    """Tokens from the middle of the vocabulary, since tokenizers keep their control tokens at one end."""
    ids = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2, 10_000)
    return ids[~np.isin(ids, stop_ids)].tolist()
