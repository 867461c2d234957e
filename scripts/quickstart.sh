#!/usr/bin/env bash
# Installs Tercet into .venv, and takes a small model through all three stages. Flags go on to `tercet run`.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

"$root/scripts/setup.sh"
exec "$root/.venv/bin/tercet" run quickstart --output_dir output/quickstart "$@"
