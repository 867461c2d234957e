"""Whether decoding from the cache gives what a whole pass does."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import torch

from tercet.utils.batch import Ints, Sample
from tercet.utils.errors import UserError
from tercet.utils.generation.decoder import Size
from tercet.utils.generation.draw import Request
from tercet.utils.generation.sampler import MEANS, Sampler
from tercet.utils.log import warn
from tercet.utils.models.networks import Policy
from tercet.utils.models.verify import IS_OFF, Recovery, objection, require_within_noise, rounding_differently


def settle_decoding(network: Policy, fault: Callable[[], str | None]) -> str | None:
    """Take the fastest way to generate in which `fault` finds none. Returns what is wrong with Tercet's sampler."""
    if (reason := fault() if network.can.decodes else None) or not network.can.decodes:
        network.enable(replace(network.can, decodes=False))
        if fault():  # many older models do not allow for padding before a prompt
            network.enable(replace(network.can, pads_prompts=False))
            if (last := fault()) and IS_OFF not in last:
                raise UserError(
                    f"{network.model.name_or_path} cannot be the actor: with transformers' generate, {last}."
                )
            if last:
                warn(f"Even with transformers' generate, {last}. Watch sampler_mismatch.")
    return reason


def check_decoding(sampler: Sampler, policy: Policy, trained: Policy, prompt: Ints, recover: Recovery) -> str | None:
    """What is wrong with it. If only some of its means to be faster are at fault, the sampler gives those up.

    `policy` decodes. It is `trained`, or a copy of that.
    """
    limit = min(trained.answer_room or 9, 9)
    requests = [Request(prompt[:length], limit, seed) for seed, length in enumerate((8, 3, 12, 8))]

    def compare(without: Collection[str]) -> None:
        trial = Sampler(
            replace(sampler.rule, stop_ids=(), stop_strings=()), Size(len(requests), grouped=sampler.size.grouped)
        )
        trial.given_up, distribution = {*MEANS} - {*means} | {*without}, sampler.rule.distribution
        answers = trial.sample(policy, requests)
        samples = [Sample.of(request.prompt, answer.ids) for request, answer in zip(requests, answers, strict=True)]
        batch = trained.pack(samples)
        expected = trained(batch, distribution).cpu()
        with rounding_differently(trained):
            jittered = trained(batch, distribution).cpu()
        sampled = torch.from_numpy(np.concatenate([answer.log_probs for answer in answers]))
        require_within_noise("decoding", sampled, expected, jittered)

    means = sampler.means(policy)
    if (fault := objection("decoding", partial(compare, ()), recover)) is None:
        return None
    for suspects in (some for count in range(len(means)) for some in combinations(means, count + 1)):
        if not objection("decoding", partial(compare, suspects), recover):
            for suspect in suspects:
                sampler.give_up(suspect, fault)
            return None
    return fault
