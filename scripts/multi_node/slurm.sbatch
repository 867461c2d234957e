#!/usr/bin/env bash
# One task for each GPU. Activate the environment that has `tercet`, then:
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --time 4:00:00 scripts/multi_node/slurm.sbatch \
#     run RECIPE --output_dir SHARED
# When the job is preempted or nears its time limit, it saves and goes back into the queue. It then resumes.
#SBATCH --job-name tercet
#SBATCH --requeue
#SBATCH --signal USR1@300
#SBATCH --open-mode append
set -uo pipefail

MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export MASTER_ADDR MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

trap : TERM # on preemption, stay until the ranks have saved; Slurm itself then requeues the job
# shellcheck disable=SC2016 # each task expands these for itself
srun --kill-on-bad-exit bash -c \
  'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec tercet "$@"' tercet "$@"
status=$?

if ((status == 128 + $(kill -l USR1))); then # the time limit is near
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
