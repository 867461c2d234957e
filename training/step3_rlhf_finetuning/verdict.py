"""Whether the final policy is better than the starting one, judged on the same held-out prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.utils.stats import mean_interval, wilson_interval, wins

SIMILAR_LENGTH = 0.2  # of the longer answer

Outcome = dict[str, Any]
"""One held-out answer: prompt, answer, length, reward, and judge if there is a second scorer."""


def compare(before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
    def gains(name: str) -> NDArray[np.float64]:
        return np.array([new[name] - old[name] for old, new in zip(before, after, strict=True)], dtype=np.float64)

    longer = np.array([max(old["length"], new["length"]) for old, new in zip(before, after, strict=True)])
    similar = np.abs(gains("length")) <= np.maximum(SIMILAR_LENGTH * longer, 1)
    verdict = _contest(gains("reward"))
    verdict["similar_length"] = _contest(gains("reward")[similar]) if similar.any() else None
    judged = gains("judge") if "judge" in after[0] else np.empty(0)
    verdict["judge"] = _contest(judged[~np.isnan(judged)]) if (~np.isnan(judged)).any() else None
    return verdict


def in_words(
    verdict: dict[str, Any], before: dict[str, float], after: dict[str, float], advice: Sequence[str]
) -> list[str]:
    low, high = verdict["win_rate_interval"]
    finding = "is better than" if low > 0.5 else "is worse than" if high < 0.5 else "is not shown to differ from"
    lines = [f"By its reward, the final policy {finding} the starting one: it wins {_rate(verdict)}."]
    if verdict["similar_length"]:
        lines.append(f"Among answers of similar length it wins {_rate(verdict['similar_length'])}.")
    if judge := verdict["judge"]:
        hacked = low > 0.5 >= judge["win_rate_interval"][0]
        lines.append(
            f"By the second scorer it wins {_rate(judge)}."
            + (" That does not confirm the gain, which may be reward hacking." if hacked else "")
        )
    lines.append(
        f"Reward {before['reward']:.3g} to {after['reward']:.3g}, at a KL of {after['kl']:.3g} nats. "
        f"Length {before['answer_length']:.0f} to {after['answer_length']:.0f} tokens, "
        f"stop rate {before['stop_rate']:.0%} to {after['stop_rate']:.0%}, "
        f"diversity {before['diversity']:.0%} to {after['diversity']:.0%}."
    )
    return [*lines, *advice]


def _contest(gains: NDArray[np.float64]) -> dict[str, Any]:
    rate = float(wins(gains).mean())
    return {
        "prompts": len(gains),
        "win_rate": rate,
        "win_rate_interval": wilson_interval(rate, len(gains)),
        "gain": float(gains.mean()),
        "gain_interval": mean_interval(gains),
    }


def _rate(contest: dict[str, Any]) -> str:
    low, high = contest["win_rate_interval"]
    return f"{contest['win_rate']:.0%} of {contest['prompts']} held-out prompts (95% interval {low:.0%} to {high:.0%})"
