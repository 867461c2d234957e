#!/usr/bin/env bash
# Runs a Tercet command on a mock GPU, at full model size and without weights. docs/null-gpu.md says what it shows.
#   scripts/null_gpu.sh [--card h100|a100|4090] [--ranks N] [--json FILE] COMMAND ...      --help lists the rest
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
torch="torch==2.14.1" # a build for CUDA 13, whose calls the mock driver has

# Commands that are started side by side wait for one installation.
mkdir -p "$root/.null_gpu"
exec 9>"$root/.null_gpu/lock"
flock 9

[[ -x $root/.venv/bin/python ]] || "$root/scripts/setup.sh"
python="$root/.venv/bin/python"
site="$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"
if ! grep -qs "^cuda.* = '13\." "$site/torch/version.py"; then
  own="$root/.null_gpu/venv"
  if [[ ! -e $own/$torch ]]; then
    echo "Installing a CUDA build of torch, about 6 GB, into $own" >&2
    "$python" -m venv --clear "$own"
    "$own/bin/python" -m pip install --quiet "$torch" >&2
    # All other libraries are the checkout's.
    echo "$site" >"$own/${site#"$root/.venv/"}/checkout.pth"
    touch "$own/$torch"
  fi
  python="$own/bin/python"
  export PYTHONUSERBASE="$root/.venv" # so that those count as installed, and not as a reward function's own files
fi
exec 9>&-

export PYTHONPATH="$root:$root/.editable${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1
exec "$python" -m tests.nullgpu "$@"
