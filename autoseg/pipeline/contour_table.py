"""An output folder's cases.csv, which also tells autoseg's contours from files that it must not replace."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from autoseg.errors import InputError
from autoseg.io.cases import Case
from autoseg.pipeline.paths import require_output_folder
from autoseg.tables import read_csv, write_csv

DATASET_FOLDERS = ("imagesTr", "labelsTr", "imagesTs", "labelsTs")


class ContourTable:
    """Every case is listed as unfinished before any is written, so no contour ever stands without its flags."""

    def __init__(self, folder: Path, file_names: Mapping[str, str], inputs: Sequence[Case]) -> None:
        require_output_folder(folder)
        self._path, self._file_names = folder / "cases.csv", file_names
        earlier, place = read_csv(self._path), folder.resolve()
        images = [image for case in inputs for image in case.images]
        if any(place in (image.parent.resolve(), image.resolve().parent) for image in images):
            raise InputError(f"{folder} holds the input, which the contours could replace. Choose another folder.")
        if place.name in DATASET_FOLDERS and (place.parent / "imagesTr").is_dir():
            raise InputError(f"{folder} belongs to a dataset, which autoseg never writes to. Choose another folder.")
        foreign = [self._path] if self._path.exists() and not (earlier and {"case", "file"} <= set(earlier[0])) else []
        unlisted = set(file_names.values()) - {row.get("file") for row in earlier}
        if foreign := foreign or sorted(folder / name for name in unlisted if (folder / name).exists()):
            raise InputError(
                f"{foreign[0]} would be replaced, and autoseg_predict has no record of writing it. Move it away, "
                "or choose another output folder."
            )
        # Contours of earlier runs stay in the folder, so their rows stay too.
        self._rows: dict[str, dict[str, Any]] = {
            row["file"]: row for row in earlier if (folder / row["file"]).is_file()
        }
        for case in file_names:
            self.record(case, {}, ["not finished"])

    def record(self, case: str, measures: Mapping[str, float], flags: Sequence[str]) -> None:
        name = self._file_names[case]
        self._rows[name] = {"case": case, "file": name, "flags": "; ".join(flags), **measures}

    def __enter__(self) -> Self:
        self._write()
        return self

    def __exit__(self, *error: object) -> None:
        self._write()

    def _write(self) -> None:
        write_csv(self._path, sorted(self._rows.values(), key=lambda row: row["case"]))
