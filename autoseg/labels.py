"""What is to be contoured, in the user's names and values."""

import numpy as np

from autoseg.storage import Record


class Label(Record):
    name: str
    value: int
    """What this label is written as in a mask."""
    members: tuple[int, ...]
    """The mask values that count as this label: `value` alone, or several for a region."""

    def mask(self, label_map: np.ndarray) -> np.ndarray:
        return label_map == self.members[0] if len(self.members) == 1 else np.isin(label_map, self.members)


class LabelSet(Record):
    labels: tuple[Label, ...]
    """Background (0) is not among them. Regions are painted in this order, later over earlier."""
    regions: bool = False
    """Overlapping regions, each with its own sigmoid, rather than exclusive classes under a softmax."""
    ignore_value: int | None = None

    @property
    def values(self) -> tuple[int, ...]:
        """Every value that a reference mask may hold, background first."""
        ignored = () if self.ignore_value is None else (self.ignore_value,)
        return (0, *sorted({member for label in self.labels for member in label.members} - {0}), *ignored)

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(max(*self.values, *(label.value for label in self.labels)))
