#!/usr/bin/env bash
# Makes .venv in the checkout, and installs Tercet there with the tested versions. Further arguments go to pip.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ ! -x .venv/bin/python ]]; then
  python="${PYTHON:-$(command -v python3 || command -v python)}"
  "$python" -c 'import sys; sys.exit("Tercet needs Python 3.11 or later. Set PYTHON to one." if sys.version_info < (3, 11) else 0)'
  "$python" -m venv .venv
fi

# Nothing to do if the same was installed here before.
stamp=".venv/.installed-$({ pwd; echo "$@"; cat requirements*.txt pyproject.toml; } | cksum | cut -d ' ' -f 1)"
if [[ ! -e $stamp ]]; then
  echo "Installing into $PWD/.venv" >&2
  .venv/bin/python -m pip install --quiet -r requirements.txt --editable . "$@"
  touch "$stamp"
fi
