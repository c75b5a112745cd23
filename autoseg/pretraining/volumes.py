"""Generates volumes of nested random regions, and images them with random contrast, texture, blur and noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

SIDE = 72
TISSUES, SHAPES = (2, 7), (15, 150)
MOST_REGIONS = TISSUES[1] + 2 * SHAPES[1]
RADIUS_VOXELS = (2, 26)
WARP_VOXELS = 4
TEXTURE_VOXELS = (1, 1.5, 2.5, 4, 8)


class Anatomy(NamedTuple):
    regions: Tensor
    """The number of each voxel's region."""
    textures: Tensor


def draw_anatomy(random: np.random.Generator) -> Anatomy:
    """Winding tissues, overlaid by warped ellipsoids, tubes and plates, some with a rim and some within another."""
    tissues = _smooth_noise(int(random.integers(*TISSUES)), float(_log_uniform(random, 8, 36)), SIDE, random)
    regions = tissues.max(dim=0).indices
    places = torch.stack(torch.meshgrid(*[torch.arange(float(SIDE))] * 3, indexing="ij"))
    places += random.uniform(0.5, 2.5) * _smooth_noise(3, 16, SIDE, random)
    places += random.uniform(0, 0.8) * _smooth_noise(3, 5, SIDE, random)
    number = len(tissues)
    # Small shapes are the commonest, and come last so that they stay in view.
    smallest, largest = np.power(RADIUS_VOXELS, -0.7)
    radii = random.uniform(largest, smallest, int(_log_uniform(random, *SHAPES))) ** (-1 / 0.7)
    for radius in np.sort(radii)[::-1]:
        centre, rotation = random.uniform(0, SIDE, 3), Rotation.from_quat(random.normal(size=4)).as_matrix()
        stretch = [(1, 1, 1), (0.5, 0.5, 8), (0.3, 2, 2)][random.choice(3, p=(0.65, 0.25, 0.1))]
        half_axes = np.maximum(radius * np.multiply(stretch, random.lognormal(0, 0.25, 3)), 0.9)
        reach = np.linalg.norm(rotation * half_axes, axis=1) + WARP_VOXELS
        box = tuple(slice(max(int(c - r), 0), int(c + r) + 1) for c, r in zip(centre, reach, strict=True))
        offsets = places[:, *box].movedim(0, -1) - torch.tensor(centre, dtype=torch.float32)
        distance = (offsets @ torch.tensor(rotation / half_axes, dtype=torch.float32)).square_().sum(dim=-1)
        if random.random() < 0.3:
            distance[regions[box] != regions[*centre.astype(int)]] = 1
        for level in (1, random.uniform(0.2, 0.8))[: 1 + (radius > 4 and random.random() < 0.4)]:
            regions[box].masked_fill_(distance < level, number)
            number += 1
    return Anatomy(regions, torch.cat([_smooth_noise(1, scale, SIDE, random) for scale in TEXTURE_VOXELS]))


def draw_scans(anatomies: Sequence[Anatomy], side: int, random: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """A cube of each anatomy in a contrast of its own: the images, those images without flaws, and their regions."""
    regions = torch.cat([_random_cube(each.regions[None], side, random) for each in anatomies])
    textures = torch.stack([_random_cube(each.textures, side, random) for each in anatomies])
    scans, table = (len(regions), 1, 1, 1), (len(regions), MOST_REGIONS)

    def sent(values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.float32)).to(regions.device, non_blocking=True)

    def by_region(values: np.ndarray) -> Tensor:
        return sent(values).gather(1, regions.flatten(1)).view_as(regions)

    # Heavy tails give faint borders beside strong ones, as soft tissue has beside bone.
    clean = by_region(random.normal(size=table) * random.lognormal(0, 0.6, table))
    texture = textures.gather(1, by_region(random.integers(len(TEXTURE_VOXELS), size=table)).long()[:, None])[:, 0]
    images = clean + texture * by_region(
        _log_uniform(random, 0.05, 0.5, (len(regions), 1)) * random.lognormal(0, 0.7, table)
    )
    knots = sent(random.standard_normal((len(regions), 1, 3, 3, 3)))
    images += sent(random.uniform(0, 0.6, scans)) * functional.interpolate(knots, (side,) * 3, mode="trilinear")[:, 0]
    thick = np.arange(3)[:, None] == random.integers(10, size=len(regions))
    blurs = _log_uniform(random, 0.35, 1.2, len(regions)) * np.where(thick, random.uniform(1, 2.5, len(regions)), 1)
    distances = sent(np.subtract.outer(range(side), range(side)))
    for sigmas in sent(blurs):
        kernels = torch.exp(-0.5 * (distances / sigmas[:, None, None]) ** 2)
        images = (images.flatten(2).mT @ (kernels / kernels.sum(dim=1, keepdim=True))).view_as(images)
    images += sent(_log_uniform(random, 0.02, 0.4, scans)) * textures[:, 0].flip(1, 2, 3)
    spread, mean = torch.std_mean(images, dim=(1, 2, 3), keepdim=True)
    centre, scale = mean + sent(random.normal(0, 0.4, scans)) * spread, spread * sent(random.lognormal(0, 0.4, scans))
    return ((images - centre) / scale).asinh(), ((clean - centre) / scale).asinh(), regions


def _random_cube(maps: Tensor, side: int, random: np.random.Generator) -> Tensor:
    cube = maps[:, *(slice(start, start + side) for start in random.integers(SIDE - side + 1, size=3))]
    return cube.permute(0, *(random.permutation(3) + 1)).flip([axis for axis in (1, 2, 3) if random.random() < 0.5])


def _smooth_noise(count: int, scale_voxels: float, side: int, random: np.random.Generator) -> Tensor:
    """Maps of unit variance that vary over about `scale_voxels`."""
    knots = round(side / scale_voxels) + (scale_voxels > 1)
    noise = torch.from_numpy(random.standard_normal((count, knots, knots, knots), np.float32))
    cubic = functional.interpolate(torch.eye(knots)[None, None], (knots, side), mode="bicubic")[0, 0]
    for _ in range(3):
        noise = noise.movedim(1, -1) @ cubic
    return noise / noise.std()


def _log_uniform(random: np.random.Generator, low: float, high: float, size: int | tuple[int, ...] = ()) -> np.ndarray:
    return low * (high / low) ** random.random(size)
