import numpy as np
import pytest
import torch
from builders import TUMOUR, ball, label_set
from hypothesis import given
from hypothesis import strategies as st

from autoseg.core.durations import parse_budget
from autoseg.core.errors import InputError
from autoseg.core.geometry import Grid
from autoseg.core.plans import Plan, SelfTraining
from autoseg.networks import build_network
from autoseg.planning.budget import CASES_FOR_FIT, draft_for_steps, fit_to_budget, training_seconds
from autoseg.planning.case_facts import CaseFacts, ChannelFacts, LabelInCase, measure_case
from autoseg.planning.fingerprint import summarise
from autoseg.planning.folds import Split
from autoseg.planning.overhead import Timing, overhead_seconds, prediction_seconds
from autoseg.planning.planner import draft_plan
from autoseg.planning.recipes import PUBLISHED, load_recipe
from autoseg.planning.rules import MINUTE_OF_COMPUTE

CT, MRI, PET = (-1000, -1000, -100, 0, 50, 200, 900), (0, 5, 80, 200, 350, 600, 900), (0, 0, 0.1, 0.4, 0.7, 2, 8)


def fingerprint(shape, spacing, lesion_mm, channel="CT", levels=(CT,)):
    volume, body = np.pi / 6 * lesion_mm**3 / 1000, np.multiply(shape, spacing)
    cases = {
        f"case{index}": CaseFacts(
            shape=shape,
            spacing_mm=spacing,
            body_mm=body.tolist(),
            voxel_digest=str(index),
            channels=[
                ChannelFacts(
                    percentiles=scan, foreground_mean=scan[-2], foreground_sd=scan[-2] / 4, labels_in_air=False
                )
            ],
            labels=[
                LabelInCase(
                    volume_ml=volume,
                    image_share=1000 * volume / body.prod(),
                    lesion_count=1,
                    lesion_ml=[volume],
                    extent_mm=np.maximum(spacing, lesion_mm).tolist(),
                    offset_mm=[(-1) ** index * 5] * 3,
                    round_trip_mm=(max(lesion_mm / 20, min(spacing)), max(lesion_mm / 13, min(spacing))),
                )
            ],
        )
        for index, scan in enumerate(levels * (20 // len(levels)))
    }
    return summarise(cases, [channel], TUMOUR)


def plan_for(facts, minutes=2, most_step_voxels=4e7):
    return draft_plan(facts, minutes * MINUTE_OF_COMPUTE, most_step_voxels, None, (16, 4), 0)


LARGE_TUMOUR = fingerprint((70, 200, 200), (3, 1, 1), 80)
NODULE_CROPS = fingerprint((12, 40, 40), (2.5, 0.7, 0.7), 8)
WHOLE_CHEST = fingerprint((100, 512, 512), (3, 0.8, 0.8), 28)
MICROMETASTASES = fingerprint((150, 240, 240), (1, 1, 1), 4, "T1", (MRI,))
WHOLE_HEAD = fingerprint((36, 220, 220), (5, 1, 1), 55, "FLAIR", (MRI,))
THICK_STACK = fingerprint((10, 220, 220), (10, 1.5, 1.5), 50, "cine", (MRI,))


def test_different_fingerprints_get_different_plans():
    large, crops, tiny = map(plan_for, (LARGE_TUMOUR, NODULE_CROPS, MICROMETASTASES))
    assert min(large.spacing) > 3 and crops.spacing == (2.5, 0.7, 0.7) and tiny.spacing == (1, 1, 1)
    assert len({plan.patch_size for plan in (large, crops, plan_for(THICK_STACK))}) == 3
    assert (large.loss, tiny.loss) == ("dice_cross_entropy", "dice_balanced_cross_entropy")
    assert (large.normalisation[0].scheme, tiny.normalisation[0].scheme) == ("hounsfield", "zscore")
    assert tiny.foreground_share > large.foreground_share


def test_many_labels_get_more_of_the_patches():
    labels = dict.fromkeys("abcde", MICROMETASTASES.common_labels[0])
    many = MICROMETASTASES.model_copy(update={"labels": labels})
    assert plan_for(many).foreground_share > plan_for(MICROMETASTASES).foreground_share


def test_normalisation_is_frozen_early_unless_every_batch_is_alike():
    pet = plan_for(fingerprint((60, 40, 40), (3.3, 5, 5), 80, "PET", (PET,)))
    crops = plan_for(fingerprint((32, 40, 32), (1, 1, 1), 16, "T1", (MRI,)))
    assert crops.frozen_norm_share < 0.5 < min(pet.frozen_norm_share, plan_for(MICROMETASTASES).frozen_norm_share)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_recipe_keeps_none_of_the_planners_devices(name):
    draft = plan_for(WHOLE_CHEST, 1000)
    plan = load_recipe(name).apply(draft, WHOLE_CHEST)
    assert draft.locator and draft.look_alike_share and draft.frozen_norm_share and draft.levels[-1].dropout
    assert not (plan.locator or plan.look_alike_share or plan.frozen_norm_share or plan.levels[-1].dropout)
    assert draft.test_shifts and not plan.test_shifts
    assert load_recipe(name).sets_network and load_recipe(name).apply(plan_for(WHOLE_CHEST), WHOLE_CHEST).start is None


def test_thick_slices_are_neither_pooled_nor_tilted():
    plan = plan_for(THICK_STACK)
    assert plan.patch_size[0] == 1 and plan.batch_size > 2 and plan.spacing[0] == 10
    assert all(level.kernel == (1, 3, 3) and level.stride[0] == 1 for level in plan.levels)
    assert plan.augmentation.rotation_degrees[0] > 0 and plan.augmentation.rotation_degrees[1:] == (0, 0)


def test_a_thick_axis_waits_for_the_finer_ones():
    levels = plan_for(NODULE_CROPS).levels
    assert (levels[0].kernel, levels[1].stride, levels[1].kernel) == ((1, 3, 3), (1, 2, 2), (3, 3, 3))


def test_only_a_small_target_in_a_large_scan_gets_a_coarse_stage():
    plan = plan_for(WHOLE_CHEST, 10)
    assert np.prod(plan.locator.spacing) > 4 * np.prod(plan.spacing)
    assert plan.look_alike_share > 0 == plan.networks["locator"].look_alike_share
    assert plan_for(LARGE_TUMOUR).locator is None and plan_for(MICROMETASTASES).locator is None


def test_stacks_cut_in_different_planes_get_no_thick_axis():
    other = fingerprint((220, 10, 220), (1.5, 10, 1.5), 50, "cine", (MRI,))
    cases = {**THICK_STACK.cases, **{f"other{name}": case for name, case in list(other.cases.items())[:6]}}
    plan = plan_for(summarise(cases, ["cine"], TUMOUR))
    assert max(plan.spacing) == min(plan.spacing) < 4


def test_scans_too_large_to_validate_at_their_own_spacing_are_searched_coarsely():
    plan = plan_for(fingerprint((600, 512, 512), (0.7, 0.7, 0.7), 4), minutes=1)
    assert plan.spacing == (0.7, 0.7, 0.7) and min(plan.locator.spacing) > 1


def test_a_long_budget_buys_resolution_network_and_a_second_architecture():
    short, hour, day = (plan_for(LARGE_TUMOUR, minutes) for minutes in (1, 12, 20_000))
    assert short.spacing[1] > hour.spacing[1] > day.spacing[1] == 1
    assert short.steps < hour.steps < day.steps
    assert day.levels[-1].width > short.levels[-1].width and len(day.levels) > len(short.levels)
    assert day.levels[-1].dropout > 0 == day.levels[0].dropout == short.levels[-1].dropout
    assert short.second_architecture is None and day.second_architecture == "msdensenet"


def test_a_second_architecture_waits_until_each_case_has_been_seen_often():
    few, many = (draft_plan(LARGE_TUMOUR, 20 * MINUTE_OF_COMPUTE, 4e7, None, (n, 4), 0) for n in (16, 2000))
    assert few.architectures == ("denseunet", "msdensenet") and many.architectures == ("denseunet",)
    assert few.steps < many.steps


@given(
    st.tuples(*[st.sampled_from([1, 3, 10, 33, 100, 512])] * 3).filter(lambda shape: np.prod(shape) >= 1000),
    st.tuples(*[st.sampled_from([0.3, 0.8, 1, 3, 5, 10])] * 3),
    st.sampled_from([2, 8, 30, 120]),
    st.sampled_from([0.01, 1, 100, 1e5]),
)
def test_every_fingerprint_gets_a_valid_plan_that_fits_the_memory(shape, spacing, lesion_mm, minutes):
    plan = plan_for(fingerprint(shape, spacing, lesion_mm), minutes, most_step_voxels=2e6)
    assert Plan.model_validate_json(plan.model_dump_json()) == plan
    assert all(planned >= native for planned, native in zip(plan.spacing, spacing, strict=True))
    assert plan.batch_size * np.prod(plan.patch_size) <= 1.6 * 2e6
    both = with_imagenet(fingerprint(shape, spacing, lesion_mm), minutes)
    assert Plan.model_validate_json(both.model_dump_json()) == both


@pytest.mark.parametrize(
    ("channel", "levels", "scheme"),
    [
        ("CT", (CT,), "hounsfield"),
        ("channel_0", (CT,), "hounsfield"),
        ("CT", (MRI,), "fixed"),
        ("CT", (PET,), "fixed"),
        ("CT", (tuple(np.add(CT, 1024)),), "fixed"),
        ("CT", (*[CT] * 19, tuple(np.add(CT, 1024))), "hounsfield"),
        ("CT", (*[CT] * 3, (10, 20, 40, 60, 80, 110, 150)), "hounsfield"),
        ("PET", (PET,), "fixed"),
        ("PET", (*[PET] * 19, tuple(np.multiply(PET, 3000))), "fixed"),
        ("PET", (PET, tuple(np.multiply(PET, 3000))), "zscore"),
        ("T2", (MRI,), "zscore"),
    ],
)
def test_normalisation_follows_the_values_and_not_only_the_name(channel, levels, scheme):
    assert plan_for(fingerprint((50, 50, 50), (3, 3, 3), 40, channel, levels)).normalisation[0].scheme == scheme


def timed(cores, **step_seconds):
    return Timing(step_seconds, {name: seconds / 2e5 for name, seconds in step_seconds.items()}, cores)


def test_a_cascades_validation_follows_the_lesions_and_not_the_scan():
    cascade, cases = plan_for(WHOLE_CHEST), list(WHOLE_CHEST.cases.values())
    crowded = [c.model_copy(update={"labels": [c.labels[0].model_copy(update={"lesion_count": 999})]}) for c in cases]
    timing, alone = timed(1, denseunet=0.5, locator=0), cascade.model_copy(update={"locator": None})
    few, many, everywhere = (
        overhead_seconds(*each, timing) for each in ((cascade, cases), (cascade, crowded), (alone, cases))
    )
    assert 3 * few < many == pytest.approx(everywhere)


def test_steps_fill_the_budget_and_no_more():
    ids = list(LARGE_TUMOUR.cases)
    splits = [Split(train=ids[:10], val=ids[10:]), Split(train=ids[10:], val=ids[:10])]
    for budget, least in ((120, 0.7), (3600, 0.85)):
        plan = fit_to_budget(plan_for(LARGE_TUMOUR), budget, timed(2, denseunet=0.05), LARGE_TUMOUR, splits)
        assert least * budget < 2 * plan.steps * 0.05 < 0.96 * budget


def test_self_training_pays_for_the_labelled_cases_that_a_fold_checks_itself_on():
    ids, timing = list(LARGE_TUMOUR.cases), timed(2, denseunet=0.05)
    splits, cases = [Split(train=ids[:10], val=ids[10:])], list(LARGE_TUMOUR.cases.values())
    draft = plan_for(LARGE_TUMOUR).model_copy(update={"test_mirror_axes": (), "test_shifts": False})
    teaching = draft.model_copy(update={"self_training": SelfTraining(rounds=6, scans=1)})
    plain, taught = (fit_to_budget(each, 3600, timing, LARGE_TUMOUR, splits).steps for each in (draft, teaching))
    contours = 5 * (1 + CASES_FOR_FIT)
    assert (plain - taught + 1) * 0.05 >= contours * prediction_seconds(draft, cases, timing) / len(cases)


def test_a_shrinking_budget_gives_up_mirroring_and_then_shifts():
    ids, draft = list(LARGE_TUMOUR.cases), plan_for(LARGE_TUMOUR)
    splits, timing = [Split(train=ids[:10], val=ids[10:])], timed(2, denseunet=0.5)
    plans = (fit_to_budget(draft, budget, timing, LARGE_TUMOUR, splits) for budget in np.geomspace(3600, 10, 30))
    stages = dict.fromkeys((plan.tested_mirror_axes, plan.test_shifts) for plan in plans)
    assert list(stages) == [((0, 1, 2), True), ((), True), ((), False)]
    assert fit_to_budget(draft, 10, timing, LARGE_TUMOUR, splits, fixed=["test_mirror_axes"]).test_shifts


def with_imagenet(facts, minutes, available=True):
    return draft_plan(facts, minutes * MINUTE_OF_COMPUTE, 4e7, None, (16, 4), 0, lambda: available)


def test_a_slice_network_takes_half_the_time_where_its_weights_can_be_had():
    alone, both = with_imagenet(WHOLE_HEAD, 1, available=False), with_imagenet(WHOLE_HEAD, 1)
    assert alone.slices is None and "out of reach" in alone.reasons["slices"]
    assert both.steps == pytest.approx(alone.steps / 2, abs=1) and both.slices.spacing[1] < both.spacing[1]
    ids = list(WHOLE_HEAD.cases)
    timing, splits = timed(2, denseunet=0.05, slices=0.2), [Split(train=ids[:16], val=ids[16:])]
    fitted = fit_to_budget(both, 600, timing, WHOLE_HEAD, splits)
    assert fitted.steps * 0.05 == pytest.approx(fitted.slices.steps * 0.2, rel=0.01)
    assert 0.8 * 600 < 2 * fitted.steps * 0.05 < 0.96 * 600


def test_the_encoder_is_partly_frozen_only_while_steps_are_few():
    short, long = (with_imagenet(WHOLE_HEAD, minutes).slices for minutes in (0.5, 20))
    assert (short.wiring.frozen_levels, long.wiring.frozen_levels) == (2, 0)
    four = WHOLE_HEAD.model_copy(update={"channels": WHOLE_HEAD.channels * 4})
    assert with_imagenet(four, 0.5).slices.wiring.frozen_levels == 0


def test_crops_get_a_slice_network_on_a_short_budget_only_in_mri():
    mri = fingerprint((70, 200, 200), (3, 1, 1), 80, "T2", (MRI,))
    assert with_imagenet(mri, 0.5).slices and not with_imagenet(LARGE_TUMOUR, 0.5).slices


def test_slices_lie_in_the_plane_that_was_acquired():
    sagittal = fingerprint((200, 200, 30), (0.8, 0.8, 4), 40, "T2", (MRI,))
    fine_axial = fingerprint((120, 128, 128), (2.5, 4, 4), 80)
    assert [with_imagenet(facts, 10).slices.patch_size.index(1) for facts in (sagittal, fine_axial)] == [2, 0]


def test_coarse_scans_are_interpolated_by_the_slice_network_and_not_in_the_cache():
    plan = with_imagenet(fingerprint((120, 128, 128), (2.5, 4, 4), 80), 10).networks["slices"]
    assert plan.spacing[1:] == (4, 4) and plan.levels[0].stride == (1, 1, 1)
    assert build_network(plan, TUMOUR)(torch.zeros(2, 1, *plan.patch_size)).shape == (2, 2, *plan.patch_size)


def test_weights_that_would_not_be_used_are_not_asked_for():
    for facts, minutes in ((WHOLE_HEAD, 0.02), (fingerprint((120, 128, 128), (2.5, 4, 4), 80), 1), (WHOLE_CHEST, 10)):
        assert draft_plan(facts, minutes * MINUTE_OF_COMPUTE, 4e7, None, (16, 4), 0, pytest.fail).slices is None


def test_a_step_count_is_kept_and_sizes_the_plan():
    few, many = (
        draft_for_steps(lambda compute: plan_for(LARGE_TUMOUR, compute / MINUTE_OF_COMPUTE), n) for n in (300, 50_000)
    )
    assert (few.steps, many.steps) == (300, 50_000) and few.spacing[1] > many.spacing[1]


@pytest.mark.parametrize(("text", "seconds"), [("30s", 30), ("20m", 1200), ("1.5H", 5400), ("1h 30 min", 5400)])
def test_budgets_are_read_as_people_type_them(text, seconds):
    assert parse_budget(text) == seconds


@pytest.mark.parametrize("text", ["30", "", "0s", "-5m", "5ms", "1,5h", "soon"])
def test_an_unclear_budget_is_refused(text):
    with pytest.raises(InputError, match="unit"):
        parse_budget(text)


def measured(labels, places, radius_mm=6):
    """A fingerprint of cases whose labels are balls at the given offsets from the middle of an off-centre body."""
    shape, spacing, middle = (30, 40, 60), (2, 1.5, 1.5), np.array([30, 30, 35])
    image = 100.0 * ball(shape, middle, 28, spacing)
    cases = {}
    for index, offsets in enumerate(places):
        mask = np.zeros(shape, np.uint8)
        for value, offset in offsets:
            mask[ball(shape, middle + offset, radius_mm, spacing)] = value
        cases[str(index)] = measure_case([image + index * (mask > 0)], mask, Grid.canonical(shape, spacing), labels)
    return summarise(cases, ["T2"], labels)


def test_the_fingerprint_measures_balls_in_millimetres():
    facts = measured(TUMOUR, [[(1, (0, 0, 13)), (1, (0, 0, -13))]] * 2, radius_mm=9)
    tumour, ball_ml = facts.labels["tumour"], 4 / 3 * np.pi * 0.9**3
    assert tumour.volume_ml.median == pytest.approx(2 * ball_ml, rel=0.04)
    assert tumour.largest_lesion_ml.median == pytest.approx(ball_ml, rel=0.04)
    assert [axis.median for axis in tumour.extent_mm] == pytest.approx([18] * 3, abs=2)
    assert tumour.image_share.median == pytest.approx(2000 * ball_ml / (60 * 60 * 90), rel=0.04)
    assert tumour.lesions_per_case.median == 2 and not tumour.single_lesion
    assert [axis.median for axis in facts.extent_mm] == [60, 60, 90] and facts.channels[0].foreground_mean == 100.5


EITHER_SIDE = [[(1, (0, 0, side * 12))] for side in (1, -1) * 4]


@pytest.mark.parametrize(
    ("labels", "places", "mirrored"),
    [
        (TUMOUR, EITHER_SIDE, (0, 1, 2)),
        (TUMOUR, [[(1, (0, 0, 10))]] * 8, (0, 1)),
        (label_set(a=1, b=2), [[(1, (0, at - 6, 0)), (2, (0, at + 6, 0))] for at in (-12, 12) * 4], (0, 2)),
        *((label_set(**{name: 1}), EITHER_SIDE, (0, 1)) for name in ("Parotid_L", "rightKidney", "LEFTLUNG", "Rt hip")),
        *((label_set(**{name: 1}), EITHER_SIDE, (0, 1, 2)) for name in ("Liver", "GTV_rectal", "bright lesion")),
    ],
)
def test_no_mirroring_where_a_label_is_tied_to_a_side(labels, places, mirrored):
    plan = plan_for(measured(labels, places))
    assert plan.mirror_axes == plan.tested_mirror_axes == mirrored


@pytest.mark.parametrize(
    ("channels", "label_at", "schemes", "skips"),
    [
        ({"T1": (0, 300)}, 30, ["masked_zscore"], True),
        ({"T1": (0, 300)}, 5, ["masked_zscore"], False),
        ({"T2": (3, 300), "T1": (0, 300)}, 30, ["zscore", "masked_zscore"], False),
        ({"prior": (0, 1)}, 30, ["zscore"], False),
        ({"T1": (3, 300)}, 30, ["zscore"], False),
        ({"PET": (0.1, 2), "CT": (-1000, 40)}, 30, ["fixed", "hounsfield"], True),
    ],
)
def test_the_body_is_what_preprocessing_will_keep(channels, label_at, schemes, skips):
    shape = (60, 60, 60)
    body, mask = ball(shape, (30, 30, 30), 15), ball(shape, (label_at, 30, 30), 4).astype(np.uint8)
    texture = np.random.default_rng(0).integers(20, size=shape)
    images = [np.where(body, inside + texture * (inside > 10), outside) for outside, inside in channels.values()]
    case = measure_case(images, mask, Grid.canonical(shape, (1, 1, 1)), TUMOUR)
    plan = plan_for(facts := summarise({"a": case, "b": case}, list(channels), TUMOUR))
    assert [rule.scheme for rule in plan.normalisation] == schemes and plan.skip_air == skips
    assert [side.median for side in facts.body_mm] == pytest.approx([32 if skips else 60] * 3, abs=2)


def test_a_budget_that_must_be_stretched_is_planned_for_as_stretched():
    splits, timing = [Split(train=["case0"], val=list(WHOLE_CHEST.cases)[1:])], timed(1, denseunet=0.01)
    plan = fit_to_budget(
        plan_for(LARGE_TUMOUR).model_copy(update={"spacing": (9, 9, 9)}), 5, timing, WHOLE_CHEST, splits
    )
    assert training_seconds(5, WHOLE_CHEST, splits, 1) == pytest.approx(plan.steps * 0.01, rel=0.5)
    assert plan.steps * 0.01 > 10 and training_seconds(3600, WHOLE_CHEST, splits, 1) == 0.9 * 3600
