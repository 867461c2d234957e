import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def commands(request, tmp_path, monkeypatch):
    """Work among the runs in the test module's ARCHIVE, and return the command that made each."""
    with tarfile.open(Path(__file__).with_name(request.module.ARCHIVE)) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return {name: command.split() for name, command in json.loads(Path("commands.json").read_text()).items()}
