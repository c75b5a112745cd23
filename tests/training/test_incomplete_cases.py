"""Training on cases that lack labels or channels, and on labels that overlap freely."""

import numpy as np
import pytest
import torch
from builders import ball, cache_case, dice, label_set, make_plan

from autoseg.core.geometry import Grid, whole
from autoseg.core.labels import RoiSettings
from autoseg.core.plans import Normalisation
from autoseg.networks import label_probabilities
from autoseg.networks.pretrained import SYNTHETIC_STEMS, synthetic_start
from autoseg.preprocessing.cache import CachedCase, fractions
from autoseg.preprocessing.transform import Placement, label_to_network, to_network
from autoseg.runtime.devices import choose_device
from autoseg.training.augmentation import Augmenter
from autoseg.training.loader import CaseStore, PatchLoader
from autoseg.training.losses import segmentation_loss
from autoseg.training.sampling import PatchSampler
from autoseg.training.trainer import Job, Trainer

CPU, SHAPE = choose_device("cpu"), (16, 16, 16)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
]
UNKNOWN = {"roi": RoiSettings(absent="unknown")}
TWO = label_set(bright=1, dark=2)
PARTIAL = TWO.model_copy(update={"labels": tuple(label.model_copy(update=UNKNOWN) for label in TWO.labels)})


@pytest.mark.parametrize("regions", [False, True])
def test_an_unknown_label_costs_what_a_network_without_it_would(regions):
    logits = torch.randn(1, 4 - regions, 3, 3, 3, dtype=torch.float64)
    classes = torch.randint(3, (1, 1, 3, 3, 3))
    target = torch.cat([classes == 1, classes == 2, classes == 3, classes >= 0], dim=1).double()
    # Under a softmax, the unknown label's probability joins the background's.
    fewer = logits[:, :2] if regions else torch.cat([logits[:, [0, 3]].logsumexp(1, keepdim=True), logits[:, 1:3]], 1)
    for kind, weight in (("cross_entropy", 2 / 3 if regions else 1), ("dice", 2 / 3)):
        loss = segmentation_loss(logits, target, kind, regions, known=torch.tensor([[1.0, 1, 0]]))
        assert loss == pytest.approx(weight * segmentation_loss(fewer, target[:, [0, 1, 3]], kind, regions))


def test_a_few_stray_voxels_of_a_label_that_the_batch_lacks_cost_less_than_never_component_it():
    def loss(drawn, predicted):
        target, logits = torch.zeros(1, 3, 32, 32, 32), torch.full((1, 2, 32, 32, 32), -20.0)
        target[0, 2], target[0, 0, :8], target[0, 1, 16, 16, :drawn] = 1, 1, 1
        logits[0, 0, :8], logits[0, 1, 16, 16, :predicted] = 20, 20
        return segmentation_loss(logits, target, "dice_balanced_cross_entropy", regions=True)

    assert loss(30, 30) < 1e-6 < loss(0, 5) < loss(30, 0) / 10


def two_balls(seed):
    random = np.random.default_rng(seed)
    masks = [ball(SHAPE, (depth, *random.uniform(5, 11, 2)), 3.5) for depth in random.permutation([4, 12])]
    return (3.0 * masks[0] - 3.0 * masks[1] + random.normal(0, 1, SHAPE)).astype(np.float32), masks


def mostly_unlabelled(folder, labels, plan):
    """Ten cases that show both balls, of which only two have the dark one contoured."""
    cases = []
    for seed in range(10):
        image, (bright, dark) = two_balls(seed)
        cases.append(cache_case(folder / str(seed), image, labels.paint([bright, dark & (seed < 2)]), plan, labels))
    return cases


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("labels", [PARTIAL, PARTIAL.with_overlap_codes()], ids=["classes", "regions"])
def test_a_label_is_learned_from_the_few_cases_that_have_it(tmp_path, labels, device):
    plan, device = make_plan(steps=80), choose_device(device)
    cases = mostly_unlabelled(tmp_path, labels, plan)
    trainer = Trainer(Job(plan, labels, 0, cases[:9], cases[9:]), device, CaseStore(device))
    while not trainer.finished:
        trainer.advance()
    image = torch.tensor(cases[9].image[None]).to(device.place, torch.float32)
    found = label_probabilities(trainer.network.eval()(image), labels)[0].cpu() > 0.5
    assert min(map(dice, found.numpy(), two_balls(9)[1], strict=True)) > 0.75
    assert trainer.history[-1].validation_dice[1] is None


def test_each_label_gets_its_share_of_the_patches(tmp_path):
    plan = make_plan(foreground_share=0)
    sampler = PatchSampler(mostly_unlabelled(tmp_path, PARTIAL, plan), plan, (0,))
    drawn = np.concatenate([sampler.draw(step).cases for step in range(300)])
    assert np.mean(drawn < 2) == pytest.approx(0.5 + 0.5 * 0.2, abs=0.06)


def test_a_label_that_no_training_case_has_is_learned_as_absent_and_not_validated(tmp_path):
    plan = make_plan()
    cases = mostly_unlabelled(tmp_path, PARTIAL, plan)[2:]
    assert PatchSampler(cases, plan, (0,)).known.all()
    assert not PatchSampler(cases, plan, (0,), augment=False).known[:, 1].any()


def test_freely_overlapping_labels_reach_the_loss_as_their_fractions(tmp_path):
    random, shape = np.random.default_rng(0), (32, 32, 32)
    masks = np.array([ball(shape, random.uniform(8, 24, 3), random.uniform(5, 10)) for _ in range(30)])
    labels = label_set(**{f"s{value}": value for value in range(1, 31)}).model_copy(update={"ignore_value": 31})
    labels, masks[:, :2] = labels.with_overlap_codes(), False
    label_map = labels.paint(masks)
    label_map[:2] = 31
    exact = label_to_network(label_map, labels, Placement(shape, shape, whole(shape), (1, 1, 1)))
    assert np.array_equal(fractions(exact, labels), [*masks, label_map != 31])
    assert np.array_equal(fractions(exact, labels, 17), [masks[17], label_map != 31])

    plan = make_plan(spacing=(2, 2, 2))
    case = cache_case(tmp_path, random.normal(size=shape), label_map, plan, labels)
    shares, expected = fractions(case.classes, labels), masks.reshape(30, *(16, 2) * 3).mean(axis=(2, 4, 6))
    assert np.abs(shares[:-1] - expected).sum() < 0.03 * expected.sum()
    sampler = PatchSampler([case], plan, (0,), augment=False)
    loader = PatchLoader(sampler, CaseStore(CPU), CPU.place)
    loader.step = next(step for step in range(200) if (sampler.draw(step).centres[0] == 7.5).all())
    np.testing.assert_allclose(Augmenter(plan, labels, CPU.place)(next(loader))[1][0], shares, atol=1e-4)


def test_optional_channels_are_dropped_as_they_are_missing_at_prediction(tmp_path):
    rules = [Normalisation(scheme="fixed", centre=5), Normalisation(scheme="zscore")]
    plan, cases = make_plan(normalisation=rules, optional_channels=(0, 1)), []
    image, (mask, _) = two_balls(0)
    for name, channels in (("whole", [image, image]), ("lacking", [np.zeros(SHAPE), image])):
        array, placement = to_network(channels, Grid.canonical(SHAPE, (1, 1, 1)), plan)
        cases.append(CachedCase(tmp_path / name))
        cases[-1].write(array, label_to_network(mask.astype(np.uint8), TWO, placement), placement, TWO)
    assert not cases[1].image[0].any()

    def shown(case):
        loader = PatchLoader(PatchSampler([case], plan, (0,)), CaseStore(CPU), CPU.place)
        augment, noise = Augmenter(plan, TWO, CPU.place), torch.randn(2, 2, *SHAPE)
        return torch.cat([augment(next(loader), noise)[0].flatten(2).any(dim=2) for _ in range(40)]).numpy()

    whole_case = shown(cases[0])
    assert whole_case.any(axis=1).all() and whole_case.all(axis=1).mean() == 0.5 and not whole_case.all(axis=0).any()
    assert (shown(cases[1]) == [False, True]).all()


def test_a_network_starts_as_the_one_without_its_optional_channels():
    def stem(channels, optional=()):
        levels = [level.model_copy(update={"width": 16}) for level in make_plan().levels]
        rules = [Normalisation(scheme="zscore")] * channels
        return synthetic_start(make_plan(normalisation=rules, optional_channels=optional, levels=levels), TWO)[
            SYNTHETIC_STEMS["denseunet"]
        ]

    assert torch.equal(stem(3, (1,))[:, [0, 2]], stem(2)) and not stem(3, (1,))[:, 1].any()
    assert torch.equal(stem(2, (0, 1)), stem(2))
