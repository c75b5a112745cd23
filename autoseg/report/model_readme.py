"""model/README.md: what a model is for and how far to trust it. It travels with the model, so it names no case."""

from datetime import date

from autoseg.experiment.folder import Experiment
from autoseg.inference.model_folder import ModelCard
from autoseg.report.evidence import Evidence
from autoseg.report.rendering import render


def model_readme(experiment: Experiment, card: ModelCard, evidence: Evidence) -> str:
    trained = {case for fold in card.folds for case in experiment.case_ids(fold)[0]}
    by_label = zip(*(experiment.fingerprint.cases[case].labels for case in trained), strict=True)
    return render(
        "README.md",
        card.plan.in_pixels,
        card=card,
        evidence=evidence,
        today=date.today().isoformat(),
        scans=len(trained),
        patients=len({experiment.patients[case] for case in trained}),
        label_scans=[sum(map(bool, found)) for found in by_label],
        reviews=list(zip(*evidence.reviews, strict=True)),
    )
