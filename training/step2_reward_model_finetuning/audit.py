"""Whether a reward model has learnt more than "longer is better", and whether its margins mean what they say."""

from typing import Any

import numpy as np

from tercet.utils.batch import Floats, Ints
from tercet.utils.stats import correlation, wilson_interval, wins

CONFIDENCE_BINS = np.array([0.5, 0.6, 0.7, 0.8, 0.9])


def audit(scores: Floats, lengths: Ints) -> dict[str, Any]:
    """Both arrays are [pairs, 2]: chosen, then rejected. Lengths are answer tokens."""
    margins = (scores[:, 0] - scores[:, 1]).astype(np.float64)
    right = wins(margins)
    confidence = 1 / (1 + np.exp(-np.abs(margins)))
    bins = np.searchsorted(CONFIDENCE_BINS, confidence, side="right")
    calibration = [
        {"pairs": int(inside.sum()), "confidence": confidence[inside].mean(), "accuracy": right[inside].mean()}
        for inside in (bins == number for number in np.unique(bins))
    ]
    return {
        "pairs": len(scores),
        "accuracy": right.mean(),
        "accuracy_interval": wilson_interval(right.mean(), len(scores)),
        "longer_wins_accuracy": wins(lengths[:, 0] - lengths[:, 1]).mean(),
        "length_correlation": correlation(scores.ravel(), lengths.ravel()),
        "calibration": calibration,
        "calibration_error": sum(it["pairs"] * abs(it["confidence"] - it["accuracy"]) for it in calibration)
        / len(scores),
    }


def in_words(found: dict[str, Any]) -> str:
    low, high = found["accuracy_interval"]
    return (
        f"Held-out accuracy is {found['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}, {found['pairs']} pairs). "
        f"Picking the longer answer gives {found['longer_wins_accuracy']:.1%}."
    )
