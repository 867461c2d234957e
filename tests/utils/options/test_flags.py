import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tercet.training.cli import COMMANDS
from tercet.training.pipeline import read_stages
from tercet.training.stages import parse
from tercet.training.step1_supervised_finetuning.flags import SFTFlags
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.utils.errors import UserError
from tercet.utils.options.recipe import BUNDLED, read_recipe
from tests.support import execute

NEEDED = ["--model_name_or_path", "m", "--data_path", "d"]


def from_yaml(tmp_path, text, *argv):
    (tmp_path / "recipe.yaml").write_bytes(text.encode())
    return parse(SFTFlags, ["--config", str(tmp_path / "recipe.yaml"), *argv], "sft")


def test_the_command_line_wins_over_a_section_and_that_over_the_top(tmp_path, capsys):
    text = "seed: 1\nmax_steps: 1\nlora_dim: 1\noffload: true\nkl_coef: 1\nsft:\n  max_steps: 2\n  lora_dim: 2\n"
    flags = from_yaml(tmp_path, text, *NEEDED, "--lora_dim=3", "--offload", "false")
    assert (flags.seed, flags.max_steps, flags.lora_dim, flags.offload) == (1, 2, 3, False)
    assert "Skipping the recipe's kl_coef" in capsys.readouterr().err


def test_yaml_as_people_write_it(tmp_path):
    lines = [
        "\ufeffModel-Name-Or-Path: 007",
        "data_path: [a b.jsonl, no]",
        "learning_rate: 1e-5",
        "data_split: [2, 4, 4]",
        "add_eot_token: Yes",
        "max_steps:",
        "columns: {prompt: Q, answer: A}",
    ]
    flags = from_yaml(tmp_path, "\r\n".join(lines))
    assert (flags.model_name_or_path, flags.data_path, flags.learning_rate) == ("007", ("a b.jsonl", "no"), 1e-5)
    assert (flags.share, flags.add_eot_token, flags.max_steps) == ((0, 0.2), True, None)
    assert flags.column_names == {"prompt": "Q", "answer": "A"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat3: 1", "Did you mean --learning_rate"),
        ("kl_coeff: 1", "Unknown flag --kl_coeff"),
        ("sft: {kl_coef: 1}", "Unknown flag --kl_coef"),
        ("learnig_rate: 1\nsft: {seed: 1}", "Did you mean --learning_rate"),
        ("sft: {learnig_rate: 1}", "Did you mean --learning_rate"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed: [1", "not valid YAML"),
        ("- seed", "flag: value"),
        ("step1:\n  seed: 1", "only sections"),
        ("offload: maybe", "is a switch"),
        ("learning_rate: -1", "--learning_rate must be 0 or more"),
        ("learning_rate: nan", "--learning_rate must be"),
        ("eval_fraction: 1", "below 1"),
        ("data_split: 1,2", "three shares"),
        ("data_split: 0,5,5", "gives step 1 no rows"),
        ("columns: question=Q", "ROLE=NAME"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        from_yaml(tmp_path, text, *NEEDED)


def test_prefixes_work_as_in_argparse():
    assert parse(SFTFlags, [*NEEDED, "--gradient_acc", "4"], "sft").gradient_accumulation_steps == 4
    with pytest.raises(UserError, match="--gradient_accumulation_steps or --gradient_checkpointing"):
        parse(SFTFlags, [*NEEDED, "--gradient", "4"], "sft")


@pytest.mark.parametrize("recipe", sorted(BUNDLED.glob("*.yaml")), ids=lambda path: path.stem)
def test_bundled_recipes_parse(recipe):
    if "actor_model_name_or_path" in read_recipe(recipe.stem).shared:
        assert parse(RLHFFlags, ["--config", str(recipe), "--data_path", "rows"], "rlhf").may_have_rewards != (
            recipe.stem == "distill"
        )
    else:
        assert read_stages([recipe.stem]).rlhf.actor_model_name_or_path == "output/sft"


def test_step_3_inherits_how_models_are_held_but_not_how_fast_they_learn():
    shared = "--lora_dim 16 --zero_stage 3 --gradient_checkpointing --lora_module_name q --dropout 0.1"
    rlhf = read_stages([*NEEDED, *shared.split(), "--learning_rate", "1", "--lora_learning_rate", "1"]).rlhf
    for options in map(rlhf.model_options, ("actor_", "critic_")):
        assert (options.lora_dim, options.zero_stage, options.lora_module_name) == (16, 3, "q")
        assert options.gradient_checkpointing and options.dropout == 0
        assert options.learning_rate is None and options.lora_learning_rate < 1e-3
    own = "--critic_lora_dim 0 --actor_gradient_checkpointing false --rlhf.zero_stage 2"
    rlhf = read_stages([*NEEDED, *own.split(), *shared.split()]).rlhf
    assert (rlhf.actor_lora_dim, rlhf.critic_lora_dim, rlhf.critic_zero_stage) == (16, 0, 2)
    assert rlhf.critic_gradient_checkpointing and not rlhf.actor_gradient_checkpointing


@pytest.mark.parametrize("section", ["", "reward: {seed: 3}"])
def test_a_recipe_for_run_gives_each_stage_the_same_flags_under_config(tmp_path, monkeypatch, section):
    monkeypatch.chdir(tmp_path)
    Path("output/sft").mkdir(parents=True)
    Path("output/sft/config.json").touch()
    lines = "model_name_or_path: m, from_scratch: true, data_path: d, lora_dim: 4, kl_coef: 1, learning_rate: 0.5"
    lines += ", per_device_train_batch_size: 3, per_device_training_batch_size: 5, actor_learning_r: 0.1"
    Path("recipe.yaml").write_text("\n".join([*lines.split(", "), section]))
    stages = read_stages(["recipe.yaml"])
    for expected, argv in (
        (stages.sft, []),
        (stages.reward, ["--model_name_or_path", "output/sft"]),
        (stages.rlhf, []),
    ):
        found = parse(type(expected), ["--config", "recipe.yaml", *argv], "stage")
        assert replace(found, config=None, output_dir=found.folder) == expected
    with pytest.raises(UserError, match="other/sft holds no model"):
        parse(RLHFFlags, ["--config", "recipe.yaml", "--output_dir", "other/rlhf"], "rlhf")


def test_template_settings_in_a_recipe_keep_their_types(tmp_path):
    flags = from_yaml(
        tmp_path, "chat_template_kwargs: {enable_thinking: False, effort: low, budget: 8, id: '7'}", *NEEDED
    )
    assert flags.template_kwargs == {"enable_thinking": False, "effort": "low", "budget": 8, "id": "7"}


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{at + 1}: &a{at + 1} [*a{at}, *a{at}, *a{at}]\n" for at in range(40)),
        "chat_template_kwargs: &loop {a: *loop}",
    ],
    ids=["bomb", "loop"],
)
def test_aliases_that_stand_for_too_much_are_refused(tmp_path, text):
    with pytest.raises(UserError, match="aliases"):
        from_yaml(tmp_path, text, *NEEDED)


def test_help_needs_no_torch():
    program = f"""
import contextlib, sys
from tercet.training.cli import dispatch
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        dispatch([command, "--help"])
assert not {{"torch", "transformers", "datasets"}} & set(sys.modules)
"""
    assert execute(sys.executable, "-c", program).count("usage: tercet") == len(COMMANDS)


@pytest.mark.parametrize(
    "argv", [["sft", *NEEDED, "--nonsense"], ["sft"], ["sft", *NEEDED, "--seed", "x"], ["nonsense"]]
)
def test_a_mistake_exits_with_status_2_and_no_traceback(argv):
    assert "Traceback" not in execute(sys.executable, "-m", "tercet.training.cli", *argv, status=2)
