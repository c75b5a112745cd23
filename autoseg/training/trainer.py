"""Trains one network on one fold, a step at a time."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from autoseg.devices import Device
from autoseg.errors import RunError
from autoseg.labels import LabelSet
from autoseg.networks import build_network, label_probabilities
from autoseg.plans import Plan
from autoseg.preprocessing.cache import CachedCase
from autoseg.storage import Record
from autoseg.training.augmentation import Augmenter
from autoseg.training.loader import CaseStore, Crops, PatchLoader
from autoseg.training.losses import BATCH_AND_SPACE, segmentation_loss
from autoseg.training.optimiser import Optimiser, schedule
from autoseg.training.sampling import PatchSampler

VALIDATION_SHARE = 0.04
"""Validation batches for each training batch. They need no gradients, so they take about 1% of the time."""


class LogEntry(Record):
    step: int
    training_loss: float
    validation_loss: float
    validation_dice: tuple[float | None, ...]
    """By label, over the validation patches pooled: a guide while training, and not the cross-validation score."""


@dataclass(frozen=True)
class Job:
    plan: Plan
    labels: LabelSet
    number: int
    """Tells this fold's random numbers from the other folds'."""
    training: Sequence[CachedCase]
    validation: Sequence[CachedCase]


class Trainer:
    def __init__(self, job: Job, device: Device, store: CaseStore) -> None:
        plan, place = job.plan, device.place
        self.job, self._device, self._store = job, device, store
        self.history: list[LogEntry] = []
        self._log_interval = math.ceil(plan.steps / min(max(plan.steps // 100, 5), 100))
        seed = int(np.random.SeedSequence((plan.seed, job.number)).generate_state(1)[0])
        self.network = build_network(plan, job.labels, seed).to(place)
        self._optimiser = Optimiser(self.network, plan.weight_decay, scale_loss=device.precision == torch.float16)
        self._loader = PatchLoader(PatchSampler(job.training, plan, (job.number, 0)), store, place)
        self._validation_sampler = PatchSampler(job.validation, plan, (job.number, 1), augment=False)
        self._augment = Augmenter(plan, job.labels, place)
        self._generator = torch.Generator(place)
        self._noise = torch.zeros(plan.batch_size, len(plan.normalisation), *plan.patch_size, device=place)
        self._learning_rate, self._loss_sum = torch.zeros((), device=place), torch.zeros((), device=place)
        self._stream = torch.cuda.Stream() if device.is_cuda else None
        self._graph: tuple[torch.cuda.CUDAGraph, Crops] | None = None
        if device.is_cuda:
            self._capture_graph()

    @property
    def step(self) -> int:
        return self._loader.step

    @property
    def finished(self) -> bool:
        return self.step >= self.job.plan.steps

    def advance(self) -> None:
        plan = self.job.plan
        learning_norm = self.step < plan.steps * (1 - plan.frozen_norm_share)
        if learning_norm != self.network.training:
            self.network.train(learning_norm)
            if self._graph:
                self._capture_graph()
        with self._on_stream():
            self._learning_rate.fill_(plan.learning_rate * schedule(self.step, plan.steps))
            crops = next(self._loader)
            if plan.augmentation.noise:
                self._noise.normal_(generator=self._generator.manual_seed(crops["noise_seed"]))
            if self._graph:
                graph, inputs = self._graph
                for name in ("image", "classes", "maps", "tones"):
                    inputs[name].copy_(crops[name])
                graph.replay()
            else:
                self._learn(crops)
            if self.step % self._log_interval == 0 or self.finished:
                self._log()

    def state(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of all that the coming steps depend on."""
        with self._on_stream():
            return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self._live_state().items()}

    def restore(self, state: dict[str, Tensor], step: int, history: Sequence[LogEntry]) -> None:
        with self._on_stream():
            for name, tensor in self._live_state().items():
                tensor.copy_(state[name])
        self._loader.step, self.history = step, list(history)

    def _live_state(self) -> dict[str, Tensor]:
        optimiser = {f"optimiser.{name}": tensor for name, tensor in self._optimiser.state.items()}
        return {**self.network.state_dict(prefix="network."), **optimiser, "loss_sum": self._loss_sum}

    def _on_stream(self) -> AbstractContextManager:
        """Each trainer has a stream of its own, so that folds too small to fill a GPU overlap on it."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _forward(self, crops: Crops, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        image, target = self._augment(crops, noise)
        with self._device.autocast():
            logits = self.network(image)
        return segmentation_loss(logits, target, self.job.plan.loss, self.job.labels.regions), logits, target

    def _learn(self, crops: Crops) -> None:
        loss = self._forward(crops, self._noise)[0]
        self._optimiser.step(loss, self._learning_rate)
        self._loss_sum += loss.detach()

    def _capture_graph(self) -> None:
        """Record a step once, since launching its many small kernels takes longer than running them."""
        self._device.synchronise()
        self._graph, before = None, (self.state(), self.step, self.history)
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with self._on_stream(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            inputs = next(self._loader)
            for _ in range(2):
                self._learn(inputs)
            with torch.cuda.graph(graph, stream=self._stream):
                self._learn(inputs)
        self._graph = graph, inputs
        self.restore(*before)

    @torch.no_grad()
    def _log(self) -> None:
        batches = PatchLoader(self._validation_sampler, self._store, self._device.place)
        count = min(max(math.ceil(self._log_interval * VALIDATION_SHARE), 4 * self.finished), 50)
        losses, counts = [], []
        learning_norm = self.network.training
        self.network.eval()
        for _ in range(count):
            loss, logits, target = self._forward(next(batches), None)
            predicted, truth = (label_probabilities(logits, self.job.labels) > 0.5) * target[:, -1:], target[:, :-1]
            losses.append(loss)
            counts.append(torch.stack([2 * predicted * truth, predicted + truth], dim=-1).sum(BATCH_AND_SPACE))
        self.network.train(learning_norm)
        shared, total = torch.stack(counts).sum(dim=0).T
        steps = self.step - (self.history[-1].step if self.history else 0)
        figures = [self._loss_sum / steps, torch.stack(losses).mean(), *(shared / total)]
        training_loss, validation_loss, *scores = torch.stack(figures).tolist()
        dice = tuple(None if math.isnan(score) else score for score in scores)
        self._loss_sum.zero_()
        if not math.isfinite(training_loss + validation_loss):
            raise RunError(f"The loss is no longer finite at step {self.step}. Lower learning_rate in plan.json.")
        self.history.append(
            LogEntry(step=self.step, training_loss=training_loss, validation_loss=validation_loss, validation_dice=dice)
        )
