"""report.html: one page, with its pictures inside it, that says how far to trust a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from PIL.Image import Image

from autoseg.core.plans import COARSE, Plan
from autoseg.evaluation.statistics import mean_of_known, typical_cases
from autoseg.inference.model_folder import ModelCard
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.held_out import automatic_cases
from autoseg.planning.table import plan_rows
from autoseg.quality.calibration import Review
from autoseg.report import charts, plots
from autoseg.report.evidence import Evidence, time_advice
from autoseg.report.rendering import render

MOST_SUSPECTS_SHOWN = 3


@dataclass(frozen=True)
class CaseRow:
    reviews: Sequence[Review]

    @property
    def case(self) -> str:
        return self.reviews[0].case

    @property
    def dice(self) -> float | None:
        return self.mean("dice")

    def mean(self, measure: str) -> float | None:
        return mean_of_known(getattr(review, measure) for review in self.reviews)

    @property
    def suspect_labels(self) -> list[Review]:
        return [review for review in self.reviews if review.label_looks_wrong]


@dataclass(frozen=True)
class Report:
    title: str
    card: ModelCard
    plan: Plan
    """The plan with its reasons, which the card leaves out."""
    fingerprint: Fingerprint
    evidence: Evidence

    @property
    def rows(self) -> list[CaseRow]:
        return list(map(CaseRow, self.evidence.reviews))

    @property
    def examples(self) -> list[tuple[str, CaseRow]]:
        """Choose the cases to show, each with the reason. A case that is held out twice shows its first contour."""
        first = {row.case: row for row in reversed(self.rows)}
        typical = typical_cases({case: [review.dice for review in row.reviews] for case, row in first.items()})
        suspects = sorted((row for row in first.values() if row.suspect_labels), key=lambda row: (row.dice, row.case))
        doubted = {row.case: "label in doubt" for row in suspects[:MOST_SUSPECTS_SHOWN] if row.case not in typical}
        return [(reason.capitalize(), first[case]) for case, reason in (typical | doubted).items()]

    def html(self, pictures: Mapping[str, Image | None]) -> str:
        """Render the page. `pictures` has each case of `examples`, as None if its contour is no longer the model's."""
        evidence, names = self.evidence, self.card.labels.names
        held_out = {case[0].fold for case in evidence.reviews}
        network = next(member.network for member in self.card.members if member.network != COARSE)
        runs = {name: list(folds.values()) for name, folds in evidence.histories.items()}
        curves = [run for fold, run in evidence.histories[network].items() if fold in held_out]
        automatic = sorted(automatic_cases(self.fingerprint))
        labelled = len(self.fingerprint.cases) - len(automatic)
        return render(
            "report.html",
            self.plan.in_pixels,
            **vars(self),
            rows=self.rows,
            examples=[(reason, row.case, row.dice) for reason, row in self.examples],
            pictures=pictures,
            contour_dice=[review.dice for case in evidence.reviews for review in case],
            names=names,
            labelled=labelled,
            automatic=automatic,
            label_line_colours=charts.line_colours(names),
            network_colours=charts.line_colours(list(runs)),
            by_label=list(zip(*evidence.reviews, strict=True)),
            advice=time_advice(curves, self.plan.steps, evidence.lineage, evidence.change),
            growth_plots=plots.growth_plots(evidence, labelled),
            choices=plan_rows(self.plan),
            data_plots=plots.data_plots(self.fingerprint, self.plan),
            learning_plots=plots.learning_plots(runs),
            score_plots=plots.score_plots(evidence.reviews),
        )
