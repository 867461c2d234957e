"""Step 3: optimise a policy against rewards, or towards a teacher.

Run it with `python`, under the `deepspeed` launcher, or as `tercet rlhf`.
"""

from functools import partial

from tercet.training.stages import train
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.utils.options.launch import run_command

main = partial(train, RLHFFlags)

if __name__ == "__main__":
    run_command(main)
