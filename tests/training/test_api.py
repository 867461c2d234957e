"""Tercet from Python."""

import signal
import sys
from functools import partial
from pathlib import Path

import datasets
import jedi
import pandas
import pytest
from jupyter_client.manager import start_new_kernel

import tercet
from tercet.utils.options.stored import policy_in
from tests.support import ROOT, environment, execute, read_rows, same_weights, stage_flags, stop_at
from tests.training import rewards


def test_rows_and_functions_give_the_commands_run_and_resume(train, assets, tmp_path):
    expected = train("rlhf", critic_model_name_or_path=None, reward_function=f"{rewards.__file__}:letter")
    rows, before = read_rows(assets / "pairs.jsonl"), signal.getsignal(signal.SIGINT)
    flags = stage_flags("rlhf", assets, critic_model_name_or_path=None, output_dir=tmp_path / "python")
    with stop_at(1), pytest.raises(tercet.StoppedError):
        tercet.rlhf(**flags | {"data_path": rows, "reward_function": rewards.letter})
    with pytest.raises(tercet.UserError, match="code of reward"):
        tercet.rlhf(**flags | {"data_path": rows, "reward_function": [lambda completions: [0] * len(completions)]})
    result = tercet.rlhf(**flags | {"data_path": datasets.Dataset.from_list(rows), "reward_function": [rewards.letter]})
    assert same_weights(result.path, expected) and result.summary["steps"] == 3
    assert signal.getsignal(signal.SIGINT) is before


def test_mistakes_raise(assets):
    flags = stage_flags("rlhf", assets)
    cases = {
        "Did you mean --max_steps": {"max_stepz": 1},
        "max_steps.*many": {"max_steps": "many"},
        "seed cannot be a dict": {"seed": {}},
        "Put them in a file": {"num_gpus": 2, "reward_function": rewards.letter},
    }
    for message, wrong in cases.items():
        with pytest.raises(tercet.UserError, match=message):
            tercet.rlhf(**flags | wrong)
    with pytest.raises(tercet.UserError, match="model_name_or_path"):
        tercet.sft(data_path="rows.jsonl")


@pytest.mark.slow
def test_run_with_dpo_then_generate_and_evaluate(assets, tmp_path):
    rows = [
        {"Q": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in read_rows(assets / "pairs.jsonl")
    ]
    data = {"data_path": rows, "columns": {"prompt": "Q", "chosen": "good", "rejected": "bad"}}
    flags = {
        "model_name_or_path": assets / "base",
        "output_dir": tmp_path / "out",
        "max_steps": 2,
        "add_eot_token": True,
    }
    assert tercet.run(algorithm="dpo", dry_run=True, **data, **flags).summary == {}
    run = tercet.run(algorithm="dpo", dpo={"max_steps": 3}, **data, **flags)
    assert [(name, it["steps"]) for name, it in run.summary["stages"].items()] == [("sft", 2), ("dpo", 3)]
    assert run.summary["stage"] == "dpo" and "Direct preference" in (run.path / "report.html").read_text()

    answers = tercet.generate(model_name_or_path=run.path, output_path=tmp_path / "a.jsonl", max_new_tokens=2, **data)
    assert answers.summary["lines"] == len(read_rows(answers.path)) == len(rows)
    judged = {"reward_function": rewards.letter, "output_dir": tmp_path / "judged", "max_answer_seq_len": 2}
    found = tercet.evaluate(model_name_or_path=[run.path / "dpo", run.path], **judged, **data).summary
    assert found["verdict"]["ties"] == found["prompts"]


@pytest.mark.slow
def test_importing_loads_no_torch_and_an_editor_completes_flags():
    execute(sys.executable, "-c", "import sys, tercet; assert not {'torch', 'transformers'} & sys.modules.keys()")
    project = jedi.Project(ROOT / ".editable")
    names = [it.name for it in jedi.Script("import tercet\ntercet.rlhf(kl_", project=project).complete()]
    assert {"kl_coef=", "kl_target="} <= set(names)


@pytest.mark.slow
def test_a_type_checker_knows_the_flags(tmp_path):
    calls = [
        "sft(data_path=[{'a': 1}], lora_dim=4)",
        "rlhf(reward_function=len, algorithm='dapo')",
        "sft(lora_dim='4')",
    ]
    (tmp_path / "use.py").write_text("import tercet\n" + "".join(f"tercet.{it}\n" for it in calls))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    assert [it.split(":")[1] for it in execute(*command, status=1, cwd=ROOT).splitlines() if "error:" in it] == ["4"]


@pytest.mark.slow
def test_in_a_jupyter_kernel(assets, tmp_path):
    def flags(stage, **more):
        given = stage_flags(stage, assets, output_dir=stage, **more)
        return {name: str(it) if isinstance(it, Path) else it for name, it in given.items()}

    cells = [
        "import tercet\nasync def length(completions):\n    return [len(it) for it in completions]",
        f"assert tercet.sft(**{flags('sft')}).summary['steps'] == 3",
        f"assert 'reward/length' in tercet.rlhf(**{flags('rlhf')}, reward_function=length).summary['after']",
        "tercet.sft()",
        f"assert tercet.reward(**{flags('reward', num_gpus=2)}).summary['steps'] == 3",
    ]
    manager, client = start_new_kernel(cwd=tmp_path, env=environment())
    try:
        replies = [client.execute_interactive(it, timeout=300, stop_on_error=False)["content"] for it in cells]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [it.get("ename") for it in replies] == [None, None, None, "UserError", None]


def test_a_changed_function_is_never_given_an_earlier_result(assets, tmp_path):
    rows = pandas.DataFrame({"prompt": ["a", "b", "c"], "mixed": [1, "x", None]}).iloc[1:]
    flags = {"model_name_or_path": assets / "base", "data_path": rows, "output_dir": tmp_path, "max_answer_seq_len": 2}
    flags["stop_strings"] = ["---", "###"]

    def worth(completions, value, mixed, **columns):
        assert "__index_level_0__" not in columns and set(mixed) <= {"x", None}
        return [value] * len(completions)

    tercet.evaluate(reward_function=partial(worth, value=2), **flags)
    with pytest.raises(tercet.UserError, match="another evaluation"):
        tercet.evaluate(reward_function=partial(worth, value=7), **flags)
    found = tercet.evaluate(reward_function=partial(worth, value=7), overwrite=True, **flags)
    assert found.summary["models"][0]["figures"]["reward"] == 7


@pytest.mark.slow
def test_a_folder_stands_for_the_method_that_was_asked_for_last(assets, tmp_path):
    flags = {"model_name_or_path": assets / "base", "data_path": assets / "pairs.jsonl", "max_steps": 1}
    step_3 = {"reward_function": rewards.letter, "max_answer_seq_len": 2}
    for own, model in ((step_3, "rlhf/actor"), ({"algorithm": "dpo"}, "dpo"), (step_3, "rlhf/actor")):
        result = tercet.run(output_dir=tmp_path, **flags, **own)
        assert list(result.summary["stages"]) == ["sft", model.partition("/")[0]]
        assert policy_in(str(tmp_path)) == str(tmp_path / model)
