"""dataset.json, in nnU-Net v2's form or the Decathlon's."""

import difflib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from autoseg.core.errors import InputError, first_few
from autoseg.core.labels import Absent, Label, LabelSet, RoiSettings
from autoseg.io.folders import normal_id
from autoseg.io.limits import MAX_CHANNELS, MAX_LABEL_VALUES
from autoseg.io.names import find_name, spelling
from autoseg.io.patterns import placeholders

IGNORE = "ignore"


def _is_number(value: Any) -> bool:
    return not isinstance(value, str) or value.strip().lstrip("-").isdecimal()


def _label_form(labels: Any) -> str:
    by_value = isinstance(labels, dict) and all(map(_is_number, labels)) and not all(map(_is_number, labels.values()))
    return "by value" if by_value else "as a list" if isinstance(labels, list) else "by name"


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Value = Annotated[int, Field(ge=0, lt=2**32)]
RoiName = Annotated[str, Field(strict=True, pattern=r"[^\d\s.+-]")]
Labels = Annotated[
    Annotated[dict[str, Value | list[Value] | RoiName | list[RoiName]], Tag("by name")]
    | Annotated[dict[str, str], Tag("by value")]
    | Annotated[list[RoiName], Tag("as a list")],
    Discriminator(_label_form),
]
Channels = dict[str, str] | list[str] | str


class CaseFiles(BaseModel):
    """One case's files, with paths that are absolute or relative to the dataset folder, and may hold $VARIABLES."""

    images: list[str] = Field(min_length=1)
    label: str


Pattern = Annotated[str, Field(json_schema_extra={"pattern": r"\{case\}"})]
Patterns = Pattern | list[Pattern]


class Layout(BaseModel):
    """Where the files lie, as paths within the dataset that hold {case}, {patient}, {channel}, {label}, * and **/."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    images: Patterns | dict[str, Pattern]
    """The scans, such as "{case}/{case}_{channel}"; or a pattern for each channel by its name."""
    labels: Patterns = []
    """A label map for each case, or with {label} a mask for each structure."""
    test_images: Patterns | dict[str, Pattern] = []
    """By default, what lies in imagesTs."""
    test_labels: Patterns = []

    @field_validator("*")
    @classmethod
    def _valid(cls, value: Any, info: ValidationInfo) -> Any:
        def checked(given: str) -> str:
            pattern = given.strip().replace("\\", "/").removeprefix("./")
            allowed = ["case", "patient", "channel" if "images" in str(info.field_name) else "label"]
            if unknown := placeholders(pattern) - set(allowed):
                known = ", ".join(f"{{{name}}}" for name in allowed)
                raise ValueError(f"{given} holds {{{min(unknown)}}}, but only {known} may stand there")
            if "case" not in placeholders(pattern):
                raise ValueError(f"{given} lacks {{case}}")
            if re.match(r"/|\w:|\.\./", pattern):
                raise ValueError(f"{given} must be a path within the dataset; link other folders into it")
            return pattern

        if isinstance(value, dict):
            return {name: checked(pattern) for name, pattern in value.items()}
        return list(map(checked, _as_list(value)))


class Description(BaseModel):
    """The dataset.json of an autoseg dataset. Every key is optional, and keys not listed here are ignored."""

    model_config = ConfigDict(
        title="dataset.json", frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    channel_names: Channels | None = None
    """The name of each channel by its number, such as {"0": "CT", "1": "PET"}."""
    modality: Channels | None = None
    """The Decathlon's name for channel_names."""
    optional_channels: list[str] | str = []
    """The names or numbers of the channels that a case may lack."""
    labels: Labels | None = None
    """Name to value, to a region's values or to the names of its ROIs; or value to name. "ignore" is unlabelled."""
    absent: Absent = "refuse"
    """What it means if a case lacks a structure, unless `rois` says otherwise. "unknown" is not contoured."""
    rois: dict[str, RoiSettings] = {}
    """By label: what a missing ROI means, and the name, colour and type to write."""
    exclude: list[str] = []
    """Case ids, PatientIDs, or folders and files within the dataset, to leave out."""
    accept: list[str] = []
    """Case ids to train on although they are grossly unlike the rest. They have no say in the plan."""
    regions_class_order: list[Value] | None = None
    """The value that each region is written as, in the order of labels. Later regions cover earlier ones."""
    patients: dict[str, str | list[str]] | None = None
    """Case id to patient, or patient to a list of case ids. A case that is not listed is a patient of its own."""
    labels_on_image_grid: bool = False
    """A label of its image's shape matches it voxel for voxel, even where its header describes another place."""
    layout: Layout | None = None
    """Where the files lie. By default, the layout is recognised."""
    unlabelled: bool = False
    """A scan without a mask or structures is not a fault, but one to learn from without labels."""
    dataset: dict[str, CaseFiles] | None = None
    """The files of each training case by its id, instead of imagesTr and labelsTr."""

    _file: Path | None = None

    def read_from(self, file: Path) -> Self:
        """Note the file, for the faults that show only once channels or labels have been inferred."""
        self._file = file
        return self

    def _fault(self, cause: str) -> Exception:
        return InputError(f"{self._file}: {cause}. Correct the file.") if self._file else ValueError(cause)

    @model_validator(mode="before")
    @classmethod
    def _no_misspelt_key(cls, content: Any) -> Any:
        """Refuse a near miss of a known key, which would silently drop the setting. Other keys are allowed."""
        if isinstance(content, dict):
            unset = [key for key in cls.model_fields if key not in content and key != "dataset"]
            for key in set(content) - set(cls.model_fields):
                for meant in difflib.get_close_matches(key.lower(), unset, n=1, cutoff=0.85):
                    raise ValueError(f"the key {key} is not known, and may be meant as {meant}")
        return content

    @field_validator("channel_names", "modality", "labels", "patients", mode="wrap")
    @classmethod
    def _one_fault(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Report only the first fault of a key that takes several forms."""
        try:
            return validate(value)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"{fault['msg']} (found {json.dumps(fault['input'])})") from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if channels := self.channels():
            self.optional_indices(channels)
        self.label_set()
        self.patient_of_case()
        return self

    def channels(self) -> tuple[str, ...] | None:
        names = self.channel_names or self.modality
        if self.layout and isinstance(self.layout.images, dict):
            names = names or list(self.layout.images)
        if not isinstance(names, str) and len(names or ()) > MAX_CHANNELS:
            raise ValueError(f"there are more channels than the limit of {MAX_CHANNELS}")
        if not isinstance(names, dict):
            return tuple(_as_list(names)) if names else None
        numbered = {int(key): name for key, name in names.items() if _is_number(key)}
        if sorted(numbered) != list(range(len(names))):
            raise ValueError(f"channels must be numbered 0, 1, 2 and so on, not {', '.join(names)}")
        return tuple(numbered[index] for index in range(len(names))) or None

    def optional_indices(self, channels: Sequence[str]) -> tuple[int, ...]:
        """Return the places of the optional channels among `channels`."""
        indices = set()
        for given in _as_list(self.optional_channels):
            named = {index for index, name in enumerate(channels) if spelling(name) == spelling(given)}
            if not (found := named or {index for index in range(len(channels)) if str(index) == given.strip()}):
                raise self._fault(f"optional_channels: {given} is not among the channel_names: {first_few(channels)}")
            indices |= found
        if len(channels) == 1 and indices:
            raise self._fault("optional_channels: the only channel cannot be optional")
        return tuple(sorted(indices))

    def roi_settings(self, name: str, names: Sequence[str]) -> RoiSettings:
        """Give the settings of one of the labels `names`."""
        keys = [key for key in self.rois if find_name(key, names) == name]
        if len(keys) > 1:
            raise self._fault(f"rois: {' and '.join(keys)} name one label")
        own = self.rois[keys[0]] if keys else RoiSettings()
        return own if "absent" in own.model_fields_set else own.model_copy(update={"absent": self.absent})

    def with_settings(self, inferred: LabelSet) -> LabelSet:
        """Give labels that were not declared their `absent` and `rois`."""
        self._require_rois_among(inferred.names)
        names = inferred.names
        labels = (label.model_copy(update={"roi": self.roi_settings(label.name, names)}) for label in inferred.labels)
        return inferred.model_copy(update={"labels": tuple(labels)})

    def _require_rois_among(self, names: Sequence[str]) -> None:
        if unknown := [key for key in self.rois if find_name(key, names) is None]:
            raise self._fault(f"rois: {unknown[0]} is not among the labels: {first_few(names)}")

    def label_set(self) -> LabelSet | None:
        declared, roi_names = self._declared()
        if self.labels is None:
            return None
        self._require_rois_among([name for name, _ in declared])
        _require_distinct("labels: the name", [name for name, _ in declared])
        for name, members in declared:
            if not members or not 0 <= members[0] < 2**32:
                raise ValueError(f"labels: {name} needs a value of 0 or more")
            if name.lower() == "background" and members != (0,):
                raise ValueError("labels: background must be 0")
        structures = {name: members for name, members in declared if members != (0,)}
        ignore = next((name for name in structures if name.lower() == IGNORE), IGNORE)
        ignored = structures.pop(ignore, ())
        if not structures:
            raise ValueError("labels: there is nothing but background")
        if len(ignored) > 1 or any(set(ignored) & set(members) for members in structures.values()):
            raise ValueError("labels: ignore must be one value that no other label uses")
        regions = any(len(members) > 1 for members in structures.values())
        values = self.regions_class_order if regions else [members[0] for members in structures.values()]
        if values is None or len(values) != len(structures) or 0 in values:
            raise ValueError(
                f"labels: regions need regions_class_order, with a value above 0 for each of {', '.join(structures)}"
            )
        _require_distinct("labels: the value", values)
        labels = [
            Label(
                name=name,
                value=value,
                members=members,
                roi_names=roi_names.get(name, ()),
                roi=self.roi_settings(name, list(structures)),
            )
            for (name, members), value in zip(structures.items(), values, strict=True)
        ]
        _require_paintable(labels)
        ordered = labels if regions else sorted(labels, key=lambda label: label.value)
        _require_distinct("rois: the name", [label.roi.name or label.name for label in labels])
        return LabelSet(
            labels=tuple(ordered),
            regions=regions,
            ignore_value=ignored[0] if ignored else None,
            ignore_roi_names=roi_names.get(ignore, ()),
        )

    def _declared(self) -> tuple[list[tuple[str, tuple[int, ...]]], dict[str, tuple[str, ...]]]:
        """Return each label's values, and the ROI names. Labels given by ROI name take the first free values."""
        pairs: list[tuple[str, Any]]
        if isinstance(self.labels, list):
            # A list that starts with the background also says which value each label has.
            numbered = [name.lower() for name in self.labels[:1]] == ["background"]
            pairs = [
                (name, value if numbered else 0 if name.lower() == "background" else name)
                for value, name in enumerate(self.labels)
            ]
        else:
            by_value = _label_form(self.labels) == "by value"
            pairs = [
                (str(right), int(left)) if by_value else (left, right) for left, right in (self.labels or {}).items()
            ]
        roi_names = {name: tuple(_as_list(given)) for name, given in pairs if not all(map(_is_number, _as_list(given)))}
        taken = {value for name, given in pairs if name not in roi_names for value in _as_list(given)}
        if len(taken | {0}) + len(roi_names) > MAX_LABEL_VALUES:
            raise ValueError(f"labels: there are more values than the limit of {MAX_LABEL_VALUES}")
        free = (value for value in itertools.count(1) if value not in taken)
        values = [(next(free),) if name in roi_names else tuple(sorted(set(_as_list(given)))) for name, given in pairs]
        return [(name, own) for (name, _), own in zip(pairs, values, strict=True)], roi_names

    def patient_of_case(self) -> dict[str, str] | None:
        if self.patients is None:
            return None
        pairs = [(case, key) for key, cases in self.patients.items() if isinstance(cases, list) for case in cases]
        pairs += [(key, patient) for key, patient in self.patients.items() if isinstance(patient, str)]
        _require_distinct("patients: the case", [case for case, _ in pairs])
        return {normal_id(case): patient for case, patient in pairs}


def _require_distinct(what: str, items: list[Any]) -> None:
    for item, count in Counter(items).items():
        if count > 1:
            raise ValueError(f"{what} {item} is given {count} times")


def _require_paintable(labels: list[Label]) -> None:
    """Refuse regions that do not fit regions_class_order, as after saving the file with sorted keys."""
    for index, label in enumerate(labels):
        covering = [later.name for later in labels[index + 1 :] if set(label.members) <= set(later.members)]
        if covering or label.value not in label.members:
            fault = (
                f"be painted over by {covering[0]}"
                if covering
                else f"be written as {label.value}, not a value of its own"
            )
            raise ValueError(
                f"labels: the region {label.name} would {fault}; list outer regions first, in the same order in "
                "labels and regions_class_order"
            )


def json_schema() -> dict[str, Any]:
    schema = Description.model_json_schema()
    # Names by value have the same shape as ROI names by label, so a file may fit two of the forms.
    forms = schema["properties"]["labels"]["anyOf"][0]
    forms["anyOf"] = forms.pop("oneOf")
    # Ids may be written as numbers, and values as strings.
    for keys, narrow, wide in (
        (("optional_channels", "exclude", "accept", "patients"), '"string"', '["string", "integer"]'),
        (("labels", "regions_class_order"), '"integer"', '["integer", "string"], "pattern": "^[0-9]+$"'),
    ):
        for key in keys:
            text = json.dumps(schema["properties"][key])
            schema["properties"][key] = json.loads(text.replace(f'"type": {narrow}', f'"type": {wide}'))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
