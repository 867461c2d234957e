"""DeepSpeed-Chat's command lines and saved models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx

from tercet.training.stages import parse
from tercet.training.step1_supervised_finetuning.flags import SFTFlags
from tercet.training.step1_supervised_finetuning.prompt_eval import CompareFlags
from tercet.training.step2_dpo_finetuning.flags import DPOFlags
from tercet.training.step2_reward_model_finetuning.flags import RewardFlags, ScoreFlags
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.utils.errors import UserError
from tercet.utils.options.flags import ALWAYS_SO
from tests.support import (
    DEEPSPEED,
    EOS,
    ROOT,
    execute,
    free_port,
    metrics,
    read_rows,
    real_data,
    save_model,
    summary,
    tercet,
)

# Every flag of every program, each with a value other than Tercet's default.
ALL = """--data_path a b --data_split 2,4,4 --data_output_path c --num_train_epochs 2 --gradient_accumulation_steps 2
--lr_scheduler_type cosine_with_restarts --num_warmup_steps 3 --output_dir o --seed 1 --local_rank 0
--offload --dtype fp16
--only_optimize_lora --compute_fp32_loss --enable_tensorboard --tensorboard_path t --add_eot_token
--deepspeed --deepscale
--deepspeed_config d"""
ONE_MODEL = f"""{ALL} --model_name_or_path m --per_device_train_batch_size 3 --per_device_eval_batch_size 3
    --max_seq_len 9
--learning_rate 0.5 --weight_decay 0.1 --gradient_checkpointing --dropout 0.1 --zero_stage 3 --lora_dim 4
--lora_module_name decoder.layers. --lora_learning_rate 0.5"""
EACH = """--{0}_model_name_or_path m --{0}_learning_rate 0.5 --{0}_weight_decay 0.1 --{0}_zero_stage 3
    --{0}_gradient_checkpointing --{0}_dropout 0.1 --{0}_lora_dim 4 --{0}_lora_module_name x
    --{0}_lora_learning_rate 0.5"""
PROGRAMS = {
    SFTFlags: f"{ONE_MODEL} --sft_only_data_path s --eot_token e --print_loss",
    RewardFlags: f"{ONE_MODEL} --num_padding_at_beginning 1 --eval_interval 5 --eval_iters 100",
    DPOFlags: f"{ONE_MODEL} --print_loss --beta 0.5 --label_smoothing 0.1 --offload_reference_model",
    RLHFFlags: f"""{ALL} {EACH.format("actor")} {EACH.format("critic")} --num_padding_at_beginning 0
        --offload_reference_model
        --unsupervised_dataset_name u --unsupervised_dataset_config_name c --unsup_coef 27.8
        --preprocessing_num_workers 2
        --per_device_generation_batch_size 3 --per_device_training_batch_size 3 --generation_batches 2 --ppo_epochs 2
        --max_prompt_seq_len 9 --max_answer_seq_len 9 --offload_reward_model --enable_hybrid_engine
        --unpin_actor_parameters
        --release_inference_cache --inference_tp_size 2 --tp_gather_partition_size 4 --enable_ema --align_overflow
        --print_answers --print_answers_interval 2 --enable_test_mode --test_stop_step 5""",
    CompareFlags: """--model_name_or_path_baseline a --model_name_or_path_finetune b --num_beams 4 --num_beam_groups 2
        --num_return_sequences 2 --max_new_tokens 9 --language Japanese --add_eot_token""",
    ScoreFlags: "--model_name_or_path m --num_padding_at_beginning 1 --add_eot_token",
}
SOURCE = "".join(file.read_text() for folder in ("training", "utils") for file in (ROOT / folder).rglob("*.py"))


@pytest.mark.parametrize("kind", PROGRAMS, ids=lambda kind: kind.__name__)
def test_every_flag_is_accepted_and_either_used_or_explained(kind):
    flags = parse(kind, PROGRAMS[kind].split(), "program")
    for name, *values in map(str.split, PROGRAMS[kind].split("--")[1:]):
        value = getattr(flags, name)
        assert [str(it) for it in (value if isinstance(value, tuple) else [value])] == (values or ["True"])
        if name in ALWAYS_SO:
            assert sum(line.startswith(f"--{name} changes nothing") for line in flags.needless()) == 1
        elif name != "local_rank":  # which the launcher also puts into the environment
            assert f".{name}" in SOURCE or f".{name.removeprefix('actor_').removeprefix('critic_')}" in SOURCE


def test_the_remaining_flags():
    needed = ["--actor_model_name_or_path", "a", "--critic_model_name_or_path", "c", "--data_path", "d"]
    assert parse(RLHFFlags, [*needed, "--deepscale_config", "x"], "rlhf").deepspeed_config == "x"
    with pytest.raises(UserError, match="not supported.*--load_in_4bit"):  # noqa: RUF043
        parse(RLHFFlags, [*needed, "--enable_mixed_precision_lora"], "rlhf")
    models = ["--model_name_or_path_baseline", "a", "--model_name_or_path_finetune", "b"]
    assert parse(CompareFlags, [*models, "--top_k", "4", "--penalty_alpha", "0.6"], "compare").penalty_alpha == 0.6


@pytest.mark.slow
def test_its_command_lines_run_under_the_deepspeed_launcher(assets, tmp_path):
    opt = save_model(tmp_path / "opt", "opt", max_position_embeddings=2048)
    common = f"""--data_path {assets}/pairs.jsonl --data_split 2,4,4 --num_train_epochs 1
        --gradient_accumulation_steps 2
        --lr_scheduler_type cosine --num_warmup_steps 0 --seed 1234 --deepspeed --enable_tensorboard --add_eot_token"""
    one_model = f"""{common} --model_name_or_path {opt} --per_device_train_batch_size 4 --per_device_eval_batch_size 4
        --max_seq_len 512 --learning_rate 1e-3 --weight_decay 0.1 --dropout 0.0 --lora_dim 8
        --lora_module_name decoder.layers."""
    commands = {
        "step1_supervised_finetuning": f"{one_model} --zero_stage 3 --only_optimize_lora --gradient_checkpointing",
        "step2_reward_model_finetuning": f"{one_model} --zero_stage 0 --num_padding_at_beginning 1 --eval_interval 1",
        "step2_dpo_finetuning": f"{one_model} --zero_stage 2 --offload",
        "step3_rlhf_finetuning": f"""{common} --actor_model_name_or_path step1_supervised_finetuning
            --critic_model_name_or_path step2_reward_model_finetuning --num_padding_at_beginning 1
            --per_device_generation_batch_size 2 --per_device_training_batch_size 2 --generation_batches 1
            --ppo_epochs 1
            --max_answer_seq_len 16 --max_prompt_seq_len 256 --actor_learning_rate 9.65e-6 --critic_learning_rate 5e-6
            --enable_hybrid_engine --inference_tp_size 1 --actor_zero_stage 3 --critic_zero_stage 3 --actor_lora_dim 8
            --actor_lora_module_name decoder.layers. --actor_gradient_checkpointing --actor_dropout 0.0 --enable_ema
            --print_answers --enable_test_mode --test_stop_step 2""",
    }
    for step, line in commands.items():
        launcher = [*DEEPSPEED, "--num_gpus", 2, "--master_port", free_port()]
        folders = ["--tensorboard_path", f"board/{step}", "--output_dir", step]
        output = execute(*launcher, ROOT / "training" / step / "main.py", *line.split(), *folders, cwd=tmp_path)
        assert summary(tmp_path / step)["fast_path"] and list((tmp_path / "board" / step).glob("events*"))
    assert "--enable_hybrid_engine changes nothing" in output and ">>> " in output
    assert metrics(tmp_path / step, "step") == [1, 2] and (tmp_path / step / "actor_ema/model.safetensors").exists()


@pytest.fixture
def saved_by_deepspeed_chat(opt, tmp_path):
    def save(name, tensors):
        (folder := tmp_path / name).mkdir()
        config = json.loads((opt / "config.json").read_text()) | {"pad_token_id": 2}
        (folder / "config.json").write_text(json.dumps(config))
        for file in real_data("tokenizers/opt").iterdir():
            shutil.copy(file, folder)
        torch.save(tensors, folder / "pytorch_model.bin")
        return folder

    return save


@pytest.mark.parametrize("prefix", ["rwtransformer", "rwtranrsformer"])
@pytest.mark.slow
def test_its_saved_models_load_and_score_at_the_last_token(saved_by_deepspeed_chat, opt, train, capsys, prefix):
    model, head = transformers.AutoModelForCausalLM.from_pretrained(opt), torch.randn(1, 16)
    actor = saved_by_deepspeed_chat("actor", model.state_dict())
    body = {f"{prefix}.{name}": weight for name, weight in model.model.state_dict().items()}
    scorer = saved_by_deepspeed_chat("scorer", body | {"v_head.weight": head})
    tokenizer = transformers.AutoTokenizer.from_pretrained(opt)

    def expected(prompt, answer_ids):
        ids = [*tokenizer(f"Human: {prompt}\n\nAssistant:")["input_ids"], *answer_ids, 50260]
        return (model.model(torch.tensor([ids]))[0][0, -1] @ head[0]).item()

    tercet("score", model_name_or_path=scorer, add_eot_token=True, prompt="Q", answer="Hi.")
    assert float(capsys.readouterr().out.split("answer: ")[1].split()[0]) == approx(expected("Q", [12289, 4]), abs=1e-5)
    folder = train(
        "rlhf", actor_model_name_or_path=actor, critic_model_name_or_path=scorer, add_eot_token=True, max_steps=1
    )
    row = read_rows(folder / "rollouts.jsonl")[0]
    assert row["reward"] == approx(expected(row["prompt"], row["answer_ids"]), abs=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(folder / "actor")(f"Hi.{EOS}")["input_ids"] == [
        2,
        30086,
        4,
        50260,
    ]
    assert summary(train("reward", "again", model_name_or_path=scorer, eot_token=None, max_steps=1))["fast_path"]


def test_pickled_code_is_never_run(saved_by_deepspeed_chat, train, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = saved_by_deepspeed_chat("model", {"v_head.weight": Payload()})
    for stage in ("sft", "reward"):
        with pytest.raises(UserError):
            train(stage, model_name_or_path=folder)
    assert not (tmp_path / "ran").exists()


def test_remote_code_needs_the_flag(train, assets, tmp_path):
    folder = shutil.copytree(assets / "base", tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(UserError, match="--trust_remote_code"):
        train("sft", model_name_or_path=folder)
    assert not (tmp_path / "ran").exists()
