"""Optimisers that work on one vector of all the weights, with no host synchronisation."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from autoseg.core.plans import Plan

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
WARM_UP_STEPS = 10
DECAY_SHARE = 0.7
POLYNOMIAL_POWER = 0.9
FIRST_LOSS_SCALE = 2.0**12
ENCODER_RATE_SHARE = 0.15
"""The share of the learning rate for an encoder that starts from ImageNet's weights."""


def learning_rate_at(step: int, plan: Plan) -> float:
    shares = {
        "linear": min((step + 1) / WARM_UP_STEPS, 1, (plan.steps - step) / (DECAY_SHARE * plan.steps)),
        "polynomial": (1 - step / plan.steps) ** POLYNOMIAL_POWER,
        "constant": 1,
    }
    return plan.learning_rate * shares[plan.schedule]


class Optimiser(ABC):
    """Scales the loss for float16, and skips a step whose gradient is not finite."""

    gradient_norm_limit = math.inf

    def __init__(self, parameters: Sequence[nn.Parameter], plan: Plan, scale_loss: bool) -> None:
        self._parameters, self._plan, self._scale_loss = parameters, plan, scale_loss
        self._weights = _flatten(parameters).detach()
        pieces = self._weights.split([parameter.numel() for parameter in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            axis = _channel_axis(parameter)
            parameter.data = piece.view(parameter.movedim(axis, -1).shape).movedim(-1, axis)
        self._rate_shares = torch.ones_like(self._weights)
        self.state = {
            "momentum": torch.zeros_like(self._weights),
            "loss_scale": self._weights.new_full((), FIRST_LOSS_SCALE if scale_loss else 1),
            "skipped_in_a_row": self._weights.new_zeros(()),
        }

    def slow_down(self, parameters: Iterable[nn.Parameter], share: float) -> None:
        """Give these parameters only a share of the learning rate."""
        slow, sizes = set(map(id, parameters)), [parameter.numel() for parameter in self._parameters]
        for parameter, shares in zip(self._parameters, self._rate_shares.split(sizes), strict=True):
            if id(parameter) in slow:
                shares.fill_(share)

    def fit_scale_to_precision(self) -> None:
        """Reset a loss scale that was restored from a run in another precision. Only float16 has one above 1."""
        if self._scale_loss != bool(self.state["loss_scale"] > 1):
            self.state["loss_scale"].fill_(FIRST_LOSS_SCALE if self._scale_loss else 1)
            self.state["skipped_in_a_row"].zero_()

    def step(self, loss: Tensor, learning_rate: Tensor) -> None:
        scale = self.state["loss_scale"]
        gradient = _flatten(torch.autograd.grad(loss * scale, self._parameters))
        with torch.no_grad():
            norm = gradient.norm() / scale
            finite = norm.isfinite()
            self.state["skipped_in_a_row"].add_(1).masked_fill_(finite, 0)
            shrink = (self.gradient_norm_limit / norm).clamp(max=1) / scale
            gradient.mul_(torch.where(finite, shrink, 0)).nan_to_num_(0, 0, 0)
            if self._scale_loss:
                scale.mul_(torch.where(finite, 2 ** (1 / 500), 0.5)).clamp_(1, 2**24)
            self._update(gradient, self._rate_shares * (learning_rate * finite))

    @abstractmethod
    def _update(self, gradient: Tensor, learning_rate: Tensor) -> None:
        """Update the weights from a gradient and a learning rate, each with a value for every weight."""


class Sgd(Optimiser):
    def _update(self, gradient: Tensor, learning_rate: Tensor) -> None:
        gradient.add_(self._weights, alpha=self._plan.weight_decay)
        self._weights.addcmul_(self.state["momentum"].mul_(self._plan.momentum).add_(gradient), learning_rate, value=-1)


class Adam(Optimiser):
    variance_decay = 0.999

    def __init__(self, parameters: Sequence[nn.Parameter], plan: Plan, scale_loss: bool, first: int = 0) -> None:
        """Weights before `first` are left to a subclass."""
        super().__init__(parameters, plan, scale_loss)
        self._own = slice(first, None)
        self.state |= {"variance": torch.zeros_like(self._weights[self._own]), "updates": self._weights.new_zeros(())}

    def _update(self, gradient: Tensor, learning_rate: Tensor) -> None:
        self._adapt(gradient.add_(self._weights, alpha=self._plan.weight_decay), learning_rate[self._own])

    def _adapt(self, gradient: Tensor, learning_rate: Tensor) -> None:
        momentum = self.state["momentum"].lerp_(gradient, 1 - self._plan.momentum)[self._own]
        updates = self.state["updates"].add_(1)
        variance = self.state["variance"].lerp_(gradient[self._own].square(), 1 - self.variance_decay)
        spread = (variance / (1 - self.variance_decay**updates)).sqrt() + 1e-8
        self._weights[self._own] -= learning_rate * momentum / (1 - self._plan.momentum**updates) / spread


class Muon(Adam):
    """Muon with weight decay for the hidden kernels, and Adam at half the rate for the rest.

    `torch.optim.Muon` takes only matrices, one at a time, which costs small networks a fifth of each step.
    """

    gradient_norm_limit = 5.0
    variance_decay = 0.99

    def __init__(self, parameters: Sequence[nn.Parameter], plan: Plan, scale_loss: bool) -> None:
        hidden = [parameter for parameter in parameters if parameter.ndim > 1][1:-1]
        self._hidden_sizes = [kernel.numel() for kernel in hidden]
        self._hidden_rows = [kernel.shape[0] for kernel in hidden]
        rest = [parameter for parameter in parameters if not any(parameter is kernel for kernel in hidden)]
        super().__init__(hidden + rest, plan, scale_loss, first=sum(self._hidden_sizes))

    def _update(self, gradient: Tensor, learning_rate: Tensor) -> None:
        self._adapt(gradient, learning_rate[self._own] * 0.5)
        hidden = slice(self._own.start)
        ahead = gradient[hidden].lerp(self.state["momentum"][hidden], self._plan.momentum).split(self._hidden_sizes)
        matrices = [piece.view(rows, -1) for piece, rows in zip(ahead, self._hidden_rows, strict=True)]
        direction = torch.cat([matrix.flatten() for matrix in orthogonalise(matrices)])
        direction.add_(self._weights[hidden], alpha=self._plan.weight_decay)
        self._weights[hidden].addcmul_(direction, learning_rate[hidden], value=-1)


def build_optimiser(network: nn.Module, plan: Plan, scale_loss: bool) -> Optimiser:
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimiser = {"muon": Muon, "adam": Adam, "sgd": Sgd}[plan.optimiser](parameters, plan, scale_loss)
    if plan.wiring.encoder and (plan.start or plan.init):
        optimiser.slow_down(network.get_submodule("encoder").parameters(), ENCODER_RATE_SHARE)
    return optimiser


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


def _channel_axis(tensor: Tensor) -> int:
    return min(tensor.ndim - 1, 1)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One vector, with kernels in channels-last order."""
    return torch.cat([tensor.movedim(_channel_axis(tensor), -1).flatten() for tensor in tensors])
