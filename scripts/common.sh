# shellcheck shell=bash
# Sourced by the launchers. Takes the stage off the arguments, and sets `main` to the file that runs it.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

# An active environment wins over the checkout's own. Either way, the code is this checkout's.
if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -d $root/.venv ]]; then
  export PATH="$root/.venv/bin:$PATH"
fi
export PYTHONPATH="$root/.editable${PYTHONPATH:+:$PYTHONPATH}"

# shellcheck disable=SC2034
case "${1:-}" in
  sft) main=("$root/training/step1_supervised_finetuning/main.py") ;;
  reward) main=("$root/training/step2_reward_model_finetuning/main.py") ;;
  dpo) main=("$root/training/step2_dpo_finetuning/main.py") ;;
  rlhf) main=("$root/training/step3_rlhf_finetuning/main.py") ;;
  run) main=("$root/training/cli.py" run) ;;
  *)
    echo "usage: $0 sft|reward|dpo|rlhf|run [flags]" >&2
    exit 2
    ;;
esac
