"""Sharding, LoRA and faults, in real engines on one rank."""

import json
import math
import shutil

import peft
import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaMLP

from tercet.training.step3_rlhf_finetuning.train import Reinforcement
from tercet.utils.engine.balancing import balance, micro_batches
from tercet.utils.engine.reference import reference_log_probs
from tercet.utils.engine.trainer import Trainer, Work
from tercet.utils.errors import TercetError, UserError
from tests.support import metrics, read_rows, same_weights, save_model, summary, weights, write_rows


@pytest.fixture
def poison(monkeypatch):
    """Make the gradient infinite in the given updates of the given model."""

    def install(updates, prefix=""):
        accumulate = Trainer.accumulate

        def poisoned(self, work, final):
            if self.role.options.prefix == prefix and self.applied + self.skipped + 1 in updates:
                work = [Work(work[0].rows, lambda output, *_: {"loss": output.sum() * math.inf})]
            accumulate(self, work, final)

        monkeypatch.setattr(Trainer, "accumulate", poisoned)

    return install


@pytest.fixture
def fp16_on_any_device(monkeypatch):
    """DeepSpeed refuses fp16 on most CPUs, although its loss scaling runs there."""
    import deepspeed

    monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)


def test_ranks_get_even_shares_and_micro_batches_respect_their_limits():
    assert balance([9, 1, 1, 5, 4, 1], ranks=2) == [[0, 1, 5], [2, 3, 4]]
    assert micro_batches([9, 1, 1, 5, 13, 4], most_rows=2, most_tokens=12) == [[0, 1], [2, 3], [4], [5]]
    assert micro_batches([2, 2, 9, 2], most_rows=9, most_tokens=20) == [[0, 1, 2, 3]]
    assert micro_batches([2, 2, 9, 2], most_rows=9, most_tokens=20, padded=True) == [[0, 1], [2, 3]]


def test_updates_are_those_of_plain_adamw(train, assets, tmp_path):
    flags = {
        "per_device_train_batch_size": 100,
        "num_train_epochs": 3,
        "eval_fraction": 0,
        "lr_scheduler_type": "constant",
    }
    folder = train(
        "sft",
        model_name_or_path=assets / "sft",
        dump_samples=tmp_path / "rows.jsonl",
        max_tokens_per_batch=500,
        **flags,
    )
    model, rows = transformers.AutoModelForCausalLM.from_pretrained(assets / "sft"), read_rows(tmp_path / "rows.jsonl")
    ids, mask = (torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True) for name in rows[0])
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0), [], []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids.masked_fill(mask == 0, -100)).loss)
        losses[-1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    assert metrics(folder, "loss") == approx([loss.item() for loss in losses], rel=1e-5)
    assert metrics(folder, "grad_norm") == approx(norms, rel=1e-4)


@pytest.mark.parametrize("lora_dim", [0, 4])
def test_gradient_checkpointing_runs_each_layer_twice_and_changes_nothing(train, monkeypatch, lora_dim):
    forward, calls = LlamaMLP.forward, []
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda self, states: calls.append(torch.is_grad_enabled()) or forward(self, states)
    )
    plain, once = train("sft", "plain", lora_dim=lora_dim), sum(calls)
    recomputed = train("sft", "recomputed", lora_dim=lora_dim, gradient_checkpointing=True)
    assert sum(calls) - once == 2 * once > 0
    assert metrics(recomputed, "grad_norm") == approx(metrics(plain, "grad_norm"), rel=1e-5)


@pytest.mark.parametrize("zero_stage", [0, 3])
@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
@pytest.mark.slow
def test_lora_learns_the_end_token_and_exports_both_ways(train, tmp_path, family, zero_stage):
    start = save_model(tmp_path / "start", family)
    talks = [{"text": f"Human: a\n\nAssistant: b\n\nHuman: {index}\n\nAssistant: c"} for index in range(30)]
    data = write_rows(tmp_path / "talks.jsonl", talks[:20])  # the end token is an input only if a turn follows it
    data = {"data_path": data, "eval_data_path": write_rows(tmp_path / "held_out.jsonl", talks[20:])}
    folder = train("sft", model_name_or_path=start, **data, lora_dim=4, lora_learning_rate=1e-2, zero_stage=zero_stage)
    merged, original = (transformers.AutoModelForCausalLM.from_pretrained(it) for it in (folder, start))
    for table in ("get_input_embeddings", "get_output_embeddings"):
        new, old = (getattr(model, table)().weight for model in (merged, original))
        assert torch.equal(new[:400], old) and not torch.allclose(new[400], old[0])
    unchanged = {
        name for name, weight in original.state_dict().items() if torch.equal(weight, merged.state_dict()[name])
    }
    assert unchanged and all(
        merged.state_dict()[name].ndim == 1 or "pos" in name or "wpe" in name for name in unchanged
    )

    original.resize_token_embeddings(401)
    ids = torch.tensor([[5, 400, 7, 9]])
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(original, folder / "adapter")(ids).logits,
        merged(ids).logits,
        atol=1e-5,
        rtol=1e-4,
    )
    reloaded = train("sft", "again", model_name_or_path=folder, max_steps=1, **data)
    assert summary(reloaded)["before"] == approx(summary(folder)["after"], rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("zero_stage", [0, 3])
@pytest.mark.slow
def test_under_lora_the_reference_never_moves(train, monkeypatch, tmp_path, zero_stage, family):
    step, seen = Reinforcement.step, []

    def watched(self, number, indices):
        found = step(self, number, indices)
        ids = torch.tensor([3, 400, 5, 400]).numpy()
        rows = [(type(self.plan.train.take([0])[0][0]).of(ids[:1], ids[1:]),)]
        seen.append((reference_log_probs(self.actor, None, rows)[0].tolist(), self.actor.map(rows)[0].tolist()))
        assert "reference" not in self.runners
        return found

    monkeypatch.setattr(Reinforcement, "step", watched)
    flags = {
        "actor_lora_dim": 4,
        "critic_lora_dim": 4,
        "actor_lora_learning_rate": 1e-2,
        "add_eot_token": True,
        "eot_token": "<|end|>",
    }
    folder = train(
        "rlhf", actor_model_name_or_path=save_model(tmp_path / "actor", family), actor_zero_stage=zero_stage, **flags
    )
    references, actors = zip(*seen, strict=True)
    assert references[0] == references[1] == references[2] and actors[0] != actors[1] != references[1]
    assert max(metrics(folder, "sampler_mismatch")) < 1e-5


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "flags", [{}, {"zero_stage": 1}, {"zero_stage": 2, "offload": True}, {"zero_stage": 3}], ids=str
)
@pytest.mark.slow
def test_a_non_finite_gradient_skips_the_update(train, poison, fp16_on_any_device, dtype, flags):
    flags = flags | {"dtype": dtype, "lr_scheduler_type": "constant"}
    one_step = train("sft", "one", max_steps=1, **flags)
    poison({2})
    assert same_weights(train("sft", "two", max_steps=2, **flags), one_step)
    folder = train("sft", **flags)
    assert metrics(folder, "skipped_updates") == [0, 1, 1] and metrics(folder, "grad_norm")[1] is None
    assert summary(folder)["after"]["loss"] < summary(one_step)["after"]["loss"]


def test_many_in_a_row_stop_the_run(train, poison, tmp_path):
    poison({2, 3, 4})
    with pytest.raises(TercetError, match=r"3 updates in a row.*--learning_rate"):
        train("sft", max_steps=6, max_skipped_steps=3)
    assert not (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
@pytest.mark.parametrize("prefix", ["actor_", "critic_"])
@pytest.mark.slow
def test_align_overflow_skips_both(train, poison, fp16_on_any_device, prefix, zero_stage):
    poison({2}, prefix)
    flags = {"dtype": "fp16", "actor_zero_stage": zero_stage, "critic_zero_stage": zero_stage, "eval_fraction": 0}
    alone, aligned = train("rlhf", "alone", **flags), train("rlhf", "aligned", align_overflow=True, **flags)
    assert (metrics(alone, "skipped_updates"), metrics(aligned, "skipped_updates")) == ([0, 1, 1], [0, 2, 2])
    assert metrics(aligned, "grad_norm")[0] == approx(metrics(alone, "grad_norm")[0], rel=1e-3)


@pytest.mark.parametrize("save_steps", [0, 1])
def test_non_finite_weights_are_never_saved(train, assets, tmp_path, save_steps):
    start = shutil.copytree(assets / "sft", tmp_path / "start")
    tensors = load_file(start / "model.safetensors")
    tensors["model.embed_tokens.weight"][1] = math.nan
    save_file(tensors, start / "model.safetensors")
    with pytest.raises(TercetError, match="is not finite"):
        train("sft", model_name_or_path=start, save_steps=save_steps)
    assert not list((tmp_path / "out").rglob("*.safetensors"))


def test_missing_weights_are_an_error_not_a_random_start(train, assets, tmp_path):
    start = shutil.copytree(assets / "sft", tmp_path / "start")
    tensors = load_file(start / "model.safetensors")
    for broken in (
        {k: v for k, v in tensors.items() if k != "model.norm.weight"},
        tensors | {"model.norm.weight": torch.ones(3)},
    ):
        save_file(broken, start / "model.safetensors")
        with pytest.raises(UserError, match=r"such as model\.norm\.weight"):
            train("reward", model_name_or_path=start)


def test_bf16_keeps_the_sampler_close_and_the_rotary_frequencies_exact(train, monkeypatch):
    finish, buffers = Reinforcement.finish, []
    monkeypatch.setattr(
        Reinforcement, "finish", lambda self, it: buffers.extend(self.actor.network.buffers()) or finish(self, it)
    )
    folder = train("rlhf", dtype="bf16")
    assert summary(folder)["fast_path"] and max(metrics(folder, "sampler_mismatch")) < 0.02
    assert {it.dtype for it in buffers} == {torch.float32} and {it.dtype for it in weights(folder).values()} == {
        torch.bfloat16
    }


def test_a_users_deepspeed_config_is_merged(train, tmp_path, monkeypatch):
    start, engines = Trainer._start, []
    monkeypatch.setattr(Trainer, "_start", lambda *arguments: engines.append(start(*arguments)) or engines[-1])
    zero = {"stage": 2, "reduce_bucket_size": 1234, "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": zero, "train_batch_size": "auto", "bf16": {"enabled": "auto"}})
    )
    train("sft", zero_stage=2, deepspeed_config=tmp_path / "ds.json")
    assert engines[0].zero_reduce_bucket_size() == 1234 and engines[0].zero_cpu_offload()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimisation": {}}, "Did you mean zero_optimization"),
        ({"zero_optimization": {"overlap_com": True}}, "overlap_com"),
        ({"zero_optimization": {"stage": 3}}, "conflicts with --zero_stage"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "needs --zero_stage 3"),
        ({"bf16": {"enabled": True}}, "conflicts with --dtype"),
        ({"optimizer": {"type": "Adam"}}, "conflicts with --learning_rate"),
    ],
)
def test_unknown_keys_and_conflicts_are_refused(train, tmp_path, config, message):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        train("sft", deepspeed_config=tmp_path / "ds.json", dry_run=True)
