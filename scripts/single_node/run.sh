#!/usr/bin/env bash
# Every GPU of this machine, under the deepspeed launcher.
#   scripts/single_node/run.sh sft --model_name_or_path MODEL --data_path FILE --output_dir OUT --zero_stage 2
# CUDA_VISIBLE_DEVICES picks the GPUs, or NUM_GPUS takes the first few (without GPUs: that many CPU processes).
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"

exec deepspeed --hostfile /dev/null --master_port "${MASTER_PORT:-29500}" ${NUM_GPUS:+--num_gpus "$NUM_GPUS"} \
  "${main[@]}" "${@:2}"
