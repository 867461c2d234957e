"""Launchers, signals and failures, with real processes."""

import json
import signal
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tercet.utils.storage.shards import damage
from tests.support import DEEPSPEED, ROOT, environment, execute, free_port, metrics, spawn, stage_flags, summary, words

pytestmark = pytest.mark.slow

SFT = ROOT / "training/step1_supervised_finetuning/main.py"
TERCET = sys.executable, "-m", "tercet.training.cli"


def ranks_of(folder):
    return json.loads((folder / "run.json").read_text())["ranks"]


@pytest.mark.parametrize(("script", "ranks"), [("single_gpu", 1), ("single_node", 2)])
def test_the_launchers_run_all_three_stages_from_any_folder(script, ranks, assets, tmp_path):
    (folder := tmp_path / "a folder").mkdir()
    starts = {
        "reward": {"model_name_or_path": "sft"},
        "rlhf": {"actor_model_name_or_path": "sft", "critic_model_name_or_path": "reward"},
    }
    for stage in ("sft", "reward", "rlhf"):
        argv = words(
            stage, **stage_flags(stage, assets, output_dir=folder / stage, max_steps=1, **starts.get(stage, {}))
        )
        execute(ROOT / "scripts" / script / "run.sh", *argv, cwd=folder, env=environment(NUM_GPUS="2"))
        assert summary(folder / stage)["fast_path"] and ranks_of(folder / stage) == ranks


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc_per_node 2 --master_port",
        "accelerate launch --use_deepspeed --num_processes 2 --main_process_port",
    ],
)
def test_other_launchers(launcher, assets, tmp_path):
    execute(*launcher.split(), free_port(), SFT, *words(**stage_flags("sft", assets, output_dir=tmp_path)))
    assert ranks_of(tmp_path) == 2 and summary(tmp_path)["steps"] == 3


def test_run_starts_its_own_ranks(assets, tmp_path):
    flags = {
        "model_name_or_path": assets / "base",
        "data_path": assets / "pairs.jsonl",
        "max_steps": 1,
        "output_dir": tmp_path,
    }
    lengths = {"max_prompt_seq_len": 32, "max_answer_seq_len": 4}
    output = execute(*TERCET, *words("run", num_gpus=2, **flags, **lengths))
    assert [ranks_of(tmp_path / stage) for stage in ("sft", "reward", "rlhf")] == [2, 2, 2]
    assert output.count("Report: ") == 1


@contextmanager
def two_nodes(argv, folders):
    """Two processes that share nothing but a port, as on two nodes with no launcher to clean up after them."""
    shared = environment(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), LOCAL_RANK="0")
    nodes = [spawn(sys.executable, *argv, env=shared | {"RANK": str(rank)}, cwd=it) for rank, it in enumerate(folders)]
    try:
        yield nodes
    finally:
        for node in nodes:
            node.kill()
            node.communicate()


def endless(assets, folder):
    return words(SFT, **stage_flags("sft", assets, output_dir=folder, max_steps=None, num_train_epochs=10_000))


def wait_for_steps(folder, process):
    while not (folder / "metrics.jsonl").exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.1)


def test_a_signal_to_one_rank_saves_and_stops_all(assets, tmp_path):
    with two_nodes(endless(assets, tmp_path), [tmp_path] * 2) as nodes:
        wait_for_steps(tmp_path, nodes[0])
        nodes[1].send_signal(signal.SIGUSR1)
        assert [node.wait(120) for node in nodes] == [128 + signal.SIGUSR1] * 2
    assert (tmp_path / f"checkpoints/step-{metrics(tmp_path, 'step')[-1]}/state.json").exists()


def test_ranks_save_and_stop_when_their_launcher_is_terminated(assets, tmp_path):
    with spawn(*DEEPSPEED, "--num_gpus", 2, "--master_port", free_port(), *endless(assets, tmp_path)) as launcher:
        wait_for_steps(tmp_path, launcher)
        children = psutil.Process(launcher.pid).children(recursive=True)
        try:
            launcher.terminate()
            assert "Stopped, and saved" in launcher.communicate(timeout=120)[0]
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def test_a_rank_that_is_stuck_exits_when_another_fails(assets, tmp_path):
    """Rank 0 stands for one in a collective that would never return, as NCCL's may not."""
    program = """
import os, time
from tercet.training.cli import main
from tercet.training.step1_supervised_finetuning.train import FineTuning
FineTuning.step = lambda *_: time.sleep(3600) if os.environ["RANK"] == "0" else __import__("torch").empty(2**50)
main()
"""
    with two_nodes(
        ["-c", program, *words("sft", **stage_flags("sft", assets, output_dir=tmp_path))], [tmp_path] * 2
    ) as nodes:
        cause = nodes[1].communicate(timeout=300)[0]
        assert "rank 1 has stopped" in nodes[0].communicate(timeout=60)[0]
        assert [node.returncode for node in nodes] == [1, 1]
    assert "error on rank 1: out of memory" in cause and "--max_tokens_per_batch" in cause


def test_a_rank_that_stalls_is_named_and_ends_the_run(assets, tmp_path):
    program = """
import os, time
from tercet.training.cli import main
from tercet.training.step1_supervised_finetuning.train import FineTuning
if os.environ["RANK"] == "1":
    FineTuning.step = lambda *_: time.sleep(3600)
main()
"""
    argv = words("sft", **stage_flags("sft", assets, output_dir=tmp_path, stall_minutes=0.3))
    with two_nodes(["-c", program, *argv], [tmp_path] * 2) as nodes:
        log = nodes[0].communicate(timeout=300)[0]
        assert [node.wait(60) for node in nodes] == [1, 1]
    assert "rank 1 has kept the others waiting" in log and "rank 1 has stalled" in log and "--stall_minutes" in log


def test_a_reward_function_that_fails_on_one_rank_saves_on_all(assets, tmp_path):
    code = "import os\ndef reward(completions, trainer_state, **_):\n"
    code += "    return [1 / (os.environ['RANK'] == '0' or trainer_state.global_step < 2)] * len(completions)\n"
    (tmp_path / "reward.py").write_text(code)
    flags = {"reward_function": f"{tmp_path}/reward.py:reward", "zero_stage": 3, "num_gpus": 2}
    log = execute(*TERCET, *words("rlhf", **stage_flags("rlhf", assets, output_dir=tmp_path, **flags)), status=2)
    assert "ZeroDivisionError" in log and damage(tmp_path / "checkpoints/step-1") is None


def test_when_its_own_launcher_is_killed_the_status_says_so_and_the_ranks_save(assets, tmp_path):
    with spawn(sys.executable, *endless(assets, tmp_path), "--num_gpus", 2) as launcher:
        wait_for_steps(tmp_path, launcher)
        launcher.kill()
        assert "Stopped, and saved" in launcher.communicate(timeout=120)[0] and launcher.returncode == -signal.SIGKILL


def test_an_output_folder_that_is_not_shared_is_refused(assets, tmp_path):
    disks = [tmp_path / "a", tmp_path / "b"]
    for disk in disks:
        disk.mkdir()
    program = "from tercet.utils.run import output; output.SECONDS_TO_APPEAR = 1\n"
    program += "from tercet.training.cli import main; main()"
    with two_nodes(["-c", program, *words("sft", **stage_flags("sft", assets, output_dir="out"))], disks) as nodes:
        assert all("Rank 1 does not see" in node.communicate(timeout=300)[0] for node in nodes)
        assert [node.returncode for node in nodes] == [2, 2]


def test_sigkill_loses_nothing():
    assert execute(sys.executable, ROOT / "tests/cluster/kill_check.py", "--kills", 3).count("bit-identical") == 4
