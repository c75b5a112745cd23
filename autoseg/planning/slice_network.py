"""The planner's rules for the DenseUnet that starts from ImageNet's weights, and contours slice by slice."""

import math
from collections.abc import Callable

import numpy as np

from autoseg.core.network_config import Level, NetworkConfig
from autoseg.core.plans import SliceNetwork
from autoseg.planning import rules
from autoseg.planning.fingerprint import Fingerprint, medians
from autoseg.planning.patch_rules import Frame, native_spacing
from autoseg.planning.rules import Decision, Size
from autoseg.planning.topology import spacing_at

PIXEL_COST = 1.8
"""What training it on a pixel costs, against the standard network on a voxel."""
FROZEN_SAVING = 1.6
"""How much quicker a step is while the encoder's stem and first block are frozen."""
STEPS_FOR_WHOLE_ENCODER = 1000
FEWEST_STEPS = 50
FEWEST_PIXELS_ACROSS = 48
CROPPED_SHARE = 0.02
"""A label that fills more of its scans than this suggests that they were cropped around it."""
WIDTHS = (16, 32, 64, 96, 96)


def choose_slice_network(
    fingerprint: Fingerprint, main: Frame, size: Size, compute: float, held_out: float, has_weights: Callable[[], bool]
) -> Decision[SliceNetwork | None]:
    """`main` is the main network's frame, and `compute` what each of the two would get. A fold has `held_out` cases."""
    native, scan_mm, coarse = native_spacing(fingerprint), medians(fingerprint.body_mm), main.trunk_mm
    axis = int(native.argmax()) if native.max() > 1.5 * np.median(native) else 0
    in_plane = np.arange(3) != axis
    # The encoder strides from its first layer on, so a fine outline needs pixels that are finer still, even if they
    # are interpolated.
    outline_mm = min(label.round_trip_mm[0].median for label in fingerprint.common_labels)
    pixel_mm = float(f"{max(coarse[in_plane].min() / 2, min(outline_mm / 2, native[in_plane].min())):.2g}")
    # The network interpolates by itself, so that no array is larger than the scan.
    zoom = 2 if native[in_plane].min() > 1.3 * pixel_mm else 1
    spacing = spacing_at(native, zoom * pixel_mm)
    spacing[axis] = min(coarse[axis], spacing_at(native, float(f"{0.75 * outline_mm:.2g}"))[axis])
    context = 2 * fingerprint.lesion_extent_mm[in_plane].max() / pixel_mm
    side = max(min(context, math.sqrt(size.step_voxels / 16), 256), 96)
    pixels = np.minimum(zoom * scan_mm / spacing, side)[in_plane]
    if pixels.min() < FEWEST_PIXELS_ACROSS:
        return Decision(None, "the slices are too small for ImageNet's encoder")
    level_count = 4 + (pixels.min() >= 80)
    patch = np.ones(3, int)
    patch[in_plane] = np.rint(pixels / 2**level_count) * 2**level_count
    batch_size = round(np.clip(0.45 * size.step_voxels / patch.prod(), 8, 48))
    steps = round(compute / (PIXEL_COST * batch_size * patch.prod()))
    short = steps < STEPS_FOR_WHOLE_ENCODER
    # Three colours cannot carry more channels than that, unless the stem learns to mix them.
    frozen = short and len(fingerprint.channels) <= 3
    steps = round(steps * FROZEN_SAVING) if frozen else steps
    if steps < FEWEST_STEPS:
        return Decision(None, "the budget is too short for two networks")
    # About a third of each held-out scan is predicted, and each label's map of it is scored several times.
    if held_out * (scan_mm / spacing).prod() / 3 * (0.5 + len(fingerprint.labels) / 3) > compute:
        return Decision(None, "validating at a finer spacing would take too much of the budget")
    if short and zoom > 1:
        return Decision(None, "the main network sees all the detail that there is, and gains more from the steps")
    cropped = max(label.image_share.median for label in fingerprint.common_labels) > CROPPED_SHARE
    # MRI shows a tumour in one slice. In CT and PET, it takes the shape in three dimensions to tell one.
    needs_depth = all(channel.hounsfield or channel.uptake for channel in fingerprint.channels)
    if short and cropped and needs_depth and rules.patches_a_scan(fingerprint, main.patch_mm) < 2:
        return Decision(None, "the scans are crops that the main network sees whole, and it gains more from the steps")
    if not has_weights():
        return Decision(None, "ImageNet's weights were out of reach")

    stride, kernel = np.where(in_plane, 2, 1).tolist(), np.where(in_plane, 3, 1).tolist()
    layers = (0, 6, 6 if short else 12, 0, 0)
    levels = [Level(stride=stride, kernel=kernel, width=w, layers=n) for w, n in zip(WIDTHS, layers, strict=True)]
    if zoom > 1:
        levels[0], patch = levels[0].model_copy(update={"stride": (1, 1, 1)}), np.maximum(patch // zoom, 1)
    network = SliceNetwork(
        spacing=[float(f"{mm:.5g}") for mm in spacing],
        patch_size=patch.tolist(),
        batch_size=batch_size,
        steps=steps,
        foreground_share=0.6,
        levels=levels[:level_count],
        wiring=NetworkConfig(encoder="densenet121", frozen_levels=2 if frozen else 0),
        start="imagenet",
        learning_rate=rules.learning_rate(steps),
        frozen_norm_share=0.4,
        augmentation=rules.choose_augmentation(spacing, tuple(patch), epochs=100, cuts=False).value,
        test_mirror_axes=np.flatnonzero(in_plane).tolist(),
        test_shifts=True,
    )
    return Decision(network, "a DenseUnet with ImageNet's encoder gets half the time; its weight is set out of fold")
