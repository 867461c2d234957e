"""Step 1: chat, plain text and encoder-decoder models."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tercet.training.step1_supervised_finetuning.noise import infill, span_lengths
from tercet.utils import load_hf_tokenizer
from tercet.utils.errors import UserError
from tests.support import (
    BUNDLED_PAIRS,
    metrics,
    read_rows,
    reworded,
    save_model,
    summary,
    tercet,
    train_tokenizer,
    write_rows,
)

SENTENCES = [row["chosen"] for row in BUNDLED_PAIRS[::2]]


def test_the_loss_and_perplexity_are_those_of_transformers(train, assets, tmp_path):
    pairs, other = assets / "pairs.jsonl", reworded(assets / "pairs.jsonl", tmp_path)
    flags = {"model_name_or_path": assets / "sft", "per_device_train_batch_size": 100, "max_steps": 1}
    folder = train("sft", eval_fraction=0, dump_samples=tmp_path / "dump.jsonl", **flags)
    held_out = train("sft", "other", data_path=other, eval_data_path=pairs, **flags)
    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(assets / "sft"), 0, 0
    for row in read_rows(tmp_path / "dump.jsonl"):
        ids, mask = torch.tensor([row["input_ids"]]), torch.tensor([row["loss_mask"]]).bool()
        total += model(ids, labels=ids.masked_fill(~mask, -100)).loss.item() * mask.sum().item()
        count += mask.sum().item()
    assert metrics(folder, "loss") == approx([total / count], rel=1e-5)
    assert summary(held_out)["before"]["perplexity"] == approx(math.exp(total / count), rel=1e-4)


def test_what_a_run_leaves(assets):
    found, lines = summary(assets / "sft"), read_rows(assets / "sft/metrics.jsonl")
    assert found["fast_path"] and found["after"]["perplexity"] < found["before"]["perplexity"] / 3
    assert [line["step"] for line in lines] == list(range(1, found["steps"] + 1))
    assert {"loss", "grad_norm", "learning_rate", "tokens", "seconds", "tokens_per_second", "peak_memory_gb"} <= set(
        lines[0]
    )
    tags = EventAccumulator(str(assets / "sft/tensorboard")).Reload().Tags()["scalars"]
    assert set(lines[0]) - {"step"} | {"eval/perplexity"} <= set(tags)
    card = json.loads((assets / "sft/tercet.json").read_text())
    assert set(card) == {
        "format_version",
        "contract",
        "flags",
        "versions",
        "commits",
        "data_fingerprint",
        "base_model",
        "training",
    }


def test_the_schedule_and_the_trace(train):
    folder = train("sft", max_steps=6, num_warmup_steps=2, lr_scheduler_type="linear", profile=True)
    assert metrics(folder, "learning_rate") == approx([5e-4, 1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert json.loads((folder / "trace.json").read_text())["traceEvents"]


def test_prompts_join_the_loss_only_when_asked(dump, assets):
    assert all(row["loss_mask"][:3] == [0, 0, 0] for row in dump(assets / "pairs.jsonl"))
    assert all(all(row["loss_mask"][1:]) for row in dump(assets / "pairs.jsonl", train_on_prompts=True))


def test_a_long_line_continues_and_only_its_end_gets_the_end_token(dump, base, tmp_path):
    (tmp_path / "text.txt").write_text(f"{SENTENCES[0]}\n\n \nHi\n")
    line, short = (load_hf_tokenizer(base)(text)["input_ids"] for text in (SENTENCES[0], "Hi"))
    rows = dump(tmp_path / "text.txt", objective="text", max_seq_len=8)
    assert max(len(row["input_ids"]) for row in rows) == 8 and rows[-1]["input_ids"] == [*short, 0]
    assert [id_ for row in rows[:-1] for id_ in np.array(row["input_ids"])[np.array(row["loss_mask"]) > 0]] == [
        *line[1:],
        0,
    ]

    blocks = [row["input_ids"] for row in dump(tmp_path / "text.txt", objective="text", max_seq_len=8, join_lines=True)]
    assert {len(block) for block in blocks[:-1]} == {8}
    assert [id_ for block in blocks for id_ in block[1:]] == [*line[1:], 0, *short, 0]


@pytest.mark.parametrize(
    ("epochs", "most", "steps"), [(None, None, 2), (None, 5, 5), (2, None, 4), (2, 5, 4), (2, 3, 3)]
)
def test_how_long_a_stage_runs(train, capsys, epochs, most, steps):
    train("sft", num_train_epochs=epochs, max_steps=most, per_device_train_batch_size=50, dry_run=True)
    assert f"Updates: {steps}, of 50 rows each, on 1 rank(s), in {steps / 2:g} epoch(s)" in capsys.readouterr().out


def test_a_gpt2_trained_from_scratch_ends_its_own_samples(tmp_path):
    start = save_model(tmp_path / "start", "gpt2")
    (start / "model.safetensors").unlink()
    (tmp_path / "text.txt").write_text("\n".join(f"The {' '.join(line.split()[:4])}." for line in SENTENCES))
    flags = {
        "model_name_or_path": start,
        "data_path": tmp_path / "text.txt",
        "objective": "text",
        "output_dir": tmp_path / "out",
    }
    with pytest.raises(UserError, match="--from_scratch"):
        tercet("sft", **flags)
    tercet("sft", **flags, from_scratch=True, learning_rate=1e-2, num_train_epochs=15)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("The", return_tensors="pt")
    torch.manual_seed(0)
    samples = model.generate(**prompt, do_sample=True, top_k=0, max_new_tokens=40, num_return_sequences=200)
    assert (samples == 0).any(1).float().mean() >= 0.95


def test_masking_statistics():
    generator = np.random.default_rng(0)
    lengths = np.concatenate([span_lengths(1000, 0.3, 3.5, generator)[:-1] for _ in range(100)])
    assert (lengths.mean(), lengths.var()) == approx((3.5, 3.5), rel=0.06)
    assert (lengths == 0).mean() == approx(math.exp(-3.5), abs=0.008)
    sources = [np.array(infill(np.arange(100), -1, 0.3, 3.5, generator)) for _ in range(500)]
    assert all((np.diff(source[source >= 0]) > 0).all() and (source >= 0).sum() == 70 for source in sources)
    hidden = 1 - np.bincount(np.concatenate([source[source >= 0] for source in sources])) / 500
    assert hidden[5:-5] == approx(0.3, abs=0.08)  # everywhere alike
    for source in sources:  # a mask stands in each gap
        kept = np.flatnonzero(source >= 0)
        assert (np.diff(kept)[np.diff(source[kept]) > 1] == 2).all()


def seq2seq_model(folder, family):
    pieces = [(piece, -1.0) for piece in ["▁", *sorted(set("".join(SENTENCES)) - {" "} | {"Y"})]]
    shape = dict.fromkeys(("encoder_layers", "decoder_layers"), 1) | {"d_model": 32, "max_position_embeddings": 128}
    shape |= dict.fromkeys(
        ("encoder_ffn_dim", "decoder_ffn_dim", "encoder_attention_heads", "decoder_attention_heads"), 16
    )
    if family == "t5":
        tokenizer = transformers.T5Tokenizer(
            vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces], extra_ids=0
        )
        shape = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    elif family == "mbart":
        specials = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
        languages = [(code, 0.0) for code in transformers.models.mbart.tokenization_mbart.FAIRSEQ_LANGUAGE_CODES]
        tokenizer = transformers.MBartTokenizer(vocab=[*specials, *pieces, *languages, ("<mask>", 0.0)])
    else:
        model = json.loads(train_tokenizer().backend_tokenizer.to_str())["model"]
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *model["vocab"], "<mask>"]
        tokenizer = transformers.BartTokenizer(
            vocab={it: id_ for id_, it in enumerate(tokens)}, merges=list(map(tuple, model["merges"]))
        )
    return save_model(folder, family, tokenizer, transformers.AutoModelForSeq2SeqLM, **shape)


@pytest.mark.parametrize(
    ("family", "objective"), [("bart", "denoise"), ("mbart", "denoise"), ("bart", None), ("t5", None), ("mbart", None)]
)
@pytest.mark.slow
def test_encoder_decoder_models(family, objective, tmp_path, capsys):
    start, language = seq2seq_model(tmp_path / "start", family), "de_DE" if family == "mbart" else None
    rows = [{"text": line} if objective else {"prompt": line, "completion": "Yes."} for line in SENTENCES[:12]]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = {
        "model_name_or_path": start,
        "data_path": data,
        "eval_data_path": reworded(data, tmp_path),
        "objective": objective,
        "language_code": language,
    }
    folder = tercet(
        "sft",
        **flags,
        learning_rate=3e-2,
        num_train_epochs=25,
        output_dir=tmp_path / "out",
        dump_samples=tmp_path / "dump.jsonl",
    )
    assert summary(folder)["after"]["loss"] < 0.8 * summary(folder)["before"]["loss"]

    model, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(start),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    total = count = 0
    for row, line in zip(read_rows(tmp_path / "dump.jsonl"), SENTENCES, strict=False):
        ids, mask = torch.tensor(row["input_ids"]), torch.tensor(row["loss_mask"]).bool()
        assert ids[mask].tolist() == tokenizer(text_target=line if objective else "Yes.")["input_ids"]
        assert (
            tokenizer.mask_token_id in ids[~mask] if objective else ids[~mask].tolist() == tokenizer(line)["input_ids"]
        )
        assert not language or ids[~mask][-1] == tokenizer.convert_tokens_to_ids(language)
        total, count = (
            total + model(ids[~mask][None], labels=ids[mask][None]).loss.item() * mask.sum(),
            count + mask.sum(),
        )
    assert metrics(folder, "loss")[0] == approx(float(total / count), rel=1e-4)

    capsys.readouterr()
    tercet(
        "compare",
        model_name_or_path_baseline=start,
        model_name_or_path_finetune=folder,
        prompts=SENTENCES[0],
        max_new_tokens=8,
        language_code=language,
    )
    assert ("fine-tuned" if objective else "│ Yes.  ") in capsys.readouterr().out


def test_what_encoder_decoder_models_cannot_do_is_refused(train, tmp_path):
    t5, mbart = (seq2seq_model(tmp_path / family, family) for family in ("t5", "mbart"))
    for stage, flags, message in [
        ("reward", {"model_name_or_path": t5}, "Only step 1 trains encoder-decoder"),
        ("dpo", {"model_name_or_path": t5}, "Only step 1 trains encoder-decoder"),
        ("rlhf", {"actor_model_name_or_path": t5}, "Only step 1 trains encoder-decoder"),
        ("sft", {"model_name_or_path": t5, "objective": "denoise"}, "needs a mask token"),
        ("sft", {"model_name_or_path": mbart}, "needs --language_code"),
        ("sft", {"objective": "denoise"}, "needs BART"),
    ]:
        with pytest.raises(UserError, match=message):
            train(stage, **flags)
