"""What the ranks are started with. A small program stands in for each, so these are quick."""

import json
import signal
import time

import pytest

from tests.support import ROOT, environment, execute, spawn

ODD = ["--eot_token", "<|end|>", "--chat_template", '{"a": "b c"} $HOME `id` %n %h \'\n\\', "--data_path", "*.jsonl"]
# Python imports this as it starts. In a rank, it reports and exits in place of Tercet.
STAND_IN = """
import json, os, signal, sys, time
if "TERCET_LAUNCHER" in os.environ:
    stop = []
    signal.signal(signal.SIGUSR1, lambda number, _: stop.append(number))
    with open(f"rank-{os.environ['RANK']}.partial", "w") as report:
        json.dump({"argv": sys.orig_argv[4:], **os.environ}, report)
    os.rename(report.name, report.name.replace("partial", "json"))
    if os.environ.get("TERCET_DIES") == os.environ["RANK"]:
        os.kill(os.getpid(), signal.SIGKILL)
    while "TERCET_WAITS" in os.environ and not stop:
        time.sleep(0.05)
    os._exit(128 + stop[0] if stop else 0)
"""


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN)
    (folder := tmp_path / "a $folder").mkdir()

    def run(script, *argv, wait=True, status=0, **variables):
        env = environment(**variables)
        command = [ROOT / "scripts" / script / "run.sh", "sft", "--model_name_or_path", "m", *ODD, *argv]
        options = {"cwd": folder, "env": env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{tmp_path}"}}
        return execute(*command, status=status, **options) if wait else spawn(*command, **options)

    run.reports = lambda: [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*.json"))]
    run.folder = folder
    return run


def places(reports):
    return [(int(it["RANK"]), int(it["LOCAL_RANK"]), int(it["WORLD_SIZE"])) for it in reports]


def test_one_node_keeps_its_visible_devices_and_takes_a_free_port(launch):
    ports = set()
    for _ in range(3):
        launch("single_node", NUM_GPUS="2", CUDA_VISIBLE_DEVICES="5,GPU-7a,3")
        ports |= {it["MASTER_PORT"] for it in launch.reports()}
    assert places(launch.reports()) == [(0, 0, 2), (1, 1, 2)] and len(ports) > 1
    assert all(it["CUDA_VISIBLE_DEVICES"] == "5,GPU-7a,3" and it["argv"][3:9] == ODD for it in launch.reports())
    assert "lists 1" in launch("single_node", NUM_GPUS="2", CUDA_VISIBLE_DEVICES="5", status=2)


def test_a_killed_rank_gives_its_status(launch):
    launch("single_node", NUM_GPUS="2", TERCET_DIES="1", status=128 + signal.SIGKILL)
    assert launch.reports()[-1]["RANK"] == "1"


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        ({"RANK": "0"}, [(0, 0, 2), (1, 1, 2)]),
        ({"RANK": "3"}, [(0, 0, 2), (1, 1, 2)]),
        ({"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}, [(0, 0, 2), (1, 1, 2)]),
        ({"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, [(2, 0, 6), (3, 1, 6)]),
    ],
    ids=str,
)
def test_in_a_pod_rank_counts_nodes(launch, pod, expected):
    launch("single_gpu", "--num_gpus", 2, **pod)
    assert places(launch.reports()) == expected


def test_a_pod_without_an_address_is_refused(launch):
    assert "set MASTER_ADDR" in launch("single_gpu", "--num_gpus", 2, RANK="0", WORLD_SIZE="2", status=2)


@pytest.fixture
def hosts(tmp_path):
    """With a pdsh that runs its command here, through a shell and in an empty environment as ssh would."""
    (tmp_path / "hosts").write_text("# nodes\nfirst slots=1\nsecond slots=2\n")
    (tmp_path / "pdsh").write_text(
        "#!/usr/bin/env python\nimport re, subprocess, sys\nprint(sys.argv)\n"
        "commands = [re.sub('%(.)', lambda it: {'n': n, '%': '%'}[it[1]], sys.argv[-1]) for n in '01']\n"
        "nodes = [subprocess.Popen(it, shell=True, env={}, cwd='/') for it in commands]\n"
        "sys.exit(max([node.wait() for node in nodes]))\n"
    )
    (tmp_path / "pdsh").chmod(0o755)
    return {"HOSTFILE": str(tmp_path / "hosts"), "PATH": f"{tmp_path}:{environment()['PATH']}"}


def test_other_nodes_get_every_argument_and_the_variables_but_no_command_line_holds_a_secret(launch, hosts):
    (launch.folder / ".deepspeed_env").write_text("OWN=a=b\n")
    variables = {"HF_TOKEN": "hf_secret", "HF_HOME": "/a b", "GLOO_SOCKET_IFNAME": "lo", "https_proxy": "p"}
    log = launch("multi_node", **hosts, **variables, UNRELATED="1")
    assert places(launch.reports()) == [(0, 0, 3), (1, 0, 3), (2, 1, 3)] and "secret" not in log
    for report in launch.reports():
        assert report["argv"][3:9] == ODD and report.items() >= (variables | {"OWN": "a=b"}).items()
        assert report["MASTER_ADDR"] == "first" and "UNRELATED" not in report
    assert not list((launch.folder / "output/sft").iterdir())


def test_a_signal_reaches_the_ranks_of_all_nodes(launch, hosts):
    with launch("multi_node", **hosts, TERCET_WAITS="1", wait=False) as launcher:
        while len(launch.reports()) < 3 and launcher.poll() is None:
            time.sleep(0.05)
        assert [it.stat().st_mode & 0o777 for it in launch.folder.glob("output/sft/.launch-*")] == [0o600]
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(60) == 128 + signal.SIGUSR1


def test_a_node_that_is_started_by_itself(launch, hosts):
    launch("multi_node", **hosts, NODE_RANK="1")
    assert places(launch.reports()) == [(1, 0, 3), (2, 1, 3)] and launch.reports()[0]["MASTER_PORT"] == "29500"
