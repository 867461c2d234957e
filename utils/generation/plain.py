"""Sampling through transformers' `generate`, for models on the plain path. The draws are still ours."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from tercet.utils import distributed
from tercet.utils.batch import pad
from tercet.utils.generation.draw import Answer, Choices, Request, Rule, candidates
from tercet.utils.models.networks import Policy


def sample_plainly(policy: Policy, requests: Sequence[Request], rule: Rule) -> list[Answer]:
    device = distributed.device()
    ids, real = pad([request.prompt for request in requests], device, left=True)
    choices = Choices(len(requests), candidates(requests), device)
    choices.set(requests, rule.distribution.temperature)
    earlier = torch.tensor([request.drawn for request in requests], device=device)
    drawn: list[tuple[Tensor, Tensor]] = []

    def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
        drawn.append(rule.draw(logits, choices, earlier + len(drawn)))
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[-1][0][:, None], 0.0)

    own, policy.model.generation_config = policy.model.generation_config, GenerationConfig()  # its settings would leak
    try:
        policy.model.generate(
            input_ids=ids,
            attention_mask=real.long(),
            max_new_tokens=max(request.limit for request in requests),
            eos_token_id=list(rule.stop_ids) or None,
            pad_token_id=0,
            logits_processor=[force_our_draw],
            synced_gpus=policy.sharded,
        )
    finally:
        policy.model.generation_config = own
    tokens, log_probs = (torch.stack(values, 1).cpu().numpy() for values in zip(*drawn, strict=True))
    answers = []
    for request, row, row_log_probs in zip(requests, tokens, log_probs, strict=True):
        ending = rule.ending([], row[: request.limit].tolist())
        end = ending or request.limit
        answers.append(Answer(row[:end], row_log_probs[:end], stopped=ending is not None))
    return answers
