"""Other people's releases, each installed into a folder of its own. None is a dependency of Tercet."""

import subprocess
import sys
from pathlib import Path

TRL_CURRENT, TRL_WITH_PPO = "1.21.0", "1.12.0"
LIGER = "0.8.5"
PEERS = Path(__file__).parents[2] / ".peers"


def installed() -> bool:
    return all((PEERS / f"trl-{version}/trl").is_dir() for version in (TRL_CURRENT, TRL_WITH_PPO))


def trl_folder(version: str) -> Path:
    return _installed("trl", version)


def liger_folder() -> Path:
    return _installed("liger_kernel", LIGER)


def transformers_4() -> Path:
    """The last of them, with the releases of two libraries that it needs."""
    return _installed("transformers", "4.57.6", "huggingface-hub==0.36.0", "tokenizers==0.22.1")


def _installed(name: str, version: str, *others: str) -> Path:
    folder = PEERS / f"{name}-{version}"
    if not (folder / name).is_dir():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(folder), f"{name}=={version}", *others]
        subprocess.run([sys.executable, "-m", *install], check=True)
    return folder


def use_trl(version: str) -> None:
    """Make `import trl` find this release."""
    sys.path.insert(0, str(trl_folder(version)))
