"""`autoseg_plan --init`: what an experiment takes over from an earlier model."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors.torch import save

from autoseg.core.errors import InputError
from autoseg.core.labels import LabelSet
from autoseg.core.network_config import NetworkConfig
from autoseg.core.plans import COARSE, Init, Plan
from autoseg.experiment.paths import INIT, INIT_SCANS, model_folder
from autoseg.inference.model_folder import ModelCard, read_card, read_network, read_weights
from autoseg.io.names import spelling
from autoseg.networks import head_names
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.growth import suits
from autoseg.planning.recipes import AUTO, Recipe
from autoseg.planning.rules import choose_levels, choose_normalisation
from autoseg.runtime.storage import write_bytes, write_json

INHERITED = {"spacing", "resample", "patch_size", "levels", "wiring"}
RATE_SHARE = 0.5
"""Fine-tuning uses this share of the learning rate of training from scratch."""


@dataclass(frozen=True)
class InitialModel:
    folder: Path
    card: ModelCard
    fingerprint: Fingerprint
    """The fingerprint of the new cases."""

    @classmethod
    def open(cls, path: Path, fingerprint: Fingerprint) -> InitialModel:
        folder = model_folder(path)
        card = read_card(folder)
        if len(card.channels) != len(fingerprint.channels):
            raise InputError(
                f"{path} takes {len(card.channels)} channel(s), and this dataset has {len(fingerprint.channels)}. "
                "Plan without --init."
            )
        names = [channel.name for channel in fingerprint.channels]
        old, new = (list(map(spelling, channels)) for channels in (card.channels, names))
        if any(name != before and name in old for before, name in zip(old, new, strict=True)):
            raise InputError(
                f"{path} takes its channels in the order {', '.join(card.channels)}, and this dataset has "
                f"{', '.join(names)}. Number them alike."
            )
        return cls(folder, card, fingerprint)

    @cached_property
    def _network(self) -> str:
        return next(member.network for member in self.card.members if member.network != COARSE)

    @cached_property
    def _files(self) -> list[bytes]:
        """Each fold's weights, without the last layer if the labels are others."""
        files = []
        for member in self.card.members:
            if member.network == self._network:
                heads = head_names(read_network(self.folder, self.card, member))
                dropped = () if same_labels(self.card.labels, self.fingerprint.label_set) else heads
                weights = read_weights(self.folder, member)
                files.append(save({name: value for name, value in weights.items() if not name.startswith(dropped)}))
        return files

    @cached_property
    def _init(self) -> Init:
        return Init(digest=hashlib.sha256(b"".join(self._files)).hexdigest()[:16], files=len(self._files))

    def draft(self, from_scratch: Callable[..., Plan], *arguments: float, **options: float) -> Plan:
        """Draft the planner's plan, with the initial model's network, spacing and normalisation."""
        drafted, first = from_scratch(*arguments, **options), self.card.plan
        rules = zip(first.normalisation, map(choose_normalisation, self.fingerprint.channels), strict=True)
        settings = first.model_dump(mode="json", include=INHERITED) | {
            "architecture": self._network,
            "second_architecture": None,
            "batch_size": max(min(first.batch_size, drafted.batch_size), 2),
            "normalisation": [(old if suits(old, new.value) else new.value).model_dump() for old, new in rules],
            "augmentation": {"rotation_degrees": first.augmentation.rotation_degrees},
            "learning_rate": RATE_SHARE * drafted.learning_rate,
            "init": self._init,
        }
        if first.recipe == AUTO and first.wiring == NetworkConfig():
            # Dropout has no weights, so it can follow the length of this run.
            levels = choose_levels(first.levels, self._network, drafted.steps).value
            settings["levels"] = [level.model_dump() for level in levels]
        if not first.resample:
            del settings["spacing"]  # It was only a record of the first model's scans.
        # The planner lays out a coarse stage for its own networks only.
        if first.wiring != NetworkConfig() or not first.resample or self._network not in ("denseunet", "msdensenet"):
            settings["locator"] = None
        return Recipe(drafted.recipe, settings).apply(drafted, self.fingerprint, "to suit the model that is fine-tuned")

    def copy_into(self, experiment: Path) -> None:
        for number, content in enumerate(self._files):
            write_bytes(experiment / INIT / f"{number}.safetensors", content)
        write_json(experiment / INIT / INIT_SCANS, self.card.trained_on)


def same_labels(first: LabelSet, second: LabelSet) -> bool:
    names = [list(map(spelling, labels.names)) for labels in (first, second)]
    return first.regions == second.regions and names[0] == names[1]
