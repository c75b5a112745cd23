"""What training has shown: how good the model is, and whether more time would help."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autoseg.evaluation.scores import selection_caveat
from autoseg.evaluation.statistics import (
    Estimate,
    Interval,
    estimate_dice,
    mean_of_known,
    paired_test,
)
from autoseg.planning.lineage import Lineage
from autoseg.quality.calibration import Review
from autoseg.quality.statistics import LEARNED_NOTHING_DICE
from autoseg.training.trainer import LogEntry

CLEAR_RISE, SLIGHT_RISE = 0.03, 0.015
WORTHWHILE_GAIN = 0.01
SHORT_RUN_STEPS = 1000
NEAR_PERFECT_DICE = 0.95
UNKNOWN = "Whether more time would help is unknown."
PROBABLY, UNLIKELY = "More time would probably help.", "More time is unlikely to help much."
GO_ON = "autoseg_train EXPERIMENT --more 20m fine-tunes this model, and measures the gain."
OTHER_WAYS = "More cases, or more consistent labels, may do more than another --more: autoseg update takes them in."

History = Sequence[LogEntry]


@dataclass(frozen=True)
class Change:
    """The model beside that of the last generation, on the held-out cases that both have a score for."""

    pairs: Sequence[tuple[float, float]]
    """Each case's Dice before and now."""
    mean: float
    interval: Interval | None

    @property
    def verdict(self) -> str:
        before, now = np.mean(self.pairs, axis=0)
        figures = f"On the same {len(self.pairs)} held-out case(s), Dice went from {before:.3f} to {now:.3f}"
        if self.interval is None:
            return f"The new model scores {'worse' if self.mean < 0 else 'no lower'}. {figures}, in one patient."
        low, high = np.clip(self.interval, -1, 1)
        if self.mean < 0:
            word = "is worse" if high < 0 else "scores worse, though that may be chance"
        else:
            word = "is better" if low > 0 else "scores no lower, but its gain may be chance"
        return f"The new model {word}. {figures}: {self.mean:+.3f}, with a 95% interval of {low:+.3f} to {high:+.3f}."


@dataclass(frozen=True)
class Evidence:
    label_count: int
    reviews: Sequence[Sequence[Review]]
    """The reviews by held-out case, then by label."""
    patients: Mapping[str, str]
    histories: Mapping[str, Mapping[str, History]]
    """The training logs by network, then by fold."""
    selection: Mapping[str, Any] | None
    """The content of postprocessing.json; None if no case was held out."""
    by_channels: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The scores with and without the optional channels."""
    lineage: Lineage = field(default_factory=Lineage)

    @property
    def change(self) -> Change | None:
        pairs, owners = [], []
        for case in self.reviews:
            earlier = self.lineage.earlier_dice.get(case[0].fold, {}).get(case[0].case)
            # A rightly empty result has no Dice, and counts as 1 beside one that is not empty.
            both = zip(earlier, (review.dice for review in case), strict=True) if earlier else ()
            if scores := [[1 if dice is None else dice for dice in pair] for pair in both if pair != (None, None)]:
                before, now = np.mean(scores, axis=0).tolist()
                pairs.append((before, now))
                owners.append(self.patients[case[0].case])
        if not pairs:
            return None
        test = paired_test([now - before for before, now in pairs], owners)
        return Change(pairs, test.mean, test.interval)

    @property
    def caveat(self) -> str | None:
        return selection_caveat(self.selection["folds"], self.selection.get("by_fold", ())) if self.selection else None

    @property
    def scored_patients(self) -> int:
        return len({self.patients[review.case] for case in self.reviews for review in case if review.dice is not None})

    @property
    def _owners(self) -> list[str]:
        return [self.patients[case[0].case] for case in self.reviews]

    @property
    def estimate(self) -> Estimate | None:
        return estimate_dice(self._dice, self._owners)

    @property
    def label_estimates(self) -> list[Estimate | None]:
        return [estimate_dice(column[:, None], self._owners) for column in self._dice.T]

    @property
    def _dice(self) -> np.ndarray:
        scores = [review.dice for case in self.reviews for review in case]
        return np.array(scores, float).reshape(-1, self.label_count)


def patch_dice(history: History) -> np.ndarray:
    """Average the labels' validation Dice at each log entry. It is NaN where no label was in the patches."""
    return np.array([mean_of_known(entry.validation_dice) for entry in history], float)


def time_advice(histories: Sequence[History], steps: int, lineage: Lineage, change: Change | None) -> tuple[str, str]:
    """Say whether longer training would help, and why. `steps` are a fold's in this generation.

    The gain of an earlier --more is the best guide. A learning curve is a poor one in a short run, since it flattens
    as the learning rate falls, however far the network is from its best.
    """
    total = steps + sum(generation.steps for generation in lineage.earlier)
    if change and change.interval and not lineage.new_data and 3 * steps >= total:
        measured = f"The last {steps} steps of {total} changed Dice by {change.mean:+.3f}."
        if change.interval[0] > 0 and change.mean >= WORTHWHILE_GAIN:
            return PROBABLY, f"{measured} {GO_ON}"
        if change.interval[1] < WORTHWHILE_GAIN and total >= SHORT_RUN_STEPS:
            return UNLIKELY, f"{measured} {OTHER_WAYS}"
    rise = mean_of_known(map(_late_rise, histories))
    if rise is None:
        return UNKNOWN, f"No learning curve on held-out cases shows it. {GO_ON}"
    last = mean_of_known([mean_of_known(history[-1].validation_dice) for history in histories]) or 0
    if last < LEARNED_NOTHING_DICE and rise < SLIGHT_RISE:
        return UNKNOWN, f"Learning had not begun when training ended, so the curves are no guide. {GO_ON}"
    if total < SHORT_RUN_STEPS and last < NEAR_PERFECT_DICE:
        return (
            PROBABLY,
            f"Each fold had only {total} steps, and on real scans Dice still rises well beyond that. {GO_ON}",
        )
    grounds = f"Late in training, Dice on validation patches {'rose' if rise >= 0 else 'fell'} by {abs(rise):.3f}."
    if len(histories) == 1:
        grounds += " That is one fold's figure, so chance plays a large part."
    if rise >= SLIGHT_RISE:
        return PROBABLY if rise >= CLEAR_RISE else "More time may help a little.", f"{grounds} {GO_ON}"
    return UNKNOWN, f"{grounds} A flat curve is weak evidence, since the learning rate falls too. {GO_ON}"


def _late_rise(history: History) -> float | None:
    dice, done = patch_dice(history), np.array([entry.step for entry in history]) / history[-1].step
    if np.count_nonzero(known := ~np.isnan(dice)) < 2:
        return None
    middle, end = np.interp(np.linspace((0.4, 0.85), (0.6, 1), 9), done[known], dice[known]).mean(axis=0)
    return float(end - middle)
