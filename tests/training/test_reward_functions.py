"""Users' functions as TRL calls them, also when they misbehave, and how rewards become advantages."""

import signal
import sys
from textwrap import dedent

import numpy as np
import pytest
from pytest import approx

from tercet.training.step3_rlhf_finetuning import time_limit
from tercet.utils.errors import StoppedError, UserError
from tercet.utils.options.stored import read_state
from tests.support import metrics, read_rows, summary, write_rows


@pytest.fixture
def optimise(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(code, name="out", functions=("reward",), **flags):
        (file := tmp_path / f"{name}.py").write_text(dedent(code))
        own = {"critic_model_name_or_path": None, "algorithm": "grpo", "eval_fraction": 0}
        return train("rlhf", name, reward_function=[f"{file}:{it}" for it in functions], **own | flags)

    return run


def test_log_metric_log_extra_and_the_trainers_state(optimise):
    code = """
        import numpy as np
        class Reward:
            def __call__(self, completions, log_metric, log_extra, trainer_state, **_):
                for value in (0, 2 * trainer_state.global_step / trainer_state.max_steps):
                    log_metric("progress", value)
                log_extra("letters", np.array([len(text) for text in completions]))
                return np.arange(len(completions))
        reward = Reward()
    """
    folder = optimise(code)
    assert metrics(folder, "logged/progress") == approx([1 / 3, 2 / 3, 1])
    assert all(row["letters"] == len(row["answer"]) for row in read_rows(folder / "rollouts.jsonl"))


def test_async_functions_share_one_loop_and_run_side_by_side(optimise):
    code = """
        import asyncio, builtins
        loops, met = vars(builtins).setdefault("_shared_by_both", (set(), asyncio.Barrier(2)))
        async def first(completions, trainer_state, **_):
            loops.add(asyncio.get_running_loop())
            if trainer_state.global_step:
                await met.wait()
            return [len(loops)] * len(completions)
        second = first
    """
    assert metrics(optimise(code, functions=("first", "second"), reward_timeout=20), "reward") == [2, 2, 2]


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo"])
def test_answers_that_get_only_none_are_left_out(optimise, algorithm, capsys):
    code = """
        def reward(completions, trainer_state, **_):
            return [None if trainer_state.global_step == 2 or at % 3 == 0 else 7 for at in range(len(completions))]
    """
    flags = {"missing_eos_penalty": 0, "kl_coef": 0, "critic_warmup_steps": 0, "eval_fraction": 0.15}
    folder = optimise(code, algorithm=algorithm, num_generations=3, eval_num_generations=1, **flags)
    assert metrics(folder, "unscored") == [8, 24, 8] and metrics(folder, "grad_norm") == [0, 0, 0]
    assert summary(folder)["after"]["reward"] == 7 and "which are left out" in capsys.readouterr().err
    assert (
        summary(folder)["verdict"]["ties"] == summary(folder)["after"]["answers"] - summary(folder)["after"]["unscored"]
    )


def test_a_function_that_applies_to_no_held_out_row_gives_no_verdict(optimise, tmp_path):
    code = "def reward(prompts, **_):\n    return [None if it == 'Held out?' else 1 for it in prompts]"
    folder = optimise(code, eval_data_path=write_rows(tmp_path / "held_out.jsonl", [{"prompt": "Held out?"}]))
    warning, finding = summary(folder)["verdict"]["text"][:2]
    assert "gave None for every answer" in warning and "no verdict" in finding


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("def", "sys.exit()", "SystemExit"),
        ("async def", "sys.exit(0)", r"sys.exit\(0\)"),
        ("def", "return dict(enumerate(completions))", "returned a dict"),
        ("def", "return 1.0", "returned a float"),
        ("def", "log_extra('x', [1]); return [0] * len(completions)", "log_extra 1 'x'"),
        ("def", "time.sleep(60)", r"out.py:reward did not return in 0.5 s \(--reward_timeout\)"),
        ("async def", "await asyncio.sleep(60)", "did not return"),
        ("def", "re.match('(a+)+b', 'a' * 64)", "did not return"),
    ],
)
def test_a_misbehaving_function_is_named_and_the_run_is_saved(optimise, tmp_path, kind, body, message):
    code = f"""
        import asyncio, re, sys, time
        {kind} reward(completions, trainer_state, log_extra, **_):
            if trainer_state.global_step < 2:
                return [len(text) for text in completions]
            {body}
    """
    with pytest.raises(UserError, match=message):
        optimise(code, reward_timeout=0.5 if "not return" in message else 60)
    assert (tmp_path / "out/checkpoints/step-1/state.json").exists()


def test_an_exit_on_import_is_refused(optimise):
    with pytest.raises(UserError, match=r"Importing .* failed: SystemExit"):
        optimise("raise SystemExit")


def test_a_function_that_hangs_is_named_and_yields_to_sigterm(optimise, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(time_limit, "SECONDS_UNTIL_NAMED", 0.3)
    monkeypatch.setattr(time_limit, "SECONDS_AFTER_A_STOP", 0.6)
    code = """
        import os, signal, time
        def reward(completions, trainer_state, **_):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which only the main thread may do
            while trainer_state.global_step == 2:
                try:
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(60)
                except Exception:
                    pass
            return [0] * len(completions)
    """
    with pytest.raises(StoppedError, match=r"out\.py:reward") as stop:
        optimise(code)
    assert stop.value.status == 128 + signal.SIGTERM and "out.py:reward has been running" in capfd.readouterr().err
    assert (tmp_path / "out/checkpoints/step-1/state.json").exists()


@pytest.mark.parametrize("outlier", [-1000, 1000])
def test_one_outlier_does_not_flatten_the_run(optimise, outlier):
    code = """
        def reward(completions, trainer_state, **_):
            rewards = [index % 4 / 3 for index in range(len(completions))]
            return [{}, *rewards[1:]] if trainer_state.global_step == 1 else rewards
    """
    spread = metrics(optimise(code.format(outlier), algorithm="rloo"), "reward_spread")
    assert spread[1:] == approx([1, 1], abs=0.05)


TIED = "def reward(completions, **_):\n    return [0] * len(completions)"


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo"])
@pytest.mark.slow
def test_a_penalty_acts_in_proportion_to_its_size(optimise, algorithm):
    flags = {"algorithm": algorithm, "num_generations": 4, "max_steps": 1, "critic_warmup_steps": 0}
    small, large = (
        metrics(optimise(TIED, f"p{it}", missing_eos_penalty=it / 100, **flags), "grad_norm") for it in (1, 100)
    )
    assert large[0] == approx(100 * small[0], rel=0.01) and small[0] > 0


def test_grpo_trades_a_penalty_against_the_reward_as_rloo_does(optimise):
    """Each answer's reward just makes up for its penalty, in groups whose rewards differ little."""
    code = """
        import numpy as np
        def reward(completion_ids, **_):
            cut = np.array([ids[-1] not in (0, 400) for ids in completion_ids])
            return cut + np.arange(len(cut)) // 4
    """
    flags = {"max_steps": 1, "kl_coef": 0}
    free = optimise(code, "free", missing_eos_penalty=0, **flags)
    rewards = read_state(free / "checkpoints/step-1")["task"]["moments"]["latest"]
    for algorithm, left in (("rloo", 1e-3), ("grpo", 0.15)):
        paid = optimise(code, algorithm, algorithm=algorithm, missing_eos_penalty=1 / np.std(rewards), **flags)
        assert metrics(paid, "grad_norm")[0] < left * metrics(free, "grad_norm")[0]


def test_the_actors_warm_up_starts_with_its_first_update(optimise):
    flags = {"critic_warmup_steps": 2, "num_warmup_steps": 2, "max_steps": 6, "lr_scheduler_type": "linear"}
    assert metrics(optimise(TIED, algorithm="ppo", **flags), "learning_rate") == approx([0, 0, 5e-4, 1e-3, 1e-3, 5e-4])


def test_a_saved_critic_is_no_reward(train, assets):
    critic = train("rlhf", "first", max_steps=1) / "critic"
    with pytest.raises(UserError, match="is a critic that step 3 saved"):
        train("rlhf", critic_model_name_or_path=critic)
    assert summary(train("rlhf", critic_model_name_or_path=critic, reward_model_name_or_path=assets / "reward"))
