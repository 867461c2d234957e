"""Requests that pause, go on and lose their places, in both kinds of cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tercet.utils.generation.decoder import Decoder, Size
from tercet.utils.generation.draw import Request
from tercet.utils.generation.sampler import Sampler
from tercet.utils.generation.spaces import Pool
from tests import families
from tests.cuda import checks
from tests.cuda.checks import IDS, REQUESTS, RULE
from tests.support import save_model

KINDS = [pytest.param(torch.float32, id="slots"), pytest.param(torch.bfloat16, id="pool", marks=pytest.mark.cuda)]


@pytest.fixture
def read(monkeypatch):
    """The tokens of each pass that reads."""
    counts, prefill = [], Decoder._prefill

    def counted(self, known):
        counts.append(sum(len(job.ids) - 1 - count for job, count in known.items()))
        prefill(self, known)

    monkeypatch.setattr(Decoder, "_prefill", counted)
    return counts


def mismatch(policy, turns):
    """Between the sampler and a whole pass, over pairs of all ids so far and the latest answer."""
    requests = [Request(np.array(ids[: -len(answer.ids)]), len(answer.ids), 0) for ids, answer in turns]
    gap = checks.mismatch(policy, requests, [answer for _, answer in turns])
    return gap / (1e-5 if policy.model.dtype == torch.float32 else 0.005)


def converse(policy, size, requests):
    """Three turns each, with five given tokens between them, and other requests that come meanwhile."""
    turns, left, later = [], {}, list(requests[4:])
    with Sampler(RULE, size).open(policy, 128) as schedule:
        left |= dict.fromkeys(schedule.submit(requests[:4]), 2)
        paused = []
        while schedule.busy or paused:
            for job in paused[::2]:
                paused.remove(job)
                schedule.resume(job, 20, IDS[:5].tolist())
            left |= dict.fromkeys(schedule.submit(later[:2]), 2)
            later = later[2:]
            for job in schedule.advance():
                turns.append((list(job.ids), job.answer))
                left[job] -= 1
                paused.append(job) if left[job] >= 0 else schedule.release(job)
    assert len(turns) == 3 * len(requests)
    return turns


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_turns_go_on_from_the_cache_or_are_read_again_where_room_runs_out(tmp_path, read, family, dtype):
    policy, requests = checks.load(save_model(tmp_path, family, initializer_range=0.1), dtype), REQUESTS[:10]
    assert mismatch(policy, converse(policy, Size(10, grouped=True), requests)) < 2
    prompts = sum(len(it.prompt) - 1 for it in requests) // (1 if dtype == torch.float32 else 2)
    assert sum(read) == (once := prompts + 5 * 2 * len(requests))
    assert mismatch(policy, converse(policy, Size(10, 16, tokens=300, grouped=True), requests)) < 2
    assert sum(read) > 2 * once


@pytest.mark.parametrize("dtype", KINDS)
def test_a_recurrent_model_goes_on_too(tmp_path, dtype):
    policy = checks.load(
        families.save(families.small_config("lfm2", layer_types=["conv", "full_attention"] * 2), tmp_path), dtype
    )
    assert mismatch(policy, converse(policy, Size(4, grouped=True), REQUESTS[:6])) < 2


@pytest.mark.cuda
def test_answers_that_outgrow_the_pool_wait_and_are_read_again(tmp_path, read):
    policy = checks.load(save_model(tmp_path, initializer_range=0.1, max_position_embeddings=512))
    requests = [replace(it, limit=260) for it in REQUESTS[10:13]]
    answers = Sampler(replace(RULE, stop_ids=()), Size(3, tokens=560, grouped=True)).sample(policy, requests)
    turns = [([*request.prompt, *answer.ids], answer) for request, answer in zip(requests, answers, strict=True)]
    assert max(read) > 100 and {len(it.ids) for it in answers} == {260} and mismatch(policy, turns) < 2


def test_a_pause_changes_no_token(tmp_path):
    policy, request = checks.load(save_model(tmp_path), torch.float32), replace(REQUESTS[9], limit=12)
    sampler = Sampler(replace(RULE, stop_ids=()), Size(2))
    with sampler.open(policy, 64) as schedule:
        job, _ = schedule.submit([request, REQUESTS[3]])
        schedule.advance()
        schedule.pause(job)
        schedule.advance()
        assert job.drawn == 1 and not isinstance(schedule.space, Pool)
        schedule.resume(job, 11)
        while schedule.busy:
            schedule.advance()
        with pytest.raises(ValueError, match="up to 64 tokens"):
            schedule.resume(job, 64)
    assert job.ids[-12:] == sampler.sample(policy, [request])[0].ids.tolist()


def test_later_turns_on_the_plain_path_stay_within_the_positions(tmp_path):
    policy = checks.load(save_model(tmp_path, "gpt2", max_position_embeddings=32), torch.float32)
    policy.enable(replace(policy.can, decodes=False))
    answers = Sampler(replace(RULE, stop_ids=()), Size(2)).sample(
        policy, [Request(IDS[:28], 4, 0), Request(IDS[:12], 20, 1)]
    )
    assert [len(it.ids) for it in answers] == [4, 20]
