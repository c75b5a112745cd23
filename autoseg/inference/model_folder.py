"""The model folder: model.json and a safetensors file for each network, with nothing else needed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from torch import Tensor, nn

from autoseg.core.errors import InputError, is_out_of_memory
from autoseg.core.geometry import Grid
from autoseg.core.labels import LabelSet
from autoseg.core.plans import Architecture, Plan, Share
from autoseg.core.records import Record
from autoseg.evaluation.statistics import mean_of_known
from autoseg.inference.contouring import RawPrediction
from autoseg.inference.ensemble import frozen_network, on_device
from autoseg.inference.predictor import Predictor, PreparedCase
from autoseg.postprocessing.steps import Postprocessing
from autoseg.preprocessing.transform import to_network
from autoseg.quality.contour_flags import ContourCheck, checks_off
from autoseg.quality.expected_dice import Signs
from autoseg.quality.label_contour import label_contours
from autoseg.quality.scan_flags import input_flags, texture_flags
from autoseg.quality.statistics import TrainingStatistics
from autoseg.runtime import ownership
from autoseg.runtime.devices import Device
from autoseg.runtime.storage import read_json, write_json, write_text
from autoseg.runtime.tensor_files import read_tensors, write_tensors

RESTORE = "Copy the whole model folder again, or use the autoseg version that trained it."


class Member(Record):
    fold: Annotated[str, Field(pattern=r"^(\d+|all)$")]
    network: Architecture | Literal["slices", "locator"]

    @property
    def name(self) -> str:
        return f"fold_{self.fold}.{self.network}"

    @property
    def file_name(self) -> str:
        return f"{self.name}.safetensors"


class ModelCard(Record):
    format_version: Literal[1] = 1
    channels: tuple[str, ...]
    labels: LabelSet
    members: tuple[Member, ...] = Field(min_length=1)
    mirror_axes: tuple[Literal[0, 1, 2], ...]
    shifts: bool = False
    slice_share: Share = 0
    """The slice network's weight in the mean."""
    postprocessing: Postprocessing
    dice: float | None
    """The cross-validation score; None if no case was held out."""
    experience: TrainingStatistics
    plan: Plan
    trained_on: tuple[str, ...]
    """The hash of each training scan's voxels, by which a later experiment knows that it is not held out."""
    never_labelled: tuple[str, ...] = ()
    """Those among them that were learned from without a label."""
    source_digest: str
    """Stands for all that the model was built from, so that training knows when it is up to date."""

    @property
    def folds(self) -> list[str]:
        return list(dict.fromkeys(member.fold for member in self.members))


class _AnyCard(BaseModel):
    format_version: int


def read_card(folder: Path) -> ModelCard:
    path = _own_file(folder, "model.json")
    version, known = read_json(path, _AnyCard, RESTORE).format_version, ModelCard.model_fields["format_version"].default
    if version > known:
        raise InputError(
            f"{path} is a model of format version {version}, and this autoseg reads up to version {known}. "
            "Install a newer autoseg."
        )
    return read_json(path, ModelCard, RESTORE)


def read_weights(folder: Path, member: Member) -> dict[str, Tensor]:
    path = _own_file(folder, member.file_name)
    try:
        return read_tensors(path)
    except OSError, SafetensorError:
        raise InputError(f"{path} is damaged, or cannot be read. {RESTORE}") from None


def read_network(folder: Path, card: ModelCard, member: Member) -> nn.Module:
    try:
        return frozen_network(read_weights(folder, member), card.plan.networks[member.network], card.labels)
    except (KeyError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{folder / member.file_name} is damaged or from another model. {RESTORE}") from None


def _own_file(folder: Path, name: str) -> Path:
    """A model may come from anyone, so nothing is opened but plain files in its folder."""
    path = folder / name
    if not path.is_file():
        raise InputError(f"{path} is missing, or is not a plain file. {RESTORE}")
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{path} is a link out of the model's folder. If you trust it, put the file in its place.")
    return path


def save_model(folder: Path, card: ModelCard, weights: Callable[[Member], Mapping[str, Tensor]], readme: str) -> None:
    """Write a model. model.json is removed first and written last, so a half-written folder is not taken for one."""
    ownership.discard(folder / "model.json")
    ownership.clear(folder)
    for member in card.members:
        write_tensors(folder / member.file_name, weights(member))
    write_text(folder / "README.md", readme)
    write_json(folder / "model.json", card)


@dataclass(frozen=True)
class Prediction:
    mask: np.ndarray
    """The label map in the user's values, on the scan's canonical grid."""
    volumes_ml: list[float]
    lesion_counts: list[int]
    label_expected_dice: list[float | None]
    signs: list[Signs]
    flags: list[str]
    probabilities: Callable[[int], np.ndarray]
    """Gives one label's probability on the scan's canonical grid, before post-processing."""
    uncertain: Callable[..., np.ndarray]
    """See `RawPrediction.uncertain`."""
    checks_off: list[str]

    @property
    def expected_dice(self) -> float | None:
        return mean_of_known(self.label_expected_dice)


class Segmenter:
    """A model folder's networks, loaded and ready for canonical arrays."""

    def __init__(self, folder: Path, device: Device, folds: Collection[str] | None = None) -> None:
        self.device = device
        self.card = card = read_card(folder)
        networks = defaultdict[str, list[nn.Module]](list)
        for member in card.members:
            if folds is None or member.fold in folds:
                networks[member.network].append(on_device(read_network(folder, card, member), device))
        self._predictor = Predictor(
            networks, card.plan, card.labels, device, card.mirror_axes, card.shifts, card.slice_share
        )

    def raw_prediction(self, channels: tuple[np.ndarray, ...], grid: Grid) -> RawPrediction:
        """Return the networks' prediction, before any post-processing."""
        return self._predictor(PreparedCase(partial(to_network, channels, grid)))

    def predict(
        self, channels: tuple[np.ndarray, ...], grid: Grid, on_progress: Callable[[float], None] = lambda share: None
    ) -> Prediction:
        """Contour canonical channels that lie on `grid`."""
        card, case = self.card, PreparedCase(partial(to_network, channels, grid), on_progress)
        raw_prediction = self._predictor(case)
        mask, removed = raw_prediction.contour(card.postprocessing, card.labels)
        contours = label_contours(mask, grid, card.labels)
        check = ContourCheck(contours, raw_prediction.doubt(card.labels), removed, card.labels, card.experience)
        flags = input_flags(channels, grid, card.channels, card.plan, card.experience)
        flags += texture_flags(case.at(card.plan)[0], card.channels, card.experience)
        flags += [
            f"{grid.units.volume(ml)} of likely {label.name} lay outside the region of interest, and was left out"
            for ml, label in zip(raw_prediction.cleared_ml, card.postprocessing.labels, strict=False)
            if ml > label.lesion_ml
        ]
        return Prediction(
            mask=mask,
            volumes_ml=[contour.ml for contour in contours],
            lesion_counts=[len(contour.components_ml) for contour in contours],
            label_expected_dice=check.expected_dice,
            signs=check.signs,
            flags=flags + check.flags(),
            probabilities=raw_prediction.probabilities,
            uncertain=raw_prediction.uncertain,
            checks_off=checks_off(card.labels, card.experience),
        )
