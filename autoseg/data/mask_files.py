"""The mask files that an evaluation compares, and where a folder keeps them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.labels import LabelSet
from autoseg.data import file_dataset, layouts, pairing
from autoseg.data.cases import Case, MaskSource, StructureFiles
from autoseg.data.dataset import read_description
from autoseg.data.exclusions import Exclusions
from autoseg.data.file_inputs import sort_top
from autoseg.data.layouts import Names, Sorted
from autoseg.data.recognition import recognise
from autoseg.io import folders
from autoseg.io.dicom.files import dicom_files_at_top, holds_dicom
from autoseg.io.dicom.series import Drawing, Series, StructureSet, uid_digest
from autoseg.io.images import extension_of
from autoseg.io.patterns import WORDS, Match

_CASE_ID = re.compile(r"^(?:CT|MR|PET)_([0-9a-f]{12})(?![0-9a-f])")
_KINDS = rf"(?:{WORDS['mask']}|{WORDS['image']}|pred(?:iction)?|output|ref)"
_KIND_OF_FILE = re.compile(rf"^{_KINDS}(?:[-_. ]+|(?=\d)|$)|(?:_0000|[-_. ]{_KINDS})+$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class MaskFile:
    """A reference or a prediction: an image file, an RTSTRUCT or a SEG."""

    path: Path
    source: StructureSet | None = None
    """None for an image file."""
    series: Series | None = None
    """The series that it is drawn on, if that was found."""
    first_channel: Series | None = None
    drawing: Drawing | None = None
    case: Case | None = None
    """The images of an image file that is a dataset's label. They give the grid."""
    id: str | None = None
    """The case that a layout gives an image file to."""
    structures: StructureFiles | None = None
    """The files of a mask for each structure, whose folder `path` is."""
    legend: LabelSet | None = None
    """What the values of a predicted label map stand for, where the references' labels give them other meanings."""

    @classmethod
    def of(cls, id: str, masks: MaskSource, case: Case | None = None) -> MaskFile:
        if isinstance(masks, StructureFiles):
            return cls(masks.folder, case=case, id=id, structures=masks)
        return cls(masks, case=case, id=id)

    @classmethod
    def label_of(cls, case: Case) -> MaskFile:
        if drawing := case.drawing:
            return cls(drawing.source.path, drawing.source, case.series[drawing.channel], case.series[0], drawing)
        if case.label is None:
            raise ValueError(f"the case {case.id} has no label")
        return cls.of(case.id, case.label, case)

    @property
    def masks(self) -> MaskSource:
        return self.structures or self.path

    @cached_property
    def name(self) -> str:
        if self.id:
            return self.id
        return folders.stem_of(self.path) if self.source is None else folders.normal_id(self.path.stem)

    @cached_property
    def digests(self) -> set[str]:
        """Return the digests of the series that the file belongs to. A DICOM case's id ends in one."""
        if self.source is None:
            return set(_CASE_ID.findall(self.name))
        series = self.first_channel or self.series
        return set(map(uid_digest, [series.uid] if series else self.source.series_uids))


@dataclass(frozen=True)
class Pair:
    reference: MaskFile
    prediction: MaskFile | None
    series_is_shared: bool = False
    """Another reference is drawn on the same series."""

    @property
    def sides(self) -> list[MaskFile]:
        return [self.reference, *filter(None, [self.prediction])]

    @property
    def series(self) -> Series | None:
        return next((side.first_channel or side.series for side in self.sides if side.series), None)

    @property
    def patient(self) -> str | None:
        if self.series:
            return self.series.patient
        return next((side.source.patient for side in self.sides if side.source), None)

    @property
    def id(self) -> str:
        """The case's id is never a DICOM file's name, which is often its patient's."""
        if self.reference.source is None:
            return self.reference.name
        if self.series:
            return self.series.id
        source, digests = self.reference.source, self.reference.digests
        for side in self.sides:
            if (known := _CASE_ID.match(side.name)) and known[1] in digests and not self.series_is_shared:
                return known[0]
        own = min(digests) if digests and not self.series_is_shared else uid_digest(source.sop_instance_uid)
        return f"{source.modality}_{own}"


def without_kind(name: str) -> str:
    """Strip what tools add to a case's name, such as _seg, _0000 or the prefix of volume-3."""
    return _KIND_OF_FILE.sub("", name)


def list_masks(path: Path, names: Names, known: Collection[str] = ()) -> list[MaskFile]:
    """List the masks that are image files: a file, or those of a folder in any layout. `known` are cases' ids."""
    if not path.is_dir():
        return [MaskFile(path)] if extension_of(path) else []
    at_top = folders.own_images(path)
    files = folders.list_images(path, folders.MAX_DEPTH)
    fitting = []
    if (path / "dataset.json").is_file() or not at_top:
        own = read_description(path)
        with_channels = Names(file_dataset.names_of(own).channels, names.labels)
        stated = own.layout and file_dataset.sort_training(path, own.layout, with_channels, Exclusions(path, ()))[0]
        fitting = [each for each in stated or recognise(path, files, with_channels) if each.pairs]
    if not fitting and at_top and _is_one_patients(patient := sort_top(path, at_top, names), path, names):
        fitting = [patient]
    found = fitting[0] if len(fitting) == 1 else _sort_masks(path, files, at_top, names, known)
    faults: list[str] = []
    sources = pairing.mask_sources(found, faults)
    if faults:
        raise InputError(*faults)
    return [MaskFile.of(case, source) for case, source in sources.items()]


def _is_one_patients(found: Sorted, folder: Path, names: Names) -> bool:
    """Tell a scan with its masks from several cases' masks, whose names would hold ids."""
    beside = [each for each in found.masks if each.path.parent == folder and not names.is_label(each.name or "")]
    has_ids = any(without_kind(folders.stem_of(each.path)) for each in beside)
    return found.name == layouts.PATIENTS.name and bool(found.pairs) and not has_ids


def _sort_masks(root: Path, files: list[Path], at_top: list[Path], names: Names, known: Collection[str]) -> Sorted:
    """Take a file's folder for its case, unless its own name is the id, as where MONAI and nnU-Net put their masks."""
    below = layouts.sort_files(root, files, layouts.MASKS_ALONE, names).masks
    ids, stems = set(map(without_kind, known)), [folders.stem_of(each.path) for each in below]
    if at_top:
        below = [each for each in below if each.name and names.is_label(each.name)]
    elif known:
        below = [m for m in below if without_kind(m.case) in ids or without_kind(folders.stem_of(m.path)) not in ids]
    elif len(set(stems)) == len(stems) and all(m.name and re.search(r"\d", m.name) for m in below):
        below = [each for each in below if names.is_label(str(each.name))]
    below = [m if m.name and (without_kind(m.name) or names.is_label(m.name)) else replace(m, name=None) for m in below]
    alone = at_top or sorted(set(files) - {each.path for each in below})
    return Sorted("", [], below + [Match(path, "{case}", folders.stem_of(path), None, None, 0) for path in alone])


def mask_folders(path: Path) -> list[Path]:
    """List the folders in which one side keeps masks that are image files."""
    return list(filter(folders.has_images, (path, path / "labelsTr", path / "labelsTs")))


def involves_dicom(references: Path, predictions: Path) -> bool:
    return any(
        structure_files_beside(side) if mask_folders(side) else holds_dicom(side) for side in (references, predictions)
    )


def structure_files_beside(side: Path) -> list[Path]:
    """List the RTSTRUCT and SEG files in the folders that hold masks as image files."""
    if not (files := [path for folder in mask_folders(side) for path in dicom_files_at_top(folder)]):
        return []
    from autoseg.io.dicom.index import read_export

    export = read_export(files)
    if export.damaged:
        raise InputError(*export.damaged)
    return export.structure_files
