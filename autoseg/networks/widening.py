"""Grows a trained network's weights into wider and longer blocks that compute the same."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from autoseg.core.labels import LabelSet
from autoseg.core.network_config import total_stride
from autoseg.core.plans import Plan
from autoseg.networks import build_network
from autoseg.networks.frozen import Plain
from autoseg.networks.pretrained import fitted_weights

Norm = nn.BatchNorm2d | nn.BatchNorm3d
TAGS_A_LAYER = 2048
"""More than any layer has channels."""


def grown_weights(trained: Mapping[str, Tensor], before: Plan, now: Plan, labels: LabelSet) -> dict[str, Tensor]:
    """Fit weights that were trained under the plan `before` to the network of the plan `now`."""
    levels = tuple(
        old.model_copy(update={"width": new.width, "layers": new.layers})
        for old, new in zip(before.levels, (*now.levels, *before.levels[len(now.levels) :]), strict=False)
    )
    if levels != before.levels:
        trained = _widened(trained, before, before.model_copy(update={"levels": levels}), labels)
    return fitted_weights(trained, build_network(now, labels).state_dict(), len(now.levels) - len(before.levels))


def _widened(trained: Mapping[str, Tensor], narrow: Plan, wide: Plan, labels: LabelSet) -> dict[str, Tensor]:
    """Each old channel keeps its weights, and starts blind to the new channels, which start at random."""
    network, numbers = build_network(wide, labels, wide.seed), dict[str, int]()
    before, now = (_input_tags(plan, labels, numbers) for plan in (narrow, wide))
    # A layer that is new is left out, so that it may start from pretrained weights.
    weights = {key: new for key, new in network.state_dict().items() if key in trained and new.ndim}
    for key, new in weights.items():
        name = key.rpartition(".")[0]
        layer, old = network.get_submodule(name), trained[key].to(new.dtype)
        old_inputs, new_inputs = (before[name][:, None] == now[name]).nonzero(as_tuple=True)
        if isinstance(layer, Norm):
            new[new_inputs] = old[old_inputs]
            continue
        if new.ndim > 1 and layer.transposed:
            old, new = old.transpose(0, 1), new.transpose(0, 1)
        old, new = old[: len(new)], new[: len(old)]
        if new.ndim > 1:
            new.zero_()[:, new_inputs] = old[:, old_inputs]
        else:
            new.copy_(old)
    return weights


@torch.no_grad()
def _input_tags(plan: Plan, labels: LabelSet, numbers: dict[str, int]) -> dict[str, Tensor]:
    """Find where each layer's input channels come from, however the network concatenates, adds and pools them.

    In one pass, each convolution gives out its channels' tags in place of features. `numbers` numbers the convolutions.
    """
    network, found = build_network(plan, labels).eval(), dict[str, Tensor]()

    def tags(name: str, like: Tensor) -> Tensor:
        own = TAGS_A_LAYER * numbers.setdefault(name, len(numbers)) + torch.arange(like.shape[1])
        return torch.zeros_like(like) + own.view(-1, *[1] * (like.ndim - 2))

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        found[name] = inputs[0][0].flatten(1)[:, 0].round()
        return inputs[0].clone() if isinstance(layer, Norm) else tags(name, output)

    for name, layer in network.named_modules():
        if isinstance(layer, Plain | Norm):
            layer.register_forward_hook(partial(note, name))
    network(tags("", torch.empty(1, len(plan.normalisation), *total_stride(plan.levels))))
    return found
