"""Adam gets fp32's gradient in every dtype and at every ZeRO stage, also after a resume."""

import pytest
import torch
from pytest import approx

from tercet.utils.engine import backend
from tercet.utils.models import chunks
from tercet.utils.options.stored import read_state
from tercet.utils.run import checkpoint
from tests.support import metrics, stage_flags, stored, tercet, write_rows

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

TOLERANCES = {"fp32": 1e-4, "fp16": 0.005, "bf16": 0.03}
CLIPPED_AT = 0.05
NEVER_CLIPPED = 1e6
STEPS = 3
TOKENS, WIDTH = 401, 32


def flags_for(assets, **flags):
    """Three updates of four micro-batches each. The rate is so low that every dtype sees the same weights."""
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": STEPS}
    start = {"model_name_or_path": assets / "sft", "learning_rate": 1e-7, "eval_fraction": 0}
    return stage_flags("sft", assets, **start | batches | {"max_grad_norm": NEVER_CLIPPED} | flags)


def moment(folder, kind):
    """Without the spare rows that half precision adds to the embeddings and the head."""
    tensors = stored(folder / f"checkpoints/step-{STEPS}", "model", kind).values()
    return torch.cat([tensor[: TOKENS * WIDTH] for tensor in tensors])


def loss_scale(folder):
    return read_state(folder / f"checkpoints/step-{STEPS}")["trainers"]["model"]["loss_scaler"]["cur_scale"]


def assert_same_moments(folder, expected, tolerance):
    for kind in backend.MOMENTS:
        assert (moment(folder, kind) - moment(expected, kind)).norm() < tolerance * moment(expected, kind).norm(), kind
    norms = metrics(folder, "grad_norm")  # of a resumed run, only the last ones
    assert norms == approx(metrics(expected, "grad_norm")[-len(norms) :], rel=tolerance)


@pytest.fixture(scope="module")
def in_fp32(assets, tmp_path_factory):
    """Runs without ZeRO and with a head of one chunk, by their --max_grad_norm."""
    return {
        limit: tercet("sft", **flags_for(assets, max_grad_norm=limit, output_dir=tmp_path_factory.mktemp("fp32")))
        for limit in (CLIPPED_AT, NEVER_CLIPPED)
    }


@pytest.fixture
def run(assets, tmp_path, monkeypatch):
    import deepspeed

    monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 4 * TOKENS)  # about four tokens
    return lambda name="out", **flags: tercet("sft", **flags_for(assets, output_dir=tmp_path / name, **flags))


@pytest.mark.parametrize("limit", [CLIPPED_AT, NEVER_CLIPPED])
@pytest.mark.parametrize("zero_stage", range(4))
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_moments_and_the_logged_norm_are_those_of_fp32(run, in_fp32, dtype, zero_stage, limit):
    assert min(metrics(in_fp32[limit], "grad_norm")) > 10 * CLIPPED_AT
    assert_same_moments(run(dtype=dtype, zero_stage=zero_stage, max_grad_norm=limit), in_fp32[limit], TOLERANCES[dtype])


@pytest.mark.parametrize("zero_stage", range(4))
def test_a_step_after_which_the_loss_scale_grows_has_its_whole_gradient(run, in_fp32, tmp_path, zero_stage):
    config = write_rows(tmp_path / "ds.json", [{"fp16": {"initial_scale_power": 8, "loss_scale_window": 1}}])
    folder = run(dtype="fp16", zero_stage=zero_stage, deepspeed_config=config)
    assert loss_scale(folder) > 2**8
    assert_same_moments(folder, in_fp32[NEVER_CLIPPED], TOLERANCES["fp16"])


@pytest.mark.parametrize(("scale_power", "zero_stage"), [(12, 0), (30, 0), (12, 2)])
def test_a_checkpoint_whose_loss_was_never_scaled_resumes_with_true_moments(
    run, in_fp32, tmp_path, monkeypatch, scale_power, zero_stage
):
    """Release 0.2.0 wrote such checkpoints. Its scale never overflowed, so in a long run it grew without bound."""
    config = write_rows(tmp_path / "ds.json", [{"fp16": {"initial_scale_power": scale_power}}])
    state = checkpoint._trainer_state
    with monkeypatch.context() as as_released:
        as_released.setattr(backend, "_apply_loss_scale_without_zero", lambda _: None)
        as_released.setattr(
            checkpoint, "_trainer_state", lambda it: {k: v for k, v in state(it).items() if k != "scales_loss"}
        )
        old = run("old", dtype="fp16", deepspeed_config=config, save_steps=2, keep_checkpoints=2)
    expected = in_fp32[NEVER_CLIPPED]
    shortfall = moment(expected, "exp_avg").norm() / moment(old, "exp_avg").norm()
    assert shortfall.item() == approx(2**scale_power, rel=0.01)

    folder = run(dtype="fp16", zero_stage=zero_stage, resume_from=old / "checkpoints/step-2")
    assert loss_scale(folder) == 2**12 and metrics(folder, "skipped_updates") == [0]
    assert_same_moments(folder, expected, TOLERANCES["fp16"])


@pytest.mark.parametrize(("first", "then"), [("fp16", "fp16"), ("fp16", "bf16"), ("bf16", "fp16")])
def test_a_resumed_run_takes_over_a_loss_scale_only_from_fp16_to_fp16(run, in_fp32, tmp_path, first, then):
    config = write_rows(tmp_path / "ds.json", [{"fp16": {"initial_scale_power": 10}}])
    earlier = run("earlier", dtype=first, deepspeed_config=config, max_steps=2)
    folder, expected = run(dtype=then, resume_from=earlier / "checkpoints/step-2"), in_fp32[NEVER_CLIPPED]
    assert loss_scale(folder) == (1 if then == "bf16" else 2**10 if first == "fp16" else 2**12)
    assert_same_moments(folder, expected, TOLERANCES["bf16"])
