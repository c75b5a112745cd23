import itertools

import numpy as np
import pytest
from scipy import stats

from autoseg.evaluation.statistics import mean_interval, paired_test

NOISE = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_t(2, shape),
    "mostly zero": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.4),
    "flat": lambda rng, shape: rng.uniform(-1, 1, shape),
}


def names(count):
    return [f"patient {index}" for index in range(count)]


def test_the_interval_of_many_patients_is_students():
    values = np.random.default_rng(0).normal(0.8, 0.1, 200)
    expected = stats.t.interval(0.95, 199, values.mean(), stats.sem(values))
    assert mean_interval(values, names(200)) == pytest.approx(expected, abs=0.0015)


def test_the_interval_of_eight_patients_covers_the_true_mean():
    samples = np.random.default_rng(0).normal(size=(500, 8))
    intervals = np.array([mean_interval(sample, names(8)) for sample in samples])
    assert 0.92 <= np.mean((intervals[:, 0] < 0) & (intervals[:, 1] > 0)) <= 0.98


def test_repeated_scans_of_a_patient_add_no_confidence():
    values = np.random.default_rng(0).normal(size=12)
    assert mean_interval(np.tile(values, 5), names(12) * 5) == pytest.approx(mean_interval(values, names(12)))


def test_one_patient_gives_no_interval():
    assert mean_interval([0.5, 0.7], ["a", "a"]) is None
    test = paired_test([0.5, 0.7], ["a", "a"])
    assert (test.mean, test.interval, test.holds) == (pytest.approx(0.6), None, False)


@pytest.mark.parametrize("patients", [4, 5, 7, 10, 30])
@pytest.mark.parametrize("noise", NOISE)
def test_noise_is_picked_one_time_in_twenty_at_most(noise, patients):
    experiments = [NOISE[noise](np.random.default_rng(seed), (5, patients)) for seed in range(400)]
    picks = [any(paired_test(gains, names(patients), 5).holds for gains in tried) for tried in experiments]
    assert np.mean(picks) <= 0.05


@pytest.mark.parametrize("patients", range(2, 11))
def test_equal_gains_and_losses_pass_in_one_sign_pattern_of_twenty_at_most(patients):
    patterns = itertools.product([-0.1, 0.1], repeat=patients)
    assert np.mean([paired_test(gains, names(patients), 5).holds for gains in patterns]) <= 0.05


def test_a_modest_gain_holds_alone_but_not_as_one_of_many():
    gains = stats.norm.ppf((np.arange(20) + 0.5) / 20) + 0.6
    assert paired_test(gains, names(20)).holds
    assert not paired_test(gains, names(20), comparisons=15).holds
    assert paired_test(gains + 0.5, names(20), comparisons=15).holds
