"""Real MLflow on a local store, and W&B offline."""

import json
import sys

import pytest
from pytest import approx

from tercet.utils.errors import UserError
from tercet.utils.run import trackers
from tests.support import environment, execute, metrics, stage_flags, summary, words


def test_a_tracker_that_is_missing_is_an_error_at_the_start(train):
    for name, message in {"clearml": "pip install clearml", "wand": "takes .*wandb"}.items():
        with pytest.raises(UserError, match=message):
            train("sft", report_to=name, dry_run=True)


@pytest.mark.slow
def test_a_resumed_run_continues_its_tracker_runs(assets, tmp_path):
    script = """
import sys, mlflow
from tercet.utils.errors import StoppedError
from tercet.training.cli import dispatch
from tests.support import stop_at
try:
    with stop_at(2):
        dispatch(sys.argv[1:])
except StoppedError:
    dispatch([*sys.argv[1:], "--print_loss"])
(run,) = mlflow.search_runs(experiment_names=["tercet"], output_format="list")
assert run.data.params["max_steps"] == "3" and run.info.status == "FINISHED" and "eval/loss" in run.data.metrics
print("history", [[it.step, it.value] for it in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")])
"""
    settings = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": str(tmp_path)}
    flags = stage_flags("sft", assets, output_dir=(folder := tmp_path / "out"), report_to=["mlflow", "wandb"])
    log = execute(sys.executable, "-c", script, *words("sft", **flags), cwd=tmp_path, env=environment(**settings))
    assert "warning: " not in log
    history = dict(json.loads(log.rpartition("history ")[2].splitlines()[0]))
    assert history == approx(dict(enumerate(metrics(folder, "loss"), 1)))
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {it.stem for it in files} == {f"run-{json.loads((folder / 'run.json').read_text())['id']}"}
    assert all(b"grad_norm" in it.read_bytes() for it in files)


@pytest.mark.slow
@pytest.mark.parametrize("failures", [2, 10**6])
def test_an_outage_stops_no_training_and_loses_no_step_if_it_ends(train, tmp_path, monkeypatch, capsys, failures):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    left, log_metrics = iter(range(failures)), mlflow.log_metrics

    def unreliable(*arguments, **named):
        if next(left, None) is not None:
            raise ConnectionError("The server is down.")
        log_metrics(*arguments, **named)

    monkeypatch.setattr(mlflow, "log_metrics", unreliable)
    monkeypatch.setattr(trackers, "SECONDS_TO_RETRY", 0.01)
    assert summary(train("sft", report_to="mlflow"))["steps"] == 3
    log = capsys.readouterr().err
    assert log.count("The server is down.") == 1 and ("did not get every step" in log) == (failures > 2)
    (run,) = mlflow.search_runs(experiment_names=["tercet"], output_format="list")
    assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")) == (3 if failures == 2 else 0)
