"""Losses against soft targets: a fraction for each label, and last the fraction of the voxel that is scored."""

import torch
from torch import Tensor
from torch.nn import functional

from autoseg.plans import Loss

BATCH_AND_SPACE = (0, 2, 3, 4)
MISS_WEIGHT = 0.7


def segmentation_loss(logits: Tensor, target: Tensor, kind: Loss, regions: bool) -> Tensor:
    truth, scored = target[:, :-1], target[:, -1:]
    if regions:
        probabilities = logits.sigmoid()
        entropy = (scored * functional.softplus(logits) - truth * logits).sum() / logits.shape[1]
    else:
        logs = logits.log_softmax(dim=1)
        probabilities = logs[:, 1:].exp()
        entropy = -(torch.cat([scored - truth.sum(dim=1, keepdim=True), truth], dim=1) * logs).sum()
    entropy = entropy / scored.sum().clamp(min=1)
    if kind == "cross_entropy":
        return entropy
    overlap = _overlap_loss(probabilities * scored, truth, MISS_WEIGHT if kind == "tversky_cross_entropy" else 0.5)
    return overlap if kind == "dice" else overlap + entropy


def _overlap_loss(predicted: Tensor, truth: Tensor, miss_weight: float) -> Tensor:
    """Tversky's index over the batch, in the squared form that is least when a fraction is predicted exactly.

    With a miss weight of one half it is Dice with squared denominators.
    """
    error = predicted - truth
    squared = error.square()
    if miss_weight != 0.5:
        squared = squared * torch.where(error < 0, 2 * miss_weight, 2 * (1 - miss_weight))
    wrong = squared.sum(BATCH_AND_SPACE)
    return (wrong / (wrong + 2 * (predicted * truth).sum(BATCH_AND_SPACE) + 1)).mean()
