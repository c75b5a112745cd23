"""The words for sizes and directions. A picture has no place in a patient and, without a spacing, only pixels.

Inside, such a pixel is a cube of 1 mm. Sizes are worded where a text is made, so that users' names are never altered.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

PIXELS_PER_ML = 1000

_CONTRACT_COLUMNS = ("assd_mm", "hd95_mm")


@dataclass(frozen=True)
class Units:
    axes: tuple[str, ...]
    ends: tuple[tuple[str, str], ...]
    """The start and the end of each of the `axes`."""
    in_pixels: bool = False

    @property
    def length(self) -> str:
        return "px" if self.in_pixels else "mm"

    def volume(self, *sizes_ml: float, digits: int = 3) -> str:
        """Word a volume, or a range of two."""
        if self.in_pixels:
            return " to ".join(f"{ml * PIXELS_PER_ML:.0f}" for ml in sizes_ml) + " px"
        return " to ".join(f"{float(f'{ml:.{digits}g}'):g}" for ml in sizes_ml) + " ml"

    def heading(self, text: str) -> str:
        """Restate a heading that holds no user's name. `ml` becomes `1000 px`, so that its figures stay true."""
        return re.sub(r"\bmm\b", "px", re.sub(r"\bml\b", f"{PIXELS_PER_ML} px", text)) if self.in_pixels else text

    def step_name(self, name: str) -> str:
        """Restate a post-processing step's name, such as drop_below_0.02_ml."""
        size = re.fullmatch(r"(.+_)([-+.e\d]+)_ml", name)
        return size[1] + self.volume(float(size[2])).replace(" ", "_") if size and self.in_pixels else name


PATIENT = Units(("head-foot", "front-back", "left-right"), (("foot", "head"), ("front", "back"), ("right", "left")))
PICTURE = Units(
    ("through-plane", "vertical", "horizontal"), (("first slice", "last slice"), ("top", "bottom"), ("left", "right"))
)
PIXELS = replace(PICTURE, in_pixels=True)


def units_of(in_pixels: bool) -> Units:
    return PIXELS if in_pixels else PATIENT


def pixel_name(name: str) -> str:
    return re.sub(r"(^|_)m[lm]$", r"\1px", name)


def pixel_figures(figures: Any, scale: int = 1) -> Any:
    """Restate a row or a summary, whose keys end in their units. The columns that scripts rely on stay, empty."""
    if isinstance(figures, list):
        return [pixel_figures(each, scale) for each in figures]
    if not isinstance(figures, dict):
        return round(figures * scale, 6) if scale != 1 and isinstance(figures, int | float) else figures
    restated = {
        pixel_name(key): pixel_figures(value, PIXELS_PER_ML if re.search(r"(^|_)ml$", key) else scale)
        for key, value in figures.items()
    }
    return restated | {name: None for name in _CONTRACT_COLUMNS if name in figures and "case" in figures}
