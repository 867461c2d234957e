"""Work that changes nothing is not done, and the result stays the same."""

from unittest.mock import patch

import pytest
import torch
import transformers
from pytest import approx

from tercet.training.step3_rlhf_finetuning.update import Objective
from tercet.utils.engine.runner import Runner
from tercet.utils.engine.trainer import Trainer
from tercet.utils.generation.decoder import Decoder
from tercet.utils.models import alignment, chunks, head
from tests.support import metrics, save_model, summary, tercet, weights


def calls(kind, method):
    return patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


@pytest.mark.parametrize("flags", [{}, pytest.param({"zero_stage": 3}, marks=pytest.mark.slow)], ids=str)
def test_without_a_price_on_kl_only_evaluations_see_the_reference(train, flags):
    expected = train("rlhf", "held", kl_coef=1e-12, **flags)
    with calls(Runner, "map_own") as passes:
        folder = train("rlhf", kl_coef=0, **flags)
    assert [call.args[0].name for call in passes.call_args_list].count("reference") == 1
    assert "reference" not in summary(folder)["paths"] and set(metrics(folder, "kl")) == {None}
    assert summary(folder)["after"]["kl"] == approx(summary(expected)["after"]["kl"], rel=1e-3)


def test_a_run_without_a_reference_resumes_and_has_a_report(train, interrupted):
    interrupted("rlhf", at=1, kl_coef=0)
    folder, expected = train("rlhf", kl_coef=0), train("rlhf", "whole", kl_coef=0)
    torch.testing.assert_close(weights(folder), weights(expected), atol=0, rtol=0)
    tercet("report", folder)
    assert "image/svg" in (folder / "report.html").read_text()


@pytest.mark.parametrize("tied", ["len(prompt) % 2", "True"], ids=["some", "all"])
def test_tied_groups_get_no_training_pass(train, tmp_path, monkeypatch, tied):
    (tmp_path / "r.py").write_text(
        "def r(prompts, completion_ids, trainer_state, **_):\n"
        f"    tied = [trainer_state.global_step > 1 and ({tied}) for prompt in prompts]\n"
        "    return [0 if skip else sum(ids) for skip, ids in zip(tied, completion_ids)]\n"
    )
    flags = {"algorithm": "grpo", "num_generations": 2, "kl_coef": 0, "eval_fraction": 0, "missing_eos_penalty": 0}
    flags |= {"reward_function": f"{tmp_path / 'r.py'}:r", "critic_model_name_or_path": None}
    with calls(Trainer, "accumulate") as updates:
        folder = train("rlhf", **flags)
    monkeypatch.setattr(Objective, "of_actor", lambda self, chosen, _, own=Objective.of_actor: own(self, chosen, False))
    expected = train("rlhf", "all", **flags)
    rows = [len(call.args[1][0].rows) for call in updates.call_args_list]
    assert rows[-1] == 0 if tied == "True" else 0 < rows[-1] < 16
    torch.testing.assert_close(weights(folder / "actor"), weights(expected / "actor"), atol=1e-4, rtol=0)
    assert metrics(folder, "grad_norm") == approx(metrics(expected, "grad_norm"), rel=1e-3)


@pytest.mark.parametrize(("stage", "flags"), [("sft", {}), ("sft", {"lora_dim": 4}), ("rlhf", {})], ids=str)
@pytest.mark.slow
def test_each_chunk_of_the_head_is_computed_once(train, monkeypatch, stage, flags):
    flags = flags | {"eval_fraction": 0, "max_steps": 2} | ({"kl_coef": 0} if stage == "rlhf" else {})
    with calls(head, "log_probs") as whole:
        expected = train(stage, "whole", **flags)
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 3000)
    with calls(head, "log_probs") as parts:
        folder = train(stage, **flags)
    tokens = [sum(len(call.args[1]) for call in it.call_args_list) for it in (whole, parts)]
    assert parts.call_count > 3 * whole.call_count and tokens[0] == tokens[1]
    assert metrics(folder, "grad_norm") == approx(metrics(expected, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("flags", [{}, {"lora_dim": 4}], ids=str)
@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_odd_output_layer_is_padded_only_in_memory(train, interrupted, tmp_path, monkeypatch, tied, flags):
    """A run that stopped without padding goes on with it."""
    flags = flags | {"model_name_or_path": save_model(tmp_path / "model", tie_word_embeddings=tied), "dtype": "bf16"}
    with monkeypatch.context() as unpadded:
        unpadded.setattr(alignment, "NEEDED", 1)
        expected = train("sft", "unpadded", **flags)
        interrupted("sft", at=1, **flags)
    with calls(head, "log_probs") as seen:
        folder = train("sft", **flags)
    rows = len(transformers.AutoTokenizer.from_pretrained(folder))
    assert rows % 8 and {call.args[0].shape[1] % 64 for call in seen.call_args_list} == {0}
    assert metrics(folder, "loss") == approx(metrics(expected, "loss"), abs=0.01)
    torch.testing.assert_close(weights(folder), weights(expected), atol=0.01, rtol=0)
    assert len(transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight) == rows


@pytest.mark.parametrize("dtype", ["fp32", pytest.param("bf16", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_an_evaluation_decodes_more_answers_at_once_than_a_small_step_has(optimise, dtype):
    flags = {"per_device_generation_batch_size": 2, "max_answer_seq_len": 80, "max_steps": 1, "dtype": dtype}
    with calls(Decoder, "decode") as decode:
        answers = 4 * summary(optimise("letter", **flags))["rows"]["held_out"]
    widest = max(len(call.args[1]) for call in decode.call_args_list)
    if dtype == "fp32":
        assert widest == answers and 2 in {call.args[0].space.rows for call in decode.call_args_list}
    else:
        assert 2 < widest < answers and decode.call_args.args[0].space.tokens <= 2 * (48 + 80)
