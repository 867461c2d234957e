#!/usr/bin/env bash
# One GPU, or the CPU, in plain Python, where a debugger works.
#   scripts/single_gpu/run.sh sft --model_name_or_path MODEL --data_path FILE --output_dir OUT
# CUDA_VISIBLE_DEVICES picks the GPU.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"

exec python "${main[@]}" "${@:2}"
