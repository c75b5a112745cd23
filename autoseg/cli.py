"""The command line. Nothing heavy is imported until the arguments have been checked."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import autoseg
from autoseg.errors import InputError, RunError, is_out_of_memory
from autoseg.pipeline import paths
from autoseg.pipeline.options import PlanOptions

Dataset = Annotated[Path, typer.Argument(help="A folder with imagesTr and labelsTr.", show_default=False)]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.", show_default=False)]
Device = Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where networks run.")]


def _planning_command(verb: Callable[..., None]) -> Callable[..., None]:
    """`plan` and `run` take the same arguments."""

    def command(
        dataset: Dataset,
        output: Output,
        budget: Annotated[str | None, typer.Option(help="Wall time of all training, as 30s, 20m or 8h.")] = None,
        steps: Annotated[int | None, typer.Option(help="Steps per fold, in place of a budget.")] = None,
        folds: Annotated[int | None, typer.Option(help="How many folds. Five by default.")] = None,
        splits: Annotated[Path | None, typer.Option(help="Folds to use, as nnU-Net's splits_final.json.")] = None,
        architecture: Annotated[Literal["auto", "denseunet", "msdensenet"], typer.Option()] = "auto",
        recipe: Annotated[str, typer.Option(help="Where the settings come from.")] = "auto",
        seed: Annotated[int, typer.Option(help="Fixes the folds, the patches and the first weights.")] = 0,
        device: Device = "auto",
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Delete an experiment in the folder.")] = False,
    ) -> None:
        options = PlanOptions(budget, steps, folds, splits, architecture, recipe, seed)
        paths.require_dataset(dataset)
        verb(dataset, output, device=device, overwrite=overwrite, **vars(options))

    command.__name__, command.__doc__ = verb.__name__, verb.__doc__
    return command


@_planning_command
def plan(dataset: Path, output: Path, **options: Any) -> None:
    """Read a dataset's fingerprint, and choose how to train on it within the budget."""
    paths.require_free(output, dataset, options["overwrite"])
    autoseg.plan(dataset, output, **options)
    print(f"Edit {output / 'plan.json'} if you wish, then run autoseg_train on {output}.")


def train(
    experiment: Annotated[Path, typer.Argument(help="The folder that planning wrote.", show_default=False)],
    fold: Annotated[
        list[str] | None, typer.Option(metavar="K|all", help="Only this fold, or one network on all cases. Repeatable.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Cross-validate, select the post-processing and build the model. Run it again to resume."""
    paths.require_experiment(experiment)
    autoseg.train(experiment, folds=fold or (), device=device)


def predict(
    model: Annotated[Path, typer.Argument(help="An experiment, or its model folder.", show_default=False)],
    input: Annotated[Path, typer.Option("--input", "-i", help="An image, or a folder of them.", show_default=False)],
    output: Output,
    format: Annotated[str, typer.Option(metavar="same|nifti", help="The contours' file format.")] = "same",
    save_probabilities: Annotated[
        bool, typer.Option("--save-probabilities", help="Also write an image of each label's probability.")
    ] = False,
    separate_cases: Annotated[
        bool | None,
        typer.Option("--separate-cases/--first-channel", help="How a one-channel model reads X_0000 beside X_0001."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Contour new scans."""
    paths.model_folder(model)
    paths.require_existing(input)
    options = {"format": format, "save_probabilities": save_probabilities, "separate_cases": separate_cases}
    _fail_if_any_failed(autoseg.predict(model, input, output, device=device, **options))  # type: ignore[arg-type]


@_planning_command
def run(dataset: Path, output: Path, **options: Any) -> None:
    """Plan and train, then contour imagesTs and score it against labelsTs."""
    _fail_if_any_failed(autoseg.run(dataset, output, **options)[1])


def demo(output: Output, device: Device = "auto") -> None:
    """Generate tumour phantoms, and run the whole job on them."""
    from autoseg.pipeline import running

    running.demo(output, device=device)


def _fail_if_any_failed(results: list[Any]) -> None:
    if failed := [result.case for result in results if result.path is None]:
        raise RunError(f"{len(failed)} case(s) failed: {', '.join(failed)}")


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        print("warning: " * warning + record.getMessage(), file=sys.stderr if warning else sys.stdout, flush=True)


def _execute(*commands: Callable[..., None]) -> None:
    app = typer.Typer(
        help=autoseg.__doc__, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None,
        no_args_is_help=True,
    )  # fmt: skip
    for command in commands:
        app.command(no_args_is_help=True)(command)
    logger = logging.getLogger("autoseg")
    logger.setLevel(logging.INFO)
    logger.handlers = [_Messages()]
    try:
        app()
    except InputError as error:
        print(*(f"error: {fault}" for fault in error.faults), sep="\n", file=sys.stderr)
        sys.exit(2)
    except (RunError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit("error: Memory ran out. Stop other programs, or lower patch_size or batch_size in plan.json.")


def main() -> None:
    _execute(plan, train, predict, run, demo)


def plan_main() -> None:
    _execute(plan)


def train_main() -> None:
    _execute(train)


def predict_main() -> None:
    _execute(predict)
