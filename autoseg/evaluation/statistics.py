"""A seeded bootstrap that draws whole patients, since one patient's scans are not independent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import ndtr, stdtrit

ERROR_RATE = 0.05
RESAMPLES = 2000
FEWEST_GAINERS = 5
"""Chance alone makes four patients all gain one time in sixteen, however alike their gains are."""

Interval = tuple[float, float]


@dataclass(frozen=True)
class PairedTest:
    mean: float
    interval: Interval | None
    """None with a single patient."""
    gainers: int
    """How many patients gain."""

    @property
    def holds(self) -> bool:
        return self.interval is not None and self.interval[0] > 0 and self.gainers >= FEWEST_GAINERS


def mean_interval(values: Sequence[float] | np.ndarray, patients: Sequence[str]) -> Interval | None:
    """The 95% interval of the mean over cases, given each case's patient; None with fewer than two patients."""
    sums, cases = _by_patient(values, patients)
    if len(sums) < 2:
        return None
    return _percentile_interval(_resampled_means(sums, cases), _half_width(len(sums), ERROR_RATE))


def paired_test(gains: Sequence[float] | np.ndarray, patients: Sequence[str], comparisons: int = 1) -> PairedTest:
    """Test whether the mean of the cases' gains is above zero, when it is one of `comparisons` that were tried."""
    sums, cases = _by_patient(gains, patients)
    mean, gainers = float(sums.sum() / cases.sum()), int(np.count_nonzero(sums > 0))
    if len(sums) < 2:
        return PairedTest(mean, None, gainers)
    means = _resampled_means(sums, cases)
    half_width = _half_width(len(sums), ERROR_RATE / comparisons)
    low, high = _percentile_interval(means, half_width)
    # Percentiles never leave the range of the data, which for a few patients is far too narrow.
    reach = half_width * float(means.std())
    return PairedTest(mean, (min(low, mean - reach), max(high, mean + reach)), gainers)


def _by_patient(values: Sequence[float] | np.ndarray, patients: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each patient's sum of values and number of cases."""
    _, owner = np.unique(np.array(patients, str), return_inverse=True)
    return np.bincount(owner, weights=values), np.bincount(owner)


@lru_cache(maxsize=2)
def _draws(patients: int) -> np.ndarray:
    """How often each resample draws each patient."""
    drawn = np.random.default_rng(0).integers(patients, size=(RESAMPLES, patients))
    drawn += patients * np.arange(RESAMPLES)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)


def _resampled_means(sums: np.ndarray, cases: np.ndarray) -> np.ndarray:
    draws = _draws(len(sums))
    return (draws @ sums) / (draws @ cases)


def _half_width(patients: int, error_rate: float) -> float:
    """Student's quantile in bootstrap standard errors, which are themselves too small by sqrt((n - 1) / n)."""
    return float(stdtrit(patients - 1, 1 - error_rate / 2) * np.sqrt(patients / (patients - 1)))


def _percentile_interval(means: np.ndarray, half_width: float) -> Interval:
    low, high = np.quantile(means, ndtr([-half_width, half_width]))
    return float(low), float(high)
