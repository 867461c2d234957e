"""Which device a process settles on, and how many cores it takes."""

import os
import warnings

import pytest
import torch

from tercet.utils import distributed, hardware
from tercet.utils.errors import UserError
from tests import standin

settle = hardware.current.__wrapped__


@pytest.fixture(autouse=True)
def nothing_hidden(monkeypatch, tmp_path):
    for name in ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture
def gpus(monkeypatch):
    def install(count, local_rank):
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
        monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda _: None)
        monkeypatch.setattr(hardware, "Gpu", lambda place: place)

    return install


def test_without_a_gpu_it_is_the_cpu():
    assert not settle().is_gpu


def test_an_old_driver_is_refused_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old.", stacklevel=1))
    with pytest.raises(UserError, match=r"cannot use: The driver is too old.*DS_ACCELERATOR=cpu"):
        settle()
    for name, value in (("CUDA_VISIBLE_DEVICES", ""), ("DS_ACCELERATOR", "cpu")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert not settle().is_gpu


def test_a_gpu_beside_a_torch_without_cuda_is_refused(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Some GPU'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    with pytest.raises(UserError, match="has a GPU that torch"):
        settle()


@pytest.mark.parametrize(("visible", "index"), [(8, 3), (1, 0)])
def test_a_rank_takes_its_own_gpu_or_the_only_one_that_it_sees(gpus, visible, index):
    gpus(visible, local_rank=3)
    assert settle() == torch.device("cuda", index) and os.environ["LOCAL_RANK"] == str(index)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, ["expandable_segments:True"]),
        ("max_split_size_mb:64", ["max_split_size_mb:64,expandable_segments:True"]),
        ("expandable_segments:False", []),
    ],
)
def test_segments_are_expandable_unless_the_user_has_chosen(gpus, monkeypatch, given, expected):
    settings = []
    gpus(1, local_rank=0)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    if given:
        monkeypatch.setenv("PYTORCH_ALLOC_CONF", given)
    settle()
    assert settings == expected


@pytest.mark.parametrize(("free_gib", "available_gib"), [(79.5, 80), (78.8, 80), (49.2, 50)])
def test_only_what_others_hold_is_taken_off_a_gpus_memory(free_gib, available_gib):
    with standin.installed() as cuda:
        cuda.free_memory = int(free_gib * hardware.GIB)
        assert distributed.available_memory() == available_gib * hardware.GIB


def test_more_ranks_than_gpus_are_refused(gpus):
    gpus(2, local_rank=2)
    with pytest.raises(UserError, match="only 2 GPUs are visible"):
        settle()


@pytest.mark.parametrize(("bound", "threads"), [(False, 8), (True, 32)])
def test_ranks_share_the_cores_that_they_have_in_common(monkeypatch, bound, threads):
    """Four ranks on each of two hosts. A scheduler may have bound each to cores of its own."""
    cores, chosen = [set(range(32 * rank * bound, 32 * rank * bound + 32)) for rank in range(4)], []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores[0])
    monkeypatch.setattr(distributed, "gather", lambda own: [(host, it) for host in (own[0], "other") for it in cores])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    distributed._share_cores()
    assert chosen == [threads]
