"""Several ranks, of which only the first runs. The mock NCCL needs no peers, and the others say what this one says."""

import os
from contextlib import nullcontext

import numpy as np
import torch.distributed as dist

from tercet.training.step3_rlhf_finetuning.trajectory import Rollout
from tercet.utils import distributed
from tercet.utils.engine import backend, balancing
from tercet.utils.models.tensor_parallel import Team
from tercet.utils.options import launch
from tercet.utils.options.launcher import LAUNCHER
from tercet.utils.run import watchdog
from tests.nullgpu.patching import replace


def install(asked):
    """`asked` is the number of ranks, or None to leave that to the command's flags."""

    def stay_in_this_process(flags, *_):
        ranks = asked or launch.planned_ranks(flags)
        os.environ.update({LAUNCHER: str(os.getppid()), "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks)})
        if ranks > 1 and not flags.only_checks:
            _become_the_first_of(ranks)
        return False

    replace(launch, "relaunched", stay_in_this_process)


def _become_the_first_of(ranks):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # DeepSpeed wants to see them
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
    distributed.barrier()  # NCCL takes its buffers
    replace(distributed, "gather", lambda value: [value] * ranks)
    replace(distributed, "largest", lambda value: value)
    replace(Team, "share", lambda team, value: [value] * team.size)
    replace(watchdog, "watching", lambda _: nullcontext())
    replace(watchdog, "meet_after_failure", lambda value: [value])
    coordinator = backend._deepspeed().runtime.zero.partitioned_param_coordinator
    replace(coordinator, "assert_ints_same_as_other_ranks", lambda _: None)
    # Ranks' shares differ in size, so this rank's results are repeated until there is one for every place.
    replace(Rollout, "by_place", lambda rollout, each_rank: np.resize(each_rank[0], len(rollout)).astype(float))
    replace(Rollout, "collected", _lines_for_all_places)
    replace(balancing, "shared_out", _outputs_for_all_rows)


def _lines_for_all_places(rollout, lines):
    count = len(rollout) if len(lines) == len(rollout.own) else len(lines)
    return [dict(lines[place % len(lines)]) for place in range(count)]


def _outputs_for_all_rows(rows, compute):
    outputs = compute([rows[index] for index in balancing.own_share(rows)])
    return [outputs[at % len(outputs)] for at in range(sum(map(len, rows)))]
