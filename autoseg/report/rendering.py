"""Fills the templates in `page/`. A page holds its pictures, and loads nothing."""

import base64
import io
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from PIL.Image import Image

from autoseg.core.units import Units, units_of
from autoseg.core.version import VERSION
from autoseg.report.markup import markdown_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render(template: str, in_pixels: bool = False, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("autoseg.report", "page"), autoescape=select_autoescape(), undefined=StrictUndefined,
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True,
    )  # fmt: skip
    units = units_of(in_pixels)
    environment.filters.update(number=_number, picture=partial(_picture, units), median=np.median, text=markdown_text)
    environment.filters.update(heading=units.heading, step_name=units.step_name)
    return environment.get_template(template).render(values, version=VERSION, units=units)


def _number(value: float | None, decimals: int = 3) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _picture(units: Units, picture: Figure | Image) -> str:
    content, kind = io.BytesIO(), "jpeg" if isinstance(picture, Image) else "png"
    if isinstance(picture, Image):
        picture.save(content, kind, quality=88, subsampling=0)
    else:
        for panel in picture.axes:
            panel.set(xlabel=units.heading(panel.get_xlabel()), ylabel=units.heading(panel.get_ylabel()))
        picture.savefig(content, format=kind, pil_kwargs={"compress_level": 3})
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
