"""A widened network computes what the trained one did, and its new channels can learn."""

import pytest
import torch
from builders import label_set, make_plan

from autoseg.core.network_config import Level, NetworkConfig
from autoseg.networks import build_network
from autoseg.networks.widening import grown_weights

LABELS = label_set(a=1, b=2)
SLICES = {
    "wiring": NetworkConfig(encoder="densenet121"),
    "patch_size": (1, 32, 32),
    "levels": [Level(stride=(1, 2, 2), kernel=(1, 3, 3), width=16, layers=layers) for layers in (0, 6, 6, 0)],
}


def resized(plan, factor, layers):
    levels = [
        level.model_copy(update={"width": int(level.width * factor), "layers": level.layers + layers * (index == 2)})
        for index, level in enumerate(plan.levels)
    ]
    return plan.model_copy(update={"levels": tuple(levels)})


def trained(plan, image):
    network = build_network(plan, LABELS, seed=7)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        network(image)
    return network.eval()


@pytest.mark.parametrize(("factor", "layers"), [(1.5, 0), (1, 2), (2, 2)])
@pytest.mark.parametrize("settings", [{}, {"architecture": "msdensenet"}, {"spacing": (5, 1, 1)}, SLICES])
def test_widening_changes_no_logit_and_leaves_no_weight_idle(settings, factor, layers):
    before = make_plan(**settings)
    now, image = resized(before, factor, layers), torch.randn(2, 1, *before.patch_size)
    narrow, wide = trained(before, image), build_network(now, LABELS).eval()
    wide.load_state_dict(grown_weights(narrow.state_dict(), before, now, LABELS), strict=False)
    torch.testing.assert_close(wide(image), narrow(image), atol=1e-3, rtol=1e-3)

    optimiser = torch.optim.SGD(wide.train().parameters(), 1e-3)
    for _ in range(4):
        optimiser.zero_grad()
        wide(image).square().mean().backward()
        optimiser.step()
    assert min((each.grad != 0).float().mean() for each in wide.parameters() if each.ndim == 1) > 0.9


def test_a_narrower_and_deeper_network_keeps_its_first_filters():
    before, now = resized(make_plan(patch=(12, 12, 12)), 2, 1), make_plan(patch=(64, 64, 64))
    weights, stem = build_network(before, LABELS, seed=7).state_dict(), "contracting.0.convolution.weight"
    grown = grown_weights(weights, before, now, LABELS)
    assert len(now.levels) > len(before.levels) and grown[stem].equal(weights[stem][:16])
    assert not build_network(now, LABELS).load_state_dict(grown, strict=False).unexpected_keys
