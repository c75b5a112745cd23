import numpy as np
import pytest
from builders import label_set, make_plan

from autoseg.geometry import Grid
from autoseg.inference.flags import Experience, LabelExperience, input_flags, result_flags
from autoseg.plans import Normalisation


def experience(tumour_dice=0.7):
    return Experience(
        spacing_mm=[(1, 5), (1, 5), (1, 1)],
        extent_mm=[(50, 100)] * 3,
        brightest=[(5, 20)],
        hounsfield=[False],
        labels=[
            LabelExperience(dice=0.95, volume_ml=(900, 2000), always_present=True),
            LabelExperience(dice=tumour_dice, volume_ml=(2, 50), always_present=False),
        ],
    )


@pytest.mark.parametrize(
    ("volumes", "tumour_dice", "phrases"),
    [
        ((1000, 10), 0.7, []),
        ((1000, 0), 0.7, []),
        ((0, 0), 0.7, ["nothing was found"]),
        ((0, 10), 0.7, ["no liver"]),
        ((1000, 400), 0.7, ["tumour has 400 ml"]),
        ((1000, 0), 0.02, ["learned nothing of tumour"]),
    ],
)
def test_a_result_is_flagged_for_what_is_implausible(volumes, tumour_dice, phrases):
    flags = result_flags(volumes, label_set(liver=1, tumour=2), experience(tumour_dice))
    assert all(phrase in flag for phrase, flag in zip(phrases, flags, strict=True))


@pytest.mark.parametrize(
    ("values", "shape", "spacing", "phrases"),
    [
        ((0, 10), (16, 80, 80), (5, 1, 1), []),
        ((0, 30_000), (16, 80, 80), (5, 1, 1), ["reaches"]),
        ((-1000, 300), (16, 80, 80), (5, 1, 1), ["looks like CT"]),
        ((0, 10), (80, 80, 80), (5, 1, 1), ["head-foot extent"]),
        ((0, 10), (16, 80, 20), (5, 1, 4), ["left-right spacing"]),
        ((0, 10), (80, 16, 80), (1, 5, 1), ["stacked front-back"]),
    ],
)
def test_a_scan_is_flagged_for_what_training_never_showed(values, shape, spacing, phrases):
    plan = make_plan((5, 1, 1), normalisation=[Normalisation(scheme="fixed")])
    image = np.random.default_rng(0).uniform(*values, shape)
    flags = input_flags([image], Grid.upright(shape, spacing), ["PET"], plan, experience())
    assert all(phrase in flag for phrase, flag in zip(phrases, flags, strict=True))
