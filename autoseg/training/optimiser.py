"""Muon with weight decay for the hidden kernels and Adam for the rest, with no host synchronisation."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
VARIANCE_DECAY = 0.99
ADAM_RATE = 0.5
"""Adam's share of the learning rate."""
GRADIENT_NORM_LIMIT = 5.0
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
WARM_UP_STEPS = 10
DECAY_SHARE = 0.7


def schedule(step: int, steps: int) -> float:
    """The share of the full learning rate: a short warm-up, a plateau, then a linear fall to zero."""
    return min((step + 1) / WARM_UP_STEPS, 1, (steps - step) / (DECAY_SHARE * steps))


class Optimiser:
    """`torch.optim.Muon` takes only matrices, one at a time, which costs small networks a fifth of each step."""

    def __init__(self, network: nn.Module, weight_decay: float, scale_loss: bool) -> None:
        parameters = list(network.parameters())
        kernels = [parameter for parameter in parameters if parameter.ndim > 1]
        hidden = kernels[1:-1]
        self.parameters = hidden + [p for p in parameters if not any(p is kernel for kernel in hidden)]
        self._hidden_sizes = [kernel.numel() for kernel in hidden]
        self._hidden_rows = [kernel.shape[0] for kernel in hidden]
        self._weights = _flatten(self.parameters).detach()
        pieces = self._weights.split([parameter.numel() for parameter in self.parameters])
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            parameter.data = piece.view(parameter.movedim(_maps_axis(parameter), -1).shape).movedim(
                -1, _maps_axis(parameter)
            )
        self._weight_decay, self._scale_loss = weight_decay, scale_loss
        self.state = {
            "momentum": torch.zeros_like(self._weights),
            "variance": torch.zeros_like(self._weights[sum(self._hidden_sizes) :]),
            "updates": self._weights.new_zeros(()),
            "loss_scale": self._weights.new_full((), 2.0**12 if scale_loss else 1),
        }

    def step(self, loss: Tensor, learning_rate: Tensor) -> None:
        scale = self.state["loss_scale"]
        gradient = _flatten(torch.autograd.grad(loss * scale, self.parameters))
        with torch.no_grad():
            norm = gradient.norm() / scale
            finite = norm.isfinite()
            shrink = (GRADIENT_NORM_LIMIT / norm).clamp(max=1) / scale
            gradient.mul_(torch.where(finite, shrink, 0)).nan_to_num_(0, 0, 0)
            if self._scale_loss:
                scale.mul_(torch.where(finite, 2 ** (1 / 500), 0.5)).clamp_(1, 2**24)
            self._update(gradient, learning_rate * finite)

    def _update(self, gradient: Tensor, learning_rate: Tensor) -> None:
        split = sum(self._hidden_sizes)
        momentum = self.state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        updates = self.state["updates"].add_(1)

        ahead = gradient[:split].lerp(momentum[:split], MOMENTUM).split(self._hidden_sizes)
        matrices = [piece.view(rows, -1) for piece, rows in zip(ahead, self._hidden_rows, strict=True)]
        direction = torch.cat([matrix.flatten() for matrix in orthogonalise(matrices)])
        direction.add_(self._weights[:split], alpha=self._weight_decay)
        self._weights[:split].addcmul_(direction, learning_rate, value=-1)

        variance = self.state["variance"].lerp_(gradient[split:].square(), 1 - VARIANCE_DECAY)
        spread = (variance / (1 - VARIANCE_DECAY**updates)).sqrt() + 1e-8
        self._weights[split:] -= learning_rate * ADAM_RATE * momentum[split:] / (1 - MOMENTUM**updates) / spread


def orthogonalise(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Each matrix with its singular values brought near one, by five Newton-Schulz steps.

    The steps run on the small Gram matrices, in batches of equal size, so each wide matrix is multiplied only twice.
    """
    by_rows = defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_rows[matrix.shape[0]].append(index)
    results = list(matrices)
    linear, cubic, quintic = NEWTON_SCHULZ
    for rows, indices in by_rows.items():
        gram = torch.stack([matrices[index] @ matrices[index].T for index in indices])
        squared_norm = gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-20
        identity = torch.eye(rows, device=gram.device)
        gram, product = gram / squared_norm, identity * squared_norm.rsqrt()
        for _ in range(5):
            factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic).add_(identity, alpha=linear)
            product, gram = factor.bmm(product), factor.bmm(gram).bmm(factor)
        for index, whitening in zip(indices, product, strict=True):
            results[index] = whitening @ matrices[index]
    return results


def _maps_axis(tensor: Tensor) -> int:
    return min(tensor.ndim - 1, 1)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One vector, with kernels in channels-last order."""
    return torch.cat([tensor.movedim(_maps_axis(tensor), -1).flatten() for tensor in tensors])
