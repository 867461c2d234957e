"""Builds the mock driver against the CUDA build of torch that this Python has."""

import hashlib
import re
import shutil
import subprocess
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

SOURCES = Path(__file__).with_name("driver")
SITE = Path(sysconfig.get_path("platlib"))
LIBRARY, NVML = "libcuda.so.1", "libnvidia-ml.so.1"

CUDA_CALL = re.compile(r"(__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl[A-Z]|nvml[A-Z])\w*")
NEEDS_NO_DEVICE = re.compile(r"cuFile.*|.*GetVersion.*|.*GetStatus.*|nccl.*Error.*")  # the real ones answer these
LOOKED_UP_BY_NAME = ("cuInit", "nvmlInit")  # through ctypes


def built(home):
    """The folder that holds the library. It is built again when its sources or torch change."""
    sources = b"".join(file.read_bytes() for file in [*sorted(SOURCES.iterdir()), Path(__file__)])
    folder = home / f"driver-{hashlib.sha256(sources + version('torch').encode()).hexdigest()[:12]}"
    if not folder.exists():
        staged = Path(tempfile.mkdtemp(dir=home))
        _compile(staged)
        try:
            staged.rename(folder)
        except OSError:  # another process was quicker
            shutil.rmtree(staged)
    return folder


def _compile(folder):
    headers = [SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include"]
    flags = ["-std=c++17", "-O1", "-fPIC", "-Wall", "-Werror", *(f"-isystem{it}" for it in headers)]
    subprocess.run(["g++", *flags, "-c", *sorted(SOURCES.glob("*.cpp"))], cwd=folder, check=True)
    objects = sorted(folder.glob("*.o"))
    missing = sorted(_calls_in_use() - _symbols("--defined-only", *objects))
    (folder / "others.cpp").write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in missing))
    link = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *objects, "others.cpp", "-ldl", "-o", LIBRARY]
    subprocess.run(link, cwd=folder, check=True)
    (folder / NVML).symlink_to(LIBRARY)


def _calls_in_use():
    """Those that torch or Triton link against, or look up by name."""
    libraries = [SITE / f"torch/lib/lib{it}.so" for it in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")]
    names = _symbols("--dynamic", "--undefined-only", *libraries) | set(LOOKED_UP_BY_NAME)
    names |= set(re.findall(r"\0(nvml\w+)(?=\0)", libraries[1].read_bytes().decode("latin-1")))
    names |= set(re.findall(r"\b(cu[A-Z]\w*)[(\"]", (SITE / "triton/backends/nvidia/driver.c").read_text()))
    return {name for name in names if CUDA_CALL.fullmatch(name) and not NEEDS_NO_DEVICE.fullmatch(name)}


def _symbols(*arguments):
    listing = subprocess.run(["nm", "--format=just-symbols", *arguments], capture_output=True, text=True, check=True)
    return {line.partition("@")[0] for line in listing.stdout.split()}
