"""Fits pretrained weights to a plan's network, whatever its channels, spacing and labels."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from autoseg.core.labels import LabelSet
from autoseg.core.plans import Plan
from autoseg.networks import build_network
from autoseg.networks.densenet121 import PUBLISHED_NAMES
from autoseg.runtime.tensor_files import read_tensors

SYNTHETIC_STEMS = {"denseunet": "contracting.0.convolution.weight", "msdensenet": "stem.convolution.weight"}
"""The first kernel of each architecture that has synthetic weights."""
SYNTHETIC_LEVELS = 4
BACKGROUND_LOGIT = 3
"""A head that starts out predicting background sends no large first gradients into the pretrained layers."""


def synthetic_weights(architecture: str) -> dict[str, Tensor]:
    return read_tensors(Path(__file__).with_name(f"{architecture}.safetensors"))


def synthetic_start(plan: Plan, labels: LabelSet) -> dict[str, Tensor]:
    """The weights that were pretrained on generated volumes, for each layer of the same width."""
    if not (stem := SYNTHETIC_STEMS.get(plan.architecture)):
        return {}
    own, synthetic = build_network(plan, labels).state_dict(), synthetic_weights(plan.architecture)
    synthetic[stem] = synthetic[stem].float() * _channel_mix(len(synthetic[stem]), plan)[..., None, None, None]
    weights = fitted_weights(synthetic, own, len(plan.levels) - SYNTHETIC_LEVELS)
    return weights | _background_bias(own, labels) if weights else {}


def fitted_weights(trained: Mapping[str, Tensor], own: Mapping[str, Tensor], more_levels: int) -> dict[str, Tensor]:
    """Those of a trained network's weights that fit the layers `own`, whose kernels and depth may differ."""
    weights = {}
    for name, tensor in trained.items():
        if name.startswith("expanding."):  # It is numbered from the coarsest level.
            path, index, rest = name.split(".", 2)
            name = f"{path}.{int(index) + more_levels}.{rest}"
        if name not in own or tensor.ndim != own[name].ndim:
            continue
        tensor = tensor.to(own[name].dtype)
        if tensor.ndim > 1:
            tensor = _resized(tensor, own[name].shape[2:], transposed=".up." in name or name.startswith("ups."))
        if tensor.shape == own[name].shape:
            weights[name] = tensor
    return weights


def imagenet_start(plan: Plan, labels: LabelSet, published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The encoder's weights, from those of DenseNet-121 under torchvision's names."""
    own, weights = build_network(plan, labels).state_dict(), {}
    for name in own:
        if name.startswith("encoder.") and not name.endswith("num_batches_tracked"):
            source = name
            for ours, theirs in PUBLISHED_NAMES.items():
                source = source.replace(ours, theirs)
            weights[name] = published[source].float()
    stem, channels = "encoder.stem.convolution.weight", len(plan.normalisation)
    if stem in weights:
        # Red, green and blue are dealt out to the channels, so that a scan with equal channels looks grey.
        weights[stem] = torch.einsum("ocyx,cd->odyx", weights[stem], _overlaps(3, channels))
    return weights | _background_bias(own, labels)


def _resized(kernel: Tensor, size: torch.Size, transposed: bool) -> Tensor:
    """The kernel of this size that does the same to a volume that is constant along the axes that change."""
    for axis, side in enumerate(size, 2):
        shares = _overlaps(kernel.shape[axis], side)
        shares = shares * side / kernel.shape[axis] if transposed else shares
        kernel = (kernel.movedim(axis, -1) @ shares).movedim(-1, axis)
    return kernel


def _overlaps(old: int, new: int) -> Tensor:
    """The share of each of `old` equal parts of a line that falls in each of `new` equal parts."""
    return torch.eye(old).repeat_interleave(new, dim=1).view(old, new, old).sum(dim=2) / new


def _channel_mix(filters: int, plan: Plan) -> Tensor:
    """Each filter looks half at the mean of the channels, and half at one of them.

    Optional channels start unused, or dropping them would upset every pretrained filter.
    """
    channels = range(len(plan.normalisation))
    used = [index for index in channels if index not in plan.optional_channels] or list(channels)
    mix = torch.zeros(filters, len(channels))
    mix[:, used] = (functional.one_hot(torch.arange(filters) % len(used), len(used)) + 1 / len(used)) / 2
    return mix


def _background_bias(own: Mapping[str, Tensor], labels: LabelSet) -> dict[str, Tensor]:
    name = "head.convolution.bias"
    bias = torch.full_like(own[name], -BACKGROUND_LOGIT)
    if not labels.regions:
        bias.view(len(labels.labels) + 1, -1)[0] = 0
    return {name: bias}
