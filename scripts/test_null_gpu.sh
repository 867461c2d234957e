#!/usr/bin/env bash
# Runs the tests that need the null GPU, and installs what they need. Arguments go on to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh -r requirements-dev.txt
scripts/null_gpu.sh python -c 'import torch; print("On the null GPU:", torch.__version__, torch.cuda.get_device_name())'
exec .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal tests/nullgpu "$@"
