"""A trainer's state in one safetensors file, and its log beside it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from autoseg.errors import InputError
from autoseg.storage import Record, write_bytes
from autoseg.tables import write_csv
from autoseg.training.trainer import LogEntry, Trainer


class Status(Record):
    format_version: Literal[1] = 1
    digest: str
    """Stands for the plan, the cases and the data that these weights were trained with."""
    step: int
    history: tuple[LogEntry, ...]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    digest: str

    def status(self) -> Status | None:
        """None before the first save. A checkpoint of other settings is refused, so that results never mix."""
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "numpy") as file:
                status = Status.model_validate_json((file.metadata() or {}).get("status", ""))
        except (SafetensorError, ValidationError):
            raise InputError(
                f"{self.path} is damaged, or from a newer autoseg. Delete it to train that network again."
            ) from None
        if status.digest != self.digest:
            raise InputError(
                f"{self.path} was trained before plan.json or splits.json was edited. Undo the edit, or delete "
                f"{self.path.parent} to train that fold again."
            )
        return status

    def save(self, trainer: Trainer) -> None:
        status = Status(digest=self.digest, step=trainer.step, history=tuple(trainer.history))
        columns = [f"validation_dice_{label.name}" for label in trainer.job.labels.labels]
        rows = [
            {**entry.model_dump(exclude={"validation_dice"}), **dict(zip(columns, entry.validation_dice, strict=True))}
            for entry in status.history
        ]
        write_csv(self.path.with_suffix(".log.csv"), rows)
        write_bytes(self.path, save(trainer.state(), {"status": status.model_dump_json()}))

    def resume(self, trainer: Trainer) -> None:
        if status := self.status():
            trainer.restore(load_file(self.path), status.step, status.history)

    def weights(self) -> dict[str, Tensor]:
        tensors = load_file(self.path).items()
        return {name.removeprefix("network."): tensor for name, tensor in tensors if name.startswith("network.")}
