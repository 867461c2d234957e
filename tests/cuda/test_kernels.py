"""Flash attention and graphs, on bare networks."""

import pytest
import torch

from tercet.utils import distributed, hardware
from tercet.utils.batch import Batch, Sample
from tercet.utils.generation.decoder import Size
from tercet.utils.generation.draw import Request
from tercet.utils.generation.sampler import Sampler
from tercet.utils.models.attention import Layer, Packed
from tests.cuda import checks
from tests.cuda.checks import IDS, REQUESTS, RULE, SAMPLES
from tests.support import ARCHITECTURES, PLAIN_PATH, save_model

pytestmark = pytest.mark.cuda

FAST = [family for family in ARCHITECTURES if family not in PLAIN_PATH]


@pytest.mark.parametrize("family", FAST)
def test_flash_attention_matches_the_plain_path_in_fp32(family, tmp_path):
    checks.flash_matches_the_plain_path_in_fp32(save_model(tmp_path, family))


@pytest.mark.parametrize("family", FAST)
@pytest.mark.slow
def test_graphs_decode_as_eager_steps_do_also_after_weights_change_or_move(family, tmp_path):
    checks.graphs_follow_weights_that_change_or_move(save_model(tmp_path, family))


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.slow
def test_heads_of_128_and_caches_of_over_1000_tokens(tmp_path, window):
    save_model(tmp_path, "mistral", head_dim=128, sliding_window=window, max_position_embeddings=2048)
    samples = [Sample.of(IDS[:1100], IDS[1100:1200]), Sample.of(IDS[:1100], IDS[1300:1350]), *SAMPLES]
    checks.flash_matches_the_plain_path_in_fp32(tmp_path, samples)
    requests = [Request(IDS[:length], 20, length) for length in (1010, 3, 1300, 690)]
    checks.graphs_decode_as_eager_steps_do(checks.load(tmp_path), Sampler(RULE, Size(3, 2000)), requests)


def test_fp16(tmp_path):
    checks.flash_matches_the_plain_path_in_fp32(save_model(tmp_path), dtype=torch.float16)


@pytest.mark.parametrize("head_size", [12, 264])
def test_heads_that_flash_attention_refuses_stay_on_the_fast_path(tmp_path, head_size):
    checks.flash_matches_the_plain_path_in_fp32(save_model(tmp_path, head_dim=head_size))
    assert len(Sampler(RULE, Size(4, 200)).sample(checks.load(tmp_path), REQUESTS[:4])) == 4


def test_attention_dropout_keeps_the_mean():
    attention = Packed(Batch.pack([Sample.of(IDS[:400])], distributed.device()))
    ones = torch.ones(400, 2, 8, dtype=torch.bfloat16, device=distributed.device())
    output = attention(ones, ones, ones, Layer(0, scale=None, window=None, dropout=0.5)).float()
    assert output.std() > 0.01 and abs(output.mean() - 1) < 0.03


@pytest.mark.parametrize("failing", ["rehearse", "capture"])
def test_after_a_failed_capture_the_answers_are_the_same(tmp_path, monkeypatch, capsys, failing):
    policy = checks.load(save_model(tmp_path))
    monkeypatch.setattr(hardware.current(), "compiles", False)
    expected = Sampler(RULE, Size(8, 200)).sample(policy, REQUESTS)
    calls, call = [], getattr(hardware.Gpu, failing)

    def fail_the_second(self, step, *rest):
        calls.append(step)
        return call(self, step if len(calls) == 1 else lambda: torch.ones(1, device=self.place).tolist(), *rest)

    monkeypatch.setattr(hardware.Gpu, failing, fail_the_second)
    sampler = Sampler(RULE, Size(8, 200))
    for _ in range(2):
        assert [it.ids.tolist() for it in sampler.sample(policy, REQUESTS)] == [it.ids.tolist() for it in expected]
        sampler.agree_on_graphs()
    assert len(calls) == 2 and capsys.readouterr().err.count("Decoding without CUDA graphs") == 1
