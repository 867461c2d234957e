"""The predicted training passes of Tercet and TRL, for an 8B model in full with gradient checkpointing.

    scripts/null_gpu.sh --memory_gib 2000 python -m tests.nullgpu.versus_trl HH_FILE [--json FILE]

Both sides' own trainers run. What is priced is an update's forward and backward passes, a reference's included.
Generation, the optimizer and communication are left out, and so is the card's memory limit, under which neither
side could train this model on one GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface, flash_attention_mask

from scripts.bench import ours, peers, trl_side, workload
from scripts.bench.workload import EOS, GROUP, PAD, Workload
from tercet.utils.engine.runner import Runner
from tercet.utils.engine.trainer import Trainer
from tercet.utils.models import attention
from tests.nullgpu import decoding, hollow, known_values, meter, passes, shapes, values
from tests.nullgpu.patching import around

MODEL = "Llama-3.1-8B"
TOKENS = workload.SHAPES["small"].actor["vocab_size"]  # that the rows use. The model keeps its own vocabulary.
SIDES = ("tercet", "trl", "trl_with_liger")
PROMPT, ANSWER = 96, 4000  # in a row of full length
# For each case: the benchmark's function, and the micro-batch sizes that TRL tries. None is the whole update.
CASES = {
    "sft_real": ("sft", [None]),
    "sft_full": ("sft", [2]),
    "dpo_real": ("dpo", [None, 8, 4]),
    "dpo_full": ("dpo", [1]),
    "grpo_real": ("grpo", [8, 2, 1]),
    "grpo_full": ("grpo", [2]),
}


def workload_of(case, folder, hh_file):
    task, kind = case.split("_")
    if kind == "full":
        lengths = [(PROMPT, ANSWER, ANSWER)] * {"sft": 4, "dpo": 2, "grpo": GROUP}[task]
    elif task == "grpo":
        answers = np.random.default_rng(0).lognormal(np.log(1000), 0.7, 2 * GROUP).clip(2, ANSWER)
        lengths = [(300, int(answer), 1) for answer in answers]
    else:
        lengths = workload.real_lengths(hh_file, 64 if task == "sft" else 32)
    examples = workload.examples("small", lengths)
    if task == "grpo":
        examples = [{**it, "prompt": examples[at - at % GROUP]["prompt"]} for at, it in enumerate(examples)]
    return Workload(str(folder), len(examples), len(examples), 1, examples, 0, answer_limit=ANSWER, recomputes=True)


def price(costs, priced_methods):
    """Returns a function that runs a side, and gives the costs of these methods in that run."""
    total = [meter.Costs()]
    for owner, name in priced_methods:

        @around(owner, name)
        def recorded(method, *args, **kwargs):
            with costs.recording() as own:
                found = method(*args, **kwargs)
            total[0].add(own)
            return found

    def run(side, work):
        total[0] = meter.Costs()
        list(side(work))
        return {"seconds": total[0].total, "cost_seconds": dict(total[0].seconds.most_common())}

    return run


def tercet_side(costs, works):
    values.install()
    passes.MOST_THAT_RUN = sys.maxsize
    passes.install(costs)
    decoding.install(costs, None)
    run = price(costs, [(Trainer, "accumulate"), (Runner, "map_own")])
    with hollow.install():
        return {case: run(getattr(ours, CASES[case][0]), work) for case, work in works.items()}


def trl(costs, works, with_liger):
    """SFT is padding-free. Attention is FlashAttention 2 on the real tokens, as with `flash_attention_2`."""
    transformers.AttentionInterface.register("unpadded", lambda *args, **kwargs: _flash(costs, *args, **kwargs))
    AttentionMaskInterface.register("unpadded", flash_attention_mask)
    trl_side._policy, trl_side._with_forced_lengths = _without_weights, _with_given_answers
    if with_liger:
        sys.path.insert(0, str(peers.liger_folder()))
        around(trl_side, "_settings")(lambda settings, work: settings(work) | {"use_liger_kernel": True})
    run, found = price(costs, [(transformers.Trainer, "training_step")]), {}
    with known_values.install():
        for case, work in works.items():
            task, sizes = CASES[case]
            side = trl_side.sft_padding_free if task == "sft" else getattr(trl_side, task)
            ways = [run(side, replace(work, micro_batch=size)) | {"micro_batch": size} for size in sizes]
            found[case] = min(ways, key=lambda way: way["seconds"])
    return found


def _without_weights(work):
    config = transformers.AutoConfig.from_pretrained(work.actor)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.set_attn_implementation("unpadded")
    return model.to_empty(device="cuda")


def _with_given_answers(policy, work):
    def generate(input_ids, **_):
        answers = [[*example["chosen"], EOS] for example in work.examples]
        return torch.cat([input_ids, workload.padded(answers, max(map(len, answers)))], 1)

    policy.generate = generate
    return policy


def _flash(costs, _module, query, key, value, mask, scaling, position_ids, **_):
    rows, _, width, _ = query.shape
    query, key, value = (it.transpose(1, 2).flatten(0, 1) for it in (query, key, value))
    if mask is None:
        starts = np.flatnonzero(np.array(position_ids.expand(rows, -1).tolist()) == 0)
        lengths = np.diff([*starts, rows * width]).tolist()
    else:
        real, lengths = mask.flatten().nonzero().squeeze(1), mask.sum(1).tolist()
        query, key, value = (it.index_select(0, real) for it in (query, key, value))
    offsets = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device="cuda")
    costs.note_lengths(offsets, lengths, lengths)
    output = attention.flash(query, key, value, (offsets, offsets), (max(lengths),) * 2, attention.Layer((), scaling))[
        0
    ]
    if mask is not None:
        output = output.new_zeros(rows * width, *output.shape[1:]).index_copy_(0, real, output)
    return output.unflatten(0, (rows, width)), None


def run_side(side, options):
    meter.without_cudnn()
    with tempfile.TemporaryDirectory() as folder:
        layers = {"num_hidden_layers": options.layers} if options.layers else {}
        shapes.write(MODEL, Path(folder, "actor"), workload.tokenizer(TOKENS), pad_token_id=PAD, **layers)
        works = {case: workload_of(case, folder, options.hh_file) for case in options.cases}
        costs = meter.Meter()
        return tercet_side(costs, works) if side == "tercet" else trl(costs, works, side == "trl_with_liger")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hh_file", type=Path, help="Anthropic's HH dialogues, whose lengths the real cases take")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print("\n" + json.dumps(run_side(options.side, options)))
        return
    found = {}
    for side in SIDES:  # each in a process of its own, since Liger changes transformers' classes
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side]
        found[side] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    print("Predicted seconds, and the time over Tercet's:")
    for case in options.cases:
        seconds = {side: found[side][case]["seconds"] for side in SIDES}
        print(f"{case:<10}", *(f"  {side} {it:.3f} ({it / seconds['tercet']:.2f})" for side, it in seconds.items()))
    if options.json:
        options.json.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    main()
