"""The planner's rules: pure functions from the fingerprint and the affordable compute to a value and its reason.

Compute is counted in voxels that the standard network could train on, per fold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.core.geometry import AXES
from autoseg.core.network_config import Level
from autoseg.core.plans import Augmentation, Loss, Normalisation, Start
from autoseg.planning.fingerprint import ChannelSummary, Fingerprint, medians, outlining_channel

MINUTE_OF_COMPUTE = 1.5e8
"""What two recent CPU cores get through in a minute."""
MSDENSENET_COST = 0.55
"""Of DenseUnet's step, with the same levels."""
MOST_FROZEN_STEPS = 7000
STEPS_WORTH_DROPOUT = 2500
MANY_CASES = 100
MANY_LABELS = 5
SOFT_TISSUE_HU = 60
"""The narrowest CT window, as a spread about its centre, still tells fat, fluid and muscle apart."""
EPOCHS_WORTH_MIRRORING = 50
MOST_ASYMMETRY = 0.08
SMALL_SHARE = 0.02
BALANCED_SHARE = 0.25
NAMED_NORMALISATIONS = {
    "nonorm": Normalisation(scheme="fixed", compress=False),
    "rescale_to_0_1": Normalisation(scheme="range", compress=False),
    "rgb_to_0_1": Normalisation(scheme="fixed", scale=255, compress=False),
}


@dataclass(frozen=True)
class Decision[T]:
    value: T
    reason: str


@dataclass(frozen=True)
class Size:
    """How large a step the compute pays for."""

    step_voxels: float
    width: float
    layers: int


def choose_size(compute: float, most_step_voxels: float) -> Size:
    """More compute buys steps, voxels a step and width together, as none of them pays for long alone."""
    minutes = compute / MINUTE_OF_COMPUTE
    width, layers = (1, 2) if minutes < 30 else (1.5, 2) if minutes < 500 else (2, 2) if minutes < 8000 else (2, 3)
    wanted = 140_000 * math.sqrt(minutes) / width
    return Size(float(np.clip(wanted, 30_000, min(most_step_voxels / width, 6e6))), width, layers)


def choose_batch_size(patch_size: tuple[int, ...], size: Size) -> Decision[int]:
    """Voxels that the patch has no use for go half into the batch and half into more steps."""
    if min(patch_size) == 1:
        return Decision(
            round(np.clip(math.sqrt(8 * size.step_voxels / math.prod(patch_size)), 4, 64)), "single slices are small"
        )
    count = int(np.clip(math.sqrt(2 * size.step_voxels / math.prod(patch_size)), 2, 32))
    if count == 2:
        return Decision(2, "the smallest that batch normalisation works with, for the most steps")
    return Decision(count, "patches are small, so several fill a step")


def choose_normalisation(channel: ChannelSummary) -> Decision[Normalisation]:
    if named := NAMED_NORMALISATIONS.get(channel.name.lower()):
        return Decision(named, f"the name {channel.name} asks for it, as in nnU-Net")
    if channel.hounsfield:
        centre, scale = round(channel.foreground_mean), round(max(channel.foreground_sd, SOFT_TISSUE_HU))
        return Decision(
            Normalisation(scheme="hounsfield", centre=centre, scale=scale),
            f"{channel.name} is in Hounsfield units, so every scan gets one window, on the labels' {centre} ± {scale}",
        )
    if channel.uptake:
        knee = float(f"{channel.foreground_mean / 6:.2g}")
        return Decision(
            Normalisation(scheme="fixed", scale=knee),
            f"{channel.name} is uptake in one unit, which a per-scan scale would hide; compressed above {knee:g}",
        )
    if channel.other_unit:
        # A prior map can be constant inside the labels.
        spread = max(channel.foreground_sd, 0.02 * (channel.brightest.median - channel.darkest.median)) or 1
        rule = Normalisation(
            scheme="fixed", centre=float(f"{channel.foreground_mean:.3g}"), scale=float(f"{spread:.2g}")
        )
        return Decision(
            rule,
            f"{channel.name} is not in Hounsfield units, but as in nnU-Net its name asks for one scale for all scans, "
            f"on the labels' {rule.centre:g} ± {rule.scale:g}",
        )
    if channel.masked:
        reason = f"{channel.name} is zero around the tissue, so each scan is standardised by its other voxels"
        return Decision(Normalisation(scheme="masked_zscore"), reason)
    return Decision(Normalisation(scheme="zscore"), f"{channel.name} has no fixed scale, so each scan is standardised")


def choose_skip_air(fingerprint: Fingerprint) -> Decision[bool]:
    outline = outlining_channel(fingerprint.channels)
    if outline is None:
        return Decision(False, "no channel tells air from tissue for certain")
    if outline.labels_in_air:
        return Decision(False, "some labels lie outside the body")
    return Decision(True, "the labels keep out of the air around the body")


def choose_frozen_norm_share(
    fingerprint: Fingerprint, normalisation: Sequence[Normalisation], patch_mm: np.ndarray, steps: int
) -> Decision[float]:
    """A network that learns on a small batch's own statistics comes to rely on them, and prediction has none."""
    if patches_a_scan(fingerprint, patch_mm) < 2 and all("zscore" in rule.scheme for rule in normalisation):
        return Decision(0.25, "every batch has nearly the same statistics, so they are frozen late")
    share = round(float(np.clip(MOST_FROZEN_STEPS / steps, 0.25, 0.7)), 2)
    return Decision(share, "patches differ in brightness, so the network needs time to learn with fixed statistics")


def choose_levels(levels: Sequence[Level], architecture: str, steps: int) -> Decision[tuple[Level, ...]]:
    reason = "pooled until a few voxels remain, thick axes last; the width follows the budget"
    dropout = 0.25 if steps >= STEPS_WORTH_DROPOUT and architecture == "denseunet" else 0
    deep = (level.model_copy(update={"dropout": dropout}) for level in levels[2:])
    if dropout:
        reason += "; dropout keeps the deep ones from overfitting"
    return Decision((*levels[:2], *deep), reason)


def choose_loss(fingerprint: Fingerprint, patch_mm: np.ndarray) -> Decision[Loss]:
    labels = fingerprint.common_labels
    share = min(
        1000 * label.volume_ml.median / np.maximum(patch_mm, medians(label.extent_mm)).prod() for label in labels
    )
    if share < SMALL_SHARE:
        reason = f"a label fills {share:.2%} of a patch, and could be lost early unless every label counts alike"
        return Decision("dice_balanced_cross_entropy", reason)
    if min(label.image_share.low for label in labels) > BALANCED_SHARE:
        return Decision("cross_entropy", "every label fills a quarter of its scans, so there is no imbalance to offset")
    return Decision("dice_cross_entropy", "Dice offsets the background's bulk, and cross-entropy steadies it")


def choose_foreground_share(fingerprint: Fingerprint, patch_mm: np.ndarray, batch_size: int) -> Decision[float]:
    patches = patches_a_scan(fingerprint, patch_mm)
    if patches < 8:
        return Decision(0.33, "most patches meet a label anyway")
    if (count := len(fingerprint.common_labels)) >= MANY_LABELS:
        return Decision(0.8, f"{count} labels share the patches, and each one's show the others what they are not")
    share = 0.5 if batch_size < 4 else 0.7
    return Decision(share, f"a scan holds {patches:.0f} patches, and few would meet a label by chance")


def choose_mirror_axes(fingerprint: Fingerprint, epochs: float) -> Decision[tuple[int, ...]]:
    if len(fingerprint.cases) >= MANY_CASES and epochs < EPOCHS_WORTH_MIRRORING:
        return Decision(
            (), f"each of many cases is seen under {EPOCHS_WORTH_MIRRORING} times, so mirror images would slow learning"
        )
    ties = {
        axis: f"the anatomy is asymmetric along {AXES[axis]}, where mirroring takes {loss:g} off the cases' correlation"
        for axis, loss in enumerate(fingerprint.asymmetry)
        if loss > MOST_ASYMMETRY
    }
    for name, label in fingerprint.labels.items():
        for axis, evidence in label.sides.items():
            ties[AXES.index(axis)] = f"{name} is tied to a side along {axis}, by {evidence}"
    reason = (
        "; ".join(ties[axis] for axis in sorted(ties)) or "the anatomy is symmetric, and no label is tied to a side"
    )
    return Decision(tuple(axis for axis in range(3) if axis not in ties), reason)


def learning_rate(steps: int) -> float:
    return float(f"{0.02 * min((2000 / steps) ** 0.3, 1):.2g}")


def choose_start(size: Size) -> Decision[Start | None]:
    if size.width != 1:
        return Decision(None, "there are pretrained weights only for the standard width")
    return Decision("synthetic", "pretrained on generated volumes, and on no patient")


def choose_augmentation(
    spacing: np.ndarray, patch_size: tuple[int, ...], epochs: float, cuts: bool
) -> Decision[Augmentation]:
    """`epochs` is how often training sees each labelled case. The more often, the more it must be varied."""
    strength = float(np.clip(math.log10(max(epochs, 1)) / 2, 0.4, 1.5))
    patch_mm = spacing * patch_size
    # A rotation about one axis mixes the other two, which must be alike in spacing and in length.
    rotatable = [
        np.ptp(np.log(np.delete(spacing, axis))) < math.log(2.5)
        and np.ptp(np.log(np.delete(patch_mm, axis))) < math.log(3)
        for axis in range(3)
    ]
    augmentation = Augmentation(
        rotation_degrees=[round(20 * strength) * free for free in rotatable],
        single_axis=True,
        zoom=round(1 + 0.2 * strength, 2),
        stretch=round(1 + 0.05 * strength, 2),
        spatial_share=round(min(0.7 * strength, 0.9), 2),
        cut_share=0.3 if cuts else 0,
        gain=round(1 + 0.15 * strength, 2),
        offset=round(0.1 * strength, 2),
        noise=round(0.1 * strength, 2),
    )
    word = "light" if strength < 0.8 else "moderate" if strength < 1.2 else "strong"
    return Decision(augmentation, f"{word}, as each case is seen about {epochs:.0f} times")


def count_epochs(fingerprint: Fingerprint, patches: float, patch_mm: np.ndarray, cases: float) -> float:
    """About how often training on so many patches sees each case's lesion."""
    return patches / cases * float(np.minimum(patch_mm / fingerprint.lesion_extent_mm, 1).prod())


def patches_a_scan(fingerprint: Fingerprint, patch_mm: np.ndarray) -> float:
    return float(np.maximum(medians(fingerprint.body_mm) / patch_mm, 1).prod())


def times(values: np.ndarray | tuple[float, ...]) -> str:
    return " x ".join(f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values)
