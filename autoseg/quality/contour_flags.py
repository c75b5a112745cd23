"""Reasons to take a second look at a contour, worst first, each with the place to look at."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autoseg.core.errors import first_few
from autoseg.core.geometry import whole
from autoseg.core.labels import LabelSet
from autoseg.core.units import Units
from autoseg.postprocessing.steps import Removed
from autoseg.quality.doubt import Doubt
from autoseg.quality.edges import edge_contact
from autoseg.quality.expected_dice import Signs
from autoseg.quality.label_contour import MAJOR_SHARE, LabelContour
from autoseg.quality.statistics import VOLUME_FACTOR, LabelStatistics, Range, TrainingStatistics

MOST_FLAGS = 4
UNLEARNED, MISSING, CUT, LEFT_OUT = -2, -1, 1, 2
"""The ranks of flags. A doubtful contour ranks by its expected Dice."""
NOTABLE_STRAY_SHARE = 0.1
POSSIBLE = 0.25
"""The probability from which a label that was not contoured may have been missed."""
GRAZING_CONTACT, CONTACT_FACTOR = 0.1, 3
HALVING_CONTACT = 0.9
"""A structure that is cut so near its widest is flagged even if a few training labels were."""
STACK_SLICES, STACK_SHARE = 24, 0.6
"""Contours in over this share of so few thick slices are a stack that was placed on the organ, as in cardiac MRI."""
TUBE_ELONGATION = 4


class Flag(NamedTuple):
    rank: float
    label: str
    text: str


@dataclass(frozen=True)
class ContourCheck:
    """A contour beside the networks' doubt and the training labels."""

    contours: Sequence[LabelContour]
    doubt: Doubt
    removed: Sequence[Removed]
    labels: LabelSet
    known: TrainingStatistics

    @cached_property
    def signs(self) -> list[Signs]:
        return list(map(LabelStatistics.signs, self.known.labels, self.contours, self.doubt.agreements, strict=True))

    @cached_property
    def expected_dice(self) -> list[float | None]:
        volumes_ml = (contour.ml for contour in self.contours)
        return list(map(LabelStatistics.expected_dice, self.known.labels, volumes_ml, self.signs, strict=True))

    def flags(self) -> list[str]:
        found = sorted(flag for index in range(len(self.contours)) for flag in self._label_flags(index))
        texts = [flag.text for flag in found]
        if len(found) > MOST_FLAGS:
            rest = [flag.label for flag in found[MOST_FLAGS - 1 :]]
            texts[MOST_FLAGS - 1 :] = [f"{len(rest)} lesser flags concern {first_few(list(dict.fromkeys(rest)))}"]
        return texts if self._has_any else ["nothing was found", *texts]

    @property
    def _units(self) -> Units:
        return self.contours[0].grid.units

    @cached_property
    def _has_any(self) -> bool:
        return any(contour.ml for contour in self.contours)

    def _label_flags(self, index: int) -> Iterator[Flag]:
        name, seen, contour = self.labels.names[index], self.known.labels[index], self.contours[index]
        if seen.unlearned:
            yield Flag(UNLEARNED, name, f"the model learned nothing of {name}")
            return
        if not contour.ml:
            if text := self._missing(index):
                yield Flag(MISSING, name, text)
        else:
            dice = seen.curve(self.signs[index])
            if dice < seen.curve.flag_below or seen.is_implausible(contour.ml, self.signs[index]):
                causes = ", and ".join(self._causes(index))
                yield Flag(dice, name, f"{name} may be wrong (expected Dice {dice:.2f}): {causes}")
            if faces := ", ".join(self._cut_faces(index)):
                yield Flag(CUT, name, f"{name} runs into the scan's edge ({faces}), so part of it may be missing")
        if text := self._left_out(index):
            yield Flag(LEFT_OUT, name, text)

    def _missing(self, index: int) -> str:
        name, seen = self.labels.names[index], self.known.labels[index]
        possible_ml = self.doubt.ml_above(index, POSSIBLE)
        if seen.volume_ml and possible_ml > seen.volume_ml[0] / VOLUME_FACTOR:
            place = self.doubt.greatest_at(index)
            where = "" if place is None else f" {self._where(place, index)}"
            return f"no {name} was contoured, but {self._units.volume(possible_ml)} are possible{where}"
        if seen.always_present and self._has_any:
            return f"no {name} was found, though the training scans had one"
        return ""

    def _causes(self, index: int) -> Iterator[str]:
        seen, contour, signs = self.known.labels[index], self.contours[index], self.signs[index]
        if odd := seen.is_out_of_range(contour.ml) or signs.odd_volume > 1:
            usual = self._units.volume(*(seen.usual_ml or seen.volume_ml or (0, 0)))
            yield f"it has {self._units.volume(contour.ml)}, where most training scans had {usual}"
        if signs.stray_share > NOTABLE_STRAY_SHARE:
            second = self._units.volume(np.sort(contour.components_ml)[-2])
            yield f"a separate component of {second} lies {self._where(contour.centre_mm(1), index)}"
        elif (place := self.doubt.greatest_at(index)) is not None:
            yield f"it is least certain {self._where(place, index)}"
        elif not odd:
            yield "check all of its outline"

    def _left_out(self, index: int) -> str:
        """Name the largest removed component, unless it is a speck beside a label that comes in one piece."""
        name, seen = self.labels.names[index], self.known.labels[index]
        least_ml = 0.0
        if seen.volume_ml and seen.is_one_piece:
            least_ml = min(MAJOR_SHARE * self.contours[index].ml, np.inf if seen.is_organ else seen.volume_ml[0])
        removed = [each for each in self.removed if each.label == index and each.ml >= least_ml]
        if not removed:
            return ""
        largest, kind = max(removed, key=lambda each: each.ml), "component" if seen.is_organ else "possible lesion"
        what = f"a {kind} of {name} (" if len(removed) == 1 else f"{len(removed)} {kind}s of {name} (the largest of "
        where = self._where(self.doubt.place_mm(largest.centre), index)
        return f"post-processing removed {what}{self._units.volume(largest.ml)}, {where})"

    def _where(self, place_mm: np.ndarray, index: int) -> str:
        """Word a place from the centre of the label's largest component or, without one, of the scan."""
        contour = self.contours[index]
        middle = np.multiply(contour.grid.shape, contour.grid.spacing_mm) / 2
        origin, offset = "the scan's centre", place_mm - middle
        if contour.ml:
            origin, offset = "its centre", place_mm - contour.centre_mm()
        steps = [
            f"{abs(mm):.0f} {self._units.length} to the {ends[int(mm > 0)]}"
            for mm, ends, spacing in zip(offset, self._units.ends, contour.grid.spacing_mm, strict=True)
            if abs(mm) > max(abs(offset).max() / 3, spacing, 1)
        ]
        return f"{' and '.join(steps)} from {origin}" if steps else f"around {origin}"

    def _cut_faces(self, index: int) -> list[str]:
        """A contour that ends at the scan's edge is incomplete, unless its label often ends there, as a cord does."""
        seen, contour = self.known.labels[index], self.contours[index]
        shape = contour.grid.shape
        sections = contour.without_specks.cross_sections(shape)
        contact = edge_contact(sections, whole(shape), shape)
        if not contact.any():
            return []
        ordinary = GRAZING_CONTACT + CONTACT_FACTOR * np.array(seen.edge_contact or self._presumed_contact(sections))
        rare = np.minimum(np.array(seen.rare_contact) + GRAZING_CONTACT, HALVING_CONTACT)
        return np.array(self._units.ends)[contact > np.maximum(ordinary, rare[:, None])].tolist()

    def _presumed_contact(self, sections: Sequence[np.ndarray]) -> list[Range]:
        """For a model with no record of contact, in a scan of ordinary length: a tube or a stack may run through it."""
        grid, presumed = self.contours[0].grid, list[Range]()
        of_all = map(sum, zip(*(contour.runs.cross_sections(grid.shape) for contour in self.contours), strict=True))
        for areas, all_areas, size, spacing, (shortest, _) in zip(
            sections, of_all, grid.shape, grid.spacing_mm, self.known.extent_mm, strict=True
        ):
            slices = len(np.trim_zeros(np.asarray(all_areas)))
            width_mm = np.sqrt(areas.max() * 1000 * grid.voxel_ml / spacing)
            is_tube = np.count_nonzero(areas) * spacing > TUBE_ELONGATION * width_mm
            is_stack = size <= STACK_SLICES and slices > STACK_SHARE * size and spacing > 2 * min(grid.spacing_mm)
            runs_through = is_tube or is_stack or slices == size
            presumed.append((1, 1) if runs_through and (size + 0.5) * spacing > shortest else (0, 0))
        return presumed


def checks_off(labels: LabelSet, known: TrainingStatistics) -> list[str]:
    """Say what a model cannot check, for want of cases or of a record."""
    pairs, off = list(zip(labels.names, known.labels, strict=True)), []
    if names := [name for name, seen in pairs if not seen.dice_curve]:
        off.append(f"calibration of the expected Dice of {first_few(names)}, as too few cases were held out")
    if any(seen.volume_ml and seen.stray_share is None for _, seen in pairs):
        off.append("stray components, as the model has no record of its labels' components")
    if any(seen.volume_ml and seen.edge_contact is None for _, seen in pairs):
        off.append("tubes and stacks that the scan's edge cuts, as the model has no record of contact")
    if names := [name for name, seen in pairs if seen.volume_ml and seen.dice is None]:
        off.append(f"whether the model learned {first_few(names)}, for want of a score")
    return off
