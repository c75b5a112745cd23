"""Turns crops into training patches on the device: one interpolation for the whole batch, then the tones."""

import torch
from torch import Tensor
from torch.nn import functional

from autoseg.labels import LabelSet
from autoseg.plans import Plan
from autoseg.preprocessing.cache import membership
from autoseg.training.loader import Crops


class Augmenter:
    def __init__(self, plan: Plan, labels: LabelSet, place: torch.device) -> None:
        self._patch = plan.patch_size
        self._membership = functional.pad(torch.from_numpy(membership(labels)), (0, 0, 1, 0)).T.contiguous().to(place)
        depth, height, width = ((2 * torch.arange(size, device=place) + 1) / size - 1 for size in self._patch)
        self._axes = width[:, None], height[:, None, None], depth[:, None, None, None]

    def __call__(self, crops: Crops, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The image patches, and their targets as `segmentation_loss` takes them."""
        image, classes = crops["image"], crops["classes"]
        channels, maps = image.shape[1], crops["maps"][:, None, None, None]
        first, second = (
            self._membership.index_select(1, classes[:, rank].int().flatten()).view(-1, *classes[:, rank].shape)
            for rank in (0, 1)
        )
        target = first.lerp_(second, classes[:, 2] / 255).transpose(0, 1)
        x, y, z = self._axes
        grid = maps[..., 0] * x + (maps[..., 1] * y + (maps[..., 2] * z + maps[..., 3]))
        patches = functional.grid_sample(torch.cat([image.float(), target], dim=1), grid, align_corners=False)

        gain, offset, noise_level = crops["tones"][..., None, None, None].unbind(dim=1)
        image = torch.addcmul(offset, patches[:, :channels], gain)
        if noise is not None:
            image.addcmul_(noise, noise_level)
        return image.contiguous(memory_format=torch.channels_last_3d), patches[:, channels:]
