"""A plan as a table of choices and reasons."""

from rich import box, get_console
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autoseg.core.plans import Plan
from autoseg.core.units import PATIENT, Units, units_of
from autoseg.planning.rules import times


def plan_rows(plan: Plan) -> list[tuple[str, str, str]]:
    """Each setting with its choice and the reason."""
    units = units_of(plan.in_pixels)

    def sizes(sides: tuple[float, ...] | None) -> str:
        return f"{times(sides)} {units.length}" if sides else "none"

    def axes(indices: tuple[int, ...]) -> str:
        return ", ".join(units.axes[axis] for axis in indices) or "none"

    strength, config = plan.augmentation, plan.wiring.model_dump(exclude_defaults=True)
    values = {
        "spacing": sizes(plan.spacing),
        "normalisation": ", ".join(rule.scheme for rule in plan.normalisation),
        "patch_size": times(plan.patch_size),
        "levels": "\n".join(
            f"{level.width} channels, kernel {''.join(map(str, level.kernel))}, "
            f"stride {''.join(map(str, level.stride))}"
            for level in plan.levels
        ),
        "slices": f"{sizes(plan.slices.spacing)}, {plan.slices.steps} steps" if plan.slices else "none",
        "locator": sizes(plan.locator.spacing if plan.locator else None),
        "mirror_axes": axes(plan.mirror_axes),
        "test_mirror_axes": axes(plan.tested_mirror_axes),
        "augmentation": f"rotation to {max(strength.rotation_degrees):g} degrees, zoom to {strength.zoom:g}",
        "wiring": ", ".join(f"{key} {_in_words(value)}" for key, value in config.items()) or "the usual",
        "transforms": ", ".join(transform.name for transform in plan.transforms) or "none",
        "region_of_interest_mm": sizes(plan.region_of_interest_mm),
        "init": "its weights" if plan.init else "none",
        "restart": f"{plan.restart.rate_share:g} of the learning rate" if plan.restart else "none",
        "self_training": f"{plan.rounds} rounds of {plan.self_training.scans} scans" if plan.self_training else "none",
        "folds": "splits.json",
    }
    # A user may add a reason under any name.
    return [
        (name, values.get(name, _in_words(getattr(plan, name, ""))), _reworded(name, why, units))
        for name, why in plan.reasons.items()
    ]


def _reworded(setting: str, reason: str, units: Units) -> str:
    """Restate a reason's sizes and axes. The reasons that give sizes name no label or channel."""
    for planned, own in zip(PATIENT.axes, units.axes, strict=True):
        reason = reason.replace(f" along {planned}, ", f" along {own}, ")
    return units.heading(reason) if setting in ("spacing", "patch_size", "slices", "locator") else reason


def plan_table(plan: Plan) -> str:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Setting", "Choice", "Reason"):
        table.add_column(heading, overflow="fold", no_wrap=heading == "Setting")
    for row in plan_rows(plan):
        table.add_row(*map(Text, row))
    console = Console(color_system=None, width=None if get_console().is_terminal else 120)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _in_words(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else "none" if value is None else str(value)
