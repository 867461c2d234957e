"""Whether the final policy is better than the starting one, judged on the same held-out prompts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.utils.stats import SIGNIFICANCE, mean_interval, sign_test, wilson_interval, wins

SIMILAR_LENGTH = 0.2  # of the longer answer

ACCURACIES = {"greedy_accuracy": "Greedy accuracy", "avg_at_k": "avg@{k}", "pass_at_k": "pass@{k}"}
ACCURACY_REWARD = "accuracy_reward"  # its mean, where it gives more than right and wrong
# What ranks policies, the most trusted first, and its name in a sentence. The summed reward is what they may exploit.
MEASURES = {
    "judge": "the second scorer",
    "avg_at_k": "sampled accuracy",
    "greedy_accuracy": "greedy accuracy",
    ACCURACY_REWARD: "the accuracy reward",
    "reward": "the reward",
}

Outcome = dict[str, Any]
"""Of one held-out prompt: prompt, answer, length, source, reward, and any judge and accuracies. A score may be NaN."""
Contest = dict[str, Any]


def compare(before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
    """The contest by the reward, with one by each other measure, and whatever has got significantly worse."""

    def gains(name: str) -> NDArray[np.float64]:
        """The same answer is a tie, whatever rounding has done to its scores."""
        change = column(after, name) - column(before, name)
        return change if name in ACCURACIES else change * differs

    pairs = zip(before, after, strict=True)
    differs = np.array([any(old.get(key) != new.get(key) for key in ("answer", "others")) for old, new in pairs])
    longer = np.array([max(old["length"], new["length"]) for old, new in zip(before, after, strict=True)])
    similar = np.abs(gains("length")) <= np.maximum(SIMILAR_LENGTH * longer, 1)
    verdict = contest(gains("reward")) or {"prompts": 0}
    verdict["similar_length"] = contest(gains("reward")[similar])
    verdict["judge"] = contest(gains("judge")) if "judge" in after[0] else None
    for name in (name for name in ACCURACIES if name in before[0] and name in after[0]):
        change = contest(gains(name))
        verdict[name] = {"before": accuracy(before, name), "after": accuracy(after, name), "change": change}
    measures = {name: gains(name) for name in MEASURES if name in before[0] and name in after[0]}
    verdict["regressions"] = list(_regressions(before, after, measures))
    if verdict["prompts"]:
        verdict["reward_finding"] = verdict["finding"]
        verdict["finding"] = "worse" if verdict["regressions"] else verdict["finding"]
    return verdict


def _regressions(
    before: Sequence[Outcome], after: Sequence[Outcome], gains: Mapping[str, NDArray[np.float64]]
) -> Iterator[dict[str, Any]]:
    """Losses that the summed reward over all prompts could hide: by another measure, or on one source of data."""
    sources = np.array([outcome.get("source", "") for outcome in after])
    names = np.unique(sources).tolist()
    parts = {None: np.ones(len(after), dtype=bool)} | {name: sources == name for name in names if len(names) > 1}
    for source, inside in parts.items():
        for measure in gains:
            found = contest(gains[measure][inside], candidates=1 if source is None else len(names))
            if found and found["finding"] == "worse" and (source, measure) != (None, "reward"):
                old, new = (float(np.nanmean(column(it, measure)[inside])) for it in (before, after))
                yield {"measure": measure, "source": source, "before": old, "after": new, "change": found}
                break


def accuracy(outcomes: Sequence[Outcome], name: str) -> dict[str, Any]:
    """With its 95% interval. The prompts are the trials, however many answers each has."""
    known = (values := column(outcomes, name))[~np.isnan(values)]
    rate = float(known.mean()) if len(known) else 0.0
    binary = np.isin(known, (0, 1)).all()
    interval = wilson_interval(rate, max(len(known), 1)) if binary else np.clip(mean_interval(known), 0, 1).tolist()
    return {"name": ACCURACIES[name].format(k=outcomes[0].get("k")), "rate": rate, "interval": interval}


def column(outcomes: Sequence[Outcome], name: str) -> NDArray[np.float64]:
    return np.array([outcome[name] for outcome in outcomes], dtype=float)


def contest(gains: NDArray[np.float64], candidates: int = 1) -> Contest | None:
    """A paired test of one policy against another. If it was picked among several `candidates`, it needs more."""
    if not len(gains := gains[~np.isnan(gains)]):
        return None
    won, lost, rate = int((gains > 0).sum()), int((gains < 0).sum()), float(wins(gains).mean())
    chance = min(sign_test(won, lost) * candidates, 1.0)
    agreed = int(np.sign(won - lost)) * ((won - lost) * gains.mean() > 0)  # many small wins may hide a few large losses
    return {
        "prompts": len(gains),
        "wins": won,
        "ties": len(gains) - won - lost,
        "losses": lost,
        "p_value": chance,
        "finding": {1: "better", -1: "worse", 0: "undecided"}[agreed * (chance < SIGNIFICANCE)],
        "win_rate": rate,
        "win_rate_interval": wilson_interval(rate, len(gains)),
        "gain": float(gains.mean()),
        "gain_interval": mean_interval(gains),
    }


def in_words(
    verdict: dict[str, Any],
    before: Mapping[str, float],
    after: Mapping[str, float],
    names: tuple[str, str] = ("the starting one", "the final policy"),
    concerns: Sequence[str] = (),
) -> list[str]:
    """Any regressions come first, and then the `concerns` about the reward."""
    lines = [*(_regression_in_words(it, names) for it in verdict["regressions"]), *concerns]
    if not verdict["prompts"]:
        return [*lines, "There is no verdict, because no held-out prompt got a reward both before and after."]
    finding = {"better": "is better than", "worse": "is worse than", "undecided": "is not shown to differ from"}
    if verdict["regressions"]:
        lines.append(f"By its summed reward on all prompts, it {_tally(verdict)}.")
    else:
        lines.append(f"By its reward, {names[1]} {finding[verdict['finding']]} {names[0]}: it {_tally(verdict)}.")
    lines += [_change_in_words(verdict[name]) for name in ACCURACIES if verdict.get(name, {}).get("change")]
    if "teacher_kl" in after:
        lines.append(
            f"KL to the teacher went from {before['teacher_kl']:.3g} to {after['teacher_kl']:.3g} nats a token."
        )
    if verdict["similar_length"]:
        lines.append(f"Among answers of similar length it {_tally(verdict['similar_length'])}.")
    if judge := verdict["judge"]:
        hacked = verdict["reward_finding"] == "better" != judge["finding"]
        lines.append(
            f"By the second scorer it {_tally(judge)}."
            + (" That does not confirm the gain, which may be reward hacking." if hacked else "")
        )
    price = f", at a KL of {after['kl']:.3g} nats" if "kl" in after else ""
    lines.append(
        f"Reward {before['reward']:.3g} to {after['reward']:.3g}{price}. "
        f"Length {before['answer_length']:.0f} to {after['answer_length']:.0f} tokens, "
        f"stop rate {before['stop_rate']:.0%} to {after['stop_rate']:.0%}, "
        f"diversity {before['diversity']:.0%} to {after['diversity']:.0%}."
    )
    if after["empty_rate"] > before["empty_rate"]:
        lines.append(f"Empty answers rose from {before['empty_rate']:.1%} to {after['empty_rate']:.1%}.")
    return lines


def rate_in_words(found: Mapping[str, Any]) -> str:
    return "{:.0%} (95% interval {:.0%} to {:.0%})".format(found["rate"], *found["interval"])


def _regression_in_words(found: Mapping[str, Any], names: tuple[str, str]) -> str:
    measure, source = found["measure"], found["source"]
    old, new = (format(found[it], ".0%" if measure in ACCURACIES else ".3g") for it in ("before", "after"))
    subject = f"By {MEASURES[measure]}" + (f" on {source}" if source else "")
    evidence = f"that fell from {old} to {new}, and it {_tally(found['change'])}"
    return f"{subject}, {names[1]} is worse than {names[0]}: {evidence}."


def _change_in_words(found: Mapping[str, Any]) -> str:
    before, after, change = found["before"], found["after"], found["change"]
    points = "{:+.0f} points ({:+.0f} to {:+.0f})".format(
        *(100 * it for it in (change["gain"], *change["gain_interval"]))
    )
    return f"{after['name']} went from {rate_in_words(before)} to {rate_in_words(after)}: {points}."


def advice(best_step: int, leads: Mapping[str, Contest | None], final_went_wrong: bool) -> tuple[str, str]:
    """Which folder to use and why, where an earlier policy is the best.

    `leads` are its contests with the final one by each measure, the most trusted first. The first clear one decides.
    """
    which = f"the policy of step {best_step}" if best_step else "the starting policy"
    if final_went_wrong:
        return "actor_best", f"Use actor_best/, not actor/: it is {which}, the best of those that did not go wrong."
    for measure, lead in leads.items():
        if lead and lead["finding"] == "better":
            return (
                "actor_best",
                f"Use actor_best/: by {MEASURES[measure]}, against the final policy, {which} {_tally(lead)}.",
            )
        if lead and lead["finding"] == "worse":
            break
    return "actor", f"Use actor/. On held-out prompts {which} ranked first, but its lead is within noise."


def _tally(found: Contest) -> str:
    chance = "p < 0.001" if found["p_value"] < 0.001 else f"p = {found['p_value']:.2g}"
    counts = "wins {wins}, ties {ties} and loses {losses} of {prompts} held-out prompts".format(**found)
    return f"{counts} (sign test, {chance})"
