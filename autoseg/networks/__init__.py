"""Networks from image patches to one logit map for each output."""

import torch
from torch import Tensor, nn

from autoseg.labels import LabelSet
from autoseg.networks.blocks import Unit
from autoseg.networks.denseunet import DenseUnet
from autoseg.networks.msdensenet import MSDenseNet
from autoseg.plans import Plan

FAMILIES = {"denseunet": DenseUnet, "msdensenet": MSDenseNet}


def build_network(plan: Plan, labels: LabelSet, seed: int = 0) -> nn.Module:
    """Exclusive classes have a background output first; regions have none."""
    outputs = len(labels.labels) + (not labels.regions)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = FAMILIES[plan.architecture](len(plan.normalisation), outputs, plan.levels)
    return channels_last(network)


def channels_last(network: nn.Module) -> nn.Module:
    return network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]


def label_probabilities(logits: Tensor, labels: LabelSet) -> Tensor:
    """One map for each label, and none for the background."""
    return logits.sigmoid() if labels.regions else logits.softmax(dim=1)[:, 1:]


def freeze(network: nn.Module) -> nn.Module:
    """Ready a trained network for prediction, with its batch normalisation folded into the convolutions."""
    for module in list(network.eval().modules()):
        if isinstance(module, Unit):
            module.fold_norm()
    return channels_last(network.requires_grad_(False))
