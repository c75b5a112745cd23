"""A plan as a table of choices and reasons."""

from rich import box, get_console
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autoseg.geometry import AXES
from autoseg.planning.rules import times
from autoseg.plans import Plan


def plan_table(plan: Plan) -> str:
    def axes(indices: tuple[int, ...]) -> str:
        return ", ".join(AXES[axis] for axis in indices) or "none"

    strength = plan.augmentation
    values = {
        "spacing": f"{times(plan.spacing)} mm",
        "normalisation": ", ".join(rule.scheme for rule in plan.normalisation),
        "skip_air": "yes" if plan.skip_air else "no",
        "patch_size": times(plan.patch_size),
        "levels": "\n".join(
            f"{level.width} maps, kernel {''.join(map(str, level.kernel))}, stride {''.join(map(str, level.stride))}"
            for level in plan.levels
        ),
        "locator": f"{times(plan.locator.spacing)} mm" if plan.locator else "none",
        "mirror_axes": axes(plan.mirror_axes),
        "test_mirror_axes": axes(plan.tested_mirror_axes),
        "augmentation": f"turns to {max(strength.rotation_degrees):g} degrees, zoom to {strength.zoom:g}",
        "folds": "splits.json",
    }
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Setting", "Choice", "Reason"):
        table.add_column(heading, overflow="fold", no_wrap=heading == "Setting")
    for name, reason in plan.reasons.items():
        table.add_row(name, Text(values.get(name) or str(getattr(plan, name) or "none")), Text(reason))
    console = Console(color_system=None, width=None if get_console().is_terminal else 120)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
