"""Pretrains one of the planner's 3D networks on generated volumes. Run again, it resumes from its checkpoint."""

import argparse
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from autoseg.core.network_config import Architecture, NetworkConfig
from autoseg.core.plans import Plan
from autoseg.networks import FAMILIES, channels_last
from autoseg.planning.topology import lay_out
from autoseg.pretraining.volumes import MOST_REGIONS, Anatomy, draw_anatomy, draw_scans
from autoseg.runtime.devices import choose_device, keep_freed_memory
from autoseg.runtime.resources import core_count
from autoseg.runtime.tensor_files import read_tensors, write_tensors
from autoseg.training.optimiser import Muon

PATCH_SIDE = 40
STEPS_PER_ANATOMY = 6
AFFINITY_VOXELS = (1, 3, 8)
OUTPUTS = 2 + 3 * len(AFFINITY_VOXELS)
LEARNING_RATE, DECAY_SHARE = 0.008, 0.3
CHECKPOINT_STEPS = 500


class _Anatomies(Dataset[Anatomy]):
    def __getitem__(self, number: int) -> Anatomy:
        return draw_anatomy(np.random.default_rng((0, number)))


def batches(steps: range, size: int, place: torch.device) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each step's images, clean images and regions. An anatomy takes long to draw, so it serves many steps."""
    numbers, workers = itertools.count(steps.start // STEPS_PER_ANATOMY), core_count() // 4
    drawn = iter(DataLoader(_Anatomies(), batch_size=None, sampler=numbers, num_workers=workers))
    pool = deque[Anatomy](maxlen=size)
    for step in steps:
        for _ in range(size - len(pool) or step % STEPS_PER_ANATOMY == 0):
            pool.append(Anatomy(*(tensor.to(place) for tensor in next(drawn))))
        images, clean, regions = draw_scans(pool, PATCH_SIDE, np.random.default_rng((1, step)))
        yield images[:, None].contiguous(memory_format=torch.channels_last_3d), clean, regions


def pretext_loss(outputs: Tensor, clean: Tensor, regions: Tensor) -> Tensor:
    """Scores the clean image, the size of each voxel's region, and whether voxels along each axis share that region."""
    numbers = regions.flatten(1)
    voxels = clean.new_zeros(len(regions), MOST_REGIONS).scatter_add_(1, numbers, torch.ones_like(clean).flatten(1))
    sizes = (voxels / 3000).log().gather(1, numbers).view_as(clean)
    loss = functional.smooth_l1_loss(outputs[:, 0], clean, beta=0.2)
    loss = loss + 0.1 * functional.smooth_l1_loss(2 * outputs[:, 1], sizes)
    affinities = iter(outputs[:, 2:].unbind(dim=1))
    for distance in AFFINITY_VOXELS:
        for axis in (1, 2, 3):
            length = PATCH_SIDE - distance
            same = regions.narrow(axis, 0, length) == regions.narrow(axis, distance, length)
            # The middle distance looks backwards, so that both sides of a border are learned.
            logits = next(affinities).narrow(axis, distance if distance == AFFINITY_VOXELS[1] else 0, length)
            loss = loss + functional.binary_cross_entropy_with_logits(logits, same.float()) / 3
    return loss


def pretrain(output: Path, steps: int, batch_size: int, architecture: Architecture) -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    device, levels = choose_device(), lay_out(np.ones(3), np.full(3, PATCH_SIDE), width=1, layers=2).levels
    network = channels_last(FAMILIES[architecture](1, OUTPUTS, levels, NetworkConfig())).to(device.place)
    settings = Plan.model_construct(weight_decay=0.02)  # type: ignore[call-arg]
    optimiser = Muon(list(network.parameters()), settings, scale_loss=device.precision == torch.float16)
    checkpoint, done = output.with_suffix(".checkpoint"), torch.zeros((), dtype=torch.int64)
    state = {**network.state_dict(), **optimiser.state, "done": done}
    if checkpoint.exists():
        for name, tensor in read_tensors(checkpoint).items():
            state[name].copy_(tensor)
    losses = []
    left = range(int(done), steps)
    for step, (images, clean, regions) in zip(left, batches(left, batch_size, device.place), strict=True):
        with device.autocast():
            outputs = network(images)
        loss = pretext_loss(outputs, clean, regions)
        rate = LEARNING_RATE * min((step + 1) / 50, 1, (steps - step) / (DECAY_SHARE * steps))
        optimiser.step(loss, torch.full((), rate, device=device.place))
        losses.append(loss.detach())
        if done.add_(1) % CHECKPOINT_STEPS == 0:
            print(f"step {int(done)}: loss {torch.stack(losses).mean():.4f}", flush=True)
            losses.clear()
            write_tensors(checkpoint, {name: tensor.cpu().contiguous() for name, tensor in state.items()})
    body = {name: tensor for name, tensor in network.state_dict().items() if not name.startswith("head.")}
    write_tensors(output, {name: each.half().cpu().contiguous() for name, each in body.items() if each.ndim})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=26_000)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--architecture", choices=("denseunet", "msdensenet"), default="denseunet")
    pretrain(**vars(parser.parse_args()))
