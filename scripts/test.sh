#!/usr/bin/env bash
# Installs what it needs into .venv, then runs the linters and the tests. Arguments go on to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh -r requirements-dev.txt
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
mypy
lint-imports
shellcheck --external-sources .ci/run scripts/*.sh scripts/*/*.sh scripts/*/*.sbatch tests/*/*.sh
pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
