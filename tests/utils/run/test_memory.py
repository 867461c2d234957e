"""The memory estimate against tracked peaks, and the advice that follows from it."""

import gc
import re
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from torch.overrides import TorchFunctionMode

from tercet.training.stages import parse
from tercet.training.step1_supervised_finetuning import train as step1
from tercet.training.step1_supervised_finetuning.flags import SFTFlags
from tercet.training.step2_reward_model_finetuning import train as step2
from tercet.training.step2_reward_model_finetuning.flags import RewardFlags
from tercet.training.step3_rlhf_finetuning import planning as step3
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.utils import distributed
from tercet.utils.batch import Batch, Sample
from tercet.utils.engine.balancing import micro_batches, token_budget
from tercet.utils.generation.decoder import Decoder, Size
from tercet.utils.generation.draw import Request, Rule
from tercet.utils.generation.schedule import Schedule
from tercet.utils.models import four_bit, verify
from tercet.utils.models.head import Distribution, LogitCurve
from tercet.utils.models.networks import Capabilities
from tercet.utils.models.verify import hoped_for
from tercet.utils.run.memory import advice
from tercet.utils.run.memory.estimate import peak, room
from tercet.utils.run.memory.load import Load
from tests import standin
from tests.support import ROOT, save_model, tercet, words, write_rows
from tests.tracking import Tracker

META = torch.device("meta")
REWARD = f"{ROOT}/tests/training/rewards.py:letter"


def shape(family, width, inner, layers, heads, key_heads, vocabulary, **rest):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 16384}
    return transformers.AutoConfig.for_model(family, **sizes, **rest)


SHAPES = {
    "0.5b": shape("qwen2", 896, 4864, 24, 14, 2, 151936, tie_word_embeddings=True),
    "8b": shape("llama", 4096, 14336, 32, 32, 8, 128256),
    "8b-qwen3": shape("qwen3", 4096, 12288, 36, 32, 8, 151936),
    "2b-capped": shape("gemma2", 2304, 9216, 26, 8, 4, 256000),
    "0.5b-plain": shape("gemma2", 1024, 4096, 16, 4, 2, 256000),
    "2b-plain": shape("gemma2", 2304, 9216, 26, 8, 4, 256000),
    "9b-plain": shape("gemma2", 3584, 14336, 42, 16, 8, 256000),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pairs of about 100 to 1,500 tokens."""
    lengths = np.random.default_rng(0).lognormal(4.6, 0.6, (200, 3)).clip(10, 400).astype(int)
    rows = [
        {"prompt": f"{index}" + " z" * prompt, "chosen": "A" + " x" * chosen, "rejected": "B" + " q" * rejected}
        for index, (prompt, chosen, rejected) in enumerate(lengths)
    ]
    return str(write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", rows))


@pytest.fixture
def sketch(base, tmp_path, monkeypatch):
    """A folder with a large model's config, which is all that a plan reads."""

    def write(name):
        if "plain" in name:
            monkeypatch.setattr(verify, "SERVED_LAYERS", set())
        SHAPES[name].save_pretrained(shutil.copytree(base, tmp_path / name))
        return str(tmp_path / name)

    return write


class AsOnAGpu(TorchFunctionMode):
    """Meta tensors would take attention's slowest way, and cannot say whether a mask hides anything."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            query, key, value = args[:3]
            return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]
        if function is torch.Tensor.__bool__ and args[0].is_meta:
            return False
        return function(*args, **(kwargs or {}))


def tracked_peak(plan):
    """One update on meta tensors, with what DeepSpeed keeps without ZeRO. In step 3, decoding comes first."""
    tracker, networks, kept = Tracker(META), {}, []
    for name, role in plan.roles.items():
        network = networks[name] = role.wrap(role.without_weights())
        if role.options.four_bit:
            kept += in_four_bits(network)
        network.enable(hoped_for(network) if role.anatomy.packs else Capabilities())
        network.curve = LogitCurve(cap=getattr(role.anatomy.config, "final_logit_softcapping", None))
        for weight in filter(lambda it: it.requires_grad, network.parameters()):
            kept += [torch.empty_like(weight, dtype=torch.float32) for _ in ("master", "mean", "variance")]
            weight.grad_dtype = torch.float32
        tracker.add([*network.parameters(), *kept])
    network = next(iter(networks.values()))
    steps = [plan.train.take(indices) for _, indices in plan.batches()]
    with standin.installed(), tracker, AsOnAGpu():
        if generation := plan.generation:
            answers = iter(np.random.default_rng(0).integers(400, size=(10_000, generation.answer_tokens)))
            prompts = [[row[0].ids for row in rows for _ in range(generation.copies)] for rows in steps]
            steps = [[(Sample.of(prompt, next(answers)),) for prompt in step] for step in prompts]
            given = room(Load.of(plan))
            size = Size(given.rows, token_budget(plan.flags), given.length, given.tokens, grouped=True)
            with torch.no_grad():
                decoder = Decoder(network, Rule((), Distribution()), size, META)
                jobs = Schedule(decoder, ()).submit([Request(prompt, 1, 0) for prompt in prompts[0][:8]])
                decoder.read(jobs)
                decoder.step(given.rows)
            decoder = decoder if given.kept else None
        for batch in heaviest_update(plan, steps, padded=not network.can.packs):
            network.train()(batch).sum().backward()
    return tracker.peak


def in_four_bits(network):
    """The bytes of a four-bit base, for weights that now take none. They are unpacked one at a time."""
    layers = four_bit.quantisable(network.body).values()
    packed = [
        torch.empty(int(it.weight.numel() * four_bit.BYTES_PER_WEIGHT), dtype=torch.uint8, device=META) for it in layers
    ]
    for layer in layers:
        layer.weight.data = layer.weight.new_empty(()).expand_as(layer.weight)
    return [*packed, torch.empty(max(it.weight.numel() for it in layers), dtype=torch.bfloat16, device=META)]


def heaviest_update(plan, steps, padded):
    """The heaviest micro-batch that opens an update, and the heaviest that follows another."""

    def size(samples):
        return len(samples) * max(map(len, samples)) if padded else sum(Batch.pack(samples, META).own_lengths)

    updates = []
    for rows in steps:
        costs = [len(row) * max(map(len, row)) if padded else sum(map(len, row)) for row in rows]
        batches = micro_batches(costs, plan.micro_batch_rows, token_budget(plan.flags), padded)
        updates.append([[sample for index in batch for sample in rows[index]] for batch in batches])
    kinds = [update[0] for update in updates], [samples for update in updates for samples in update[1:]]
    return [Batch.pack(max(kind, key=size), META) for kind in kinds if kind]


IMAGINED = {"dry_run": True, "device_memory_gb": 80}


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True], ids=["stored", "recomputed"])
@pytest.mark.parametrize("lora_dim", [0, 16], ids=["full", "lora"])
@pytest.mark.parametrize("name", SHAPES)
def test_step_1_at_real_sizes(sketch, data, name, lora_dim, checkpointing):
    options = {"lora_dim": lora_dim, "gradient_checkpointing": checkpointing, "add_eot_token": True, "eot_token": "<e>"}
    plan = step1.make_plan(SFTFlags(model_name_or_path=sketch(name), data_path=(data,), **options, **IMAGINED))
    assert plan.roles["model"].anatomy.packs == ("plain" not in name)
    assert peak(Load.of(plan)) / tracked_peak(plan) == approx(1, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("lora_dim", [0, 16], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["0.5b", "8b", "2b-plain"])
def test_step_2_at_real_sizes(sketch, data, name, lora_dim):
    plan = step2.make_plan(
        RewardFlags(model_name_or_path=sketch(name), data_path=(data,), lora_dim=lora_dim, **IMAGINED)
    )
    assert peak(Load.of(plan)) / tracked_peak(plan) == approx(1, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("lora_dim", [0, 16], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["0.5b", "8b"])
def test_step_3_at_real_sizes(sketch, data, name, lora_dim):
    flags = {"algorithm": "grpo", "reward_function": (REWARD,), "max_answer_seq_len": 1024, "actor_lora_dim": lora_dim}
    plan = step3.make_plan(RLHFFlags(actor_model_name_or_path=sketch(name), data_path=(data,), **flags, **IMAGINED))
    assert peak(Load.of(plan)) / tracked_peak(plan) == approx(1, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["reward", "rlhf"])
def test_a_prefix_is_counted_once_only_within_one_micro_batch(sketch, tmp_path, stage):
    """Most pairs share nearly all their tokens, and a few none. A long prompt's answers get a micro-batch each."""
    rows = [{"prompt": f"{at}" + "~" * 3900, "chosen": "A", "rejected": "B"} for at in range(14)]
    if stage == "reward":
        rows += [{"prompt": f"{at}", "chosen": "^" * 3900, "rejected": "|" * 3900} for at in range(2)]
    flags = {"data_path": (str(write_rows(tmp_path / "rows.jsonl", rows)),), "eval_fraction": 0, **IMAGINED}
    if stage == "reward":
        plan = step2.make_plan(RewardFlags(model_name_or_path=sketch("8b"), lora_dim=16, **flags))
    else:
        flags |= {"algorithm": "grpo", "reward_function": (REWARD,), "max_answer_seq_len": 256, "actor_lora_dim": 16}
        plan = step3.make_plan(RLHFFlags(actor_model_name_or_path=sketch("8b"), release_inference_cache=True, **flags))
    load = Load.of(plan)
    heaviest = max(batch.tokens for batch in load.micro_batches(next(iter(load.models.values())).anatomy))
    assert heaviest == approx(7800 if stage == "reward" else 3900 + 256, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("zero_stage", [0, 1, 2, 3])
def test_real_engines_hold_what_is_estimated(tmp_path, zero_stage, dtype):
    """Rows are short, so that weights, gradients and the optimizer decide."""
    model = save_model(tmp_path / "model", hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    flags = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "zero_stage": zero_stage}
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{at}?", "completion": "Yes."} for at in range(8)])
    plan = step1.make_plan(SFTFlags(model_name_or_path=str(model), data_path=(str(rows),), dtype=dtype, **flags))
    distributed.start()
    with patch("tercet.utils.models.linear.FEWEST_WEIGHTS", 2**30), Tracker("cpu") as tracker:
        task = step1.FineTuning(plan)
        task.step(1, np.arange(2))
        gc.collect()
        tracker.peak = 0  # the first step also makes the optimizer's state
        task.step(2, np.arange(2))
    task.close()
    assert peak(Load.of(plan)) / tracker.peak == approx(1, abs=0.2)


@pytest.fixture
def dry_run(sketch, data, capsys):
    model = sketch("8b")

    def report(stage, *extra, gpus=1, memory=80):
        start = {"model_name_or_path": model}
        if stage == "rlhf":
            start = {"actor_model_name_or_path": model, "reward_function": REWARD, "algorithm": "grpo"}
        tercet(stage, *extra, **start, data_path=data, dry_run=True, device_memory_gb=memory, num_gpus=gpus)
        return capsys.readouterr().out

    return report


def advice_in(report):
    return re.search("It should with: (.*)", report)[1].split()


@pytest.mark.parametrize(("gpus", "needed"), [(1, "--offload"), (8, "--zero_stage")])
def test_the_advised_flags_make_a_large_model_fit(dry_run, gpus, needed):
    report = dry_run("sft", gpus=gpus)
    assert "weights 15.0, optimizer 89.7" in report  # 8.03e9 parameters, at 2 and at 12 bytes
    assert needed in advice_in(report) and "does not fit" not in dry_run("sft", *advice_in(report), gpus=gpus)


def test_an_estimate_that_just_reaches_the_devices_size_does_not_fit(dry_run):
    needed = float(re.search(r"per GPU: ([\d.]+)", dry_run("sft", "--lora_dim", "16"))[1])
    assert "does not fit" in dry_run("sft", "--lora_dim", "16", memory=needed + 1)


LONG = ["--actor_lora_dim", "16", "--actor_gradient_checkpointing", "--max_answer_seq_len", "8192"]


@pytest.mark.slow
def test_the_cache_takes_what_is_free_and_needs_room_for_one_answer(dry_run):
    reports = [dry_run("rlhf", *LONG, memory=memory) for memory in (48, 80)]
    small, large = (float(re.search(r"generation ([\d.]+)", report)[1]) for report in reports)
    assert large > small + 10 and not any("does not fit" in report for report in reports)
    assert "per GPU: 42.2 of 48" in reports[0]  # all that is usable
    assert "does not fit" not in dry_run("rlhf", *LONG, "--num_generations", "128")


def test_on_the_plain_path_the_advice_is_fewer_answers_at_a_time(dry_run, monkeypatch):
    monkeypatch.setattr(verify, "SERVED_LAYERS", set())
    report = dry_run("rlhf", *LONG)
    advice = advice_in(report)
    assert advice[::2] == [
        "--per_device_generation_batch_size",
        "--generation_batches",
        "--per_device_training_batch_size",
    ]
    advised = dry_run("rlhf", *LONG, *advice)
    assert "does not fit" not in advised and re.search("Iterations: .*", advised)[0] in report


def test_without_a_price_on_kl_no_reference_is_held(dry_run):
    weights = [re.search(r"weights ([\d.]+)", dry_run("rlhf", "--kl_coef", price))[1] for price in ("0.1", "0")]
    assert weights == ["29.9", "15.0"]


@pytest.mark.slow
def test_grpo_on_an_8b_model_in_four_bits_fits_24_gb(sketch, data):
    given = {
        "actor_model_name_or_path": sketch("8b"),
        "data_path": data,
        "reward_function": REWARD,
        "eval_data_path": [],
    }
    argv = words(config="8b_4bit_grpo", dry_run=True, device_memory_gb=24e9 / 2**30, **given)
    plan = step3.make_plan(parse(RLHFFlags, argv, "rlhf"))
    assert plan.generation.answer_tokens == 4096 and advice.fits(Load.of(plan))
    assert peak(Load.of(plan)) / tracked_peak(plan) == approx(1, abs=0.2)
