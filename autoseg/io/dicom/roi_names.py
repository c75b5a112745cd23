"""The name under which an ROI is written, and whether an ROI's own name may be stored as a label's."""

import re
from collections.abc import Sequence

from autoseg.core.labels import Label
from autoseg.io.dicom.elements import fitted
from autoseg.io.dicom.series import Structure, StructureSet
from autoseg.io.names import spelling

_COMMON_NAME = re.compile(
    r"""(?: (?: [gcpibm]tv[pnmt]? | tumou?r | lesion | mass | primary | nod(?:es?|ule) | ln | metastas[ie]s | o?edema
      | core | necrosis | cavity | boost | target | segment | roi | body | external | skin | bone | brain(?:stem)?
      | chiasm | eye | lens | optic | nerve | cochlea | parotid | mandible | larynx | thyroid | spinal | cord
      | spinalcord | o?esophagus | trachea | lungs? | heart | aorta | breast | liver | spleen | pancreas | stomach
      | kidneys? | duodenum | bowel | colon | rectum | bladder | prostate | uterus | cervix | femur | head
      | left | right | l | r | ct | mri? | pet | t[12] | auto | \d\d?(?!\d) ) (?:[-_ ]|(?=\d)|$) ){1,3}""",
    re.IGNORECASE | re.VERBOSE,
)


def written_name(label: Label) -> str:
    return fitted(label.roi.name or label.name, 64).strip()


def is_common_name(name: str) -> bool:
    """Tell whether a name is made of the usual words for structures."""
    return bool(_COMMON_NAME.fullmatch(name)) and len(re.findall(r"\d+", name)) < 2


def label_names(structures: Sequence[Structure], sources: Sequence[StructureSet]) -> list[str]:
    """The names for labels that are inferred from ROIs, which are stored with every score and model.

    Staff type anything into an ROI's name. So that is taken only if it is made of common words, or if the files of
    several patients have it. Otherwise the label is named by the ROI's number.
    """
    names: list[str] = []
    for structure in structures:
        name = structure.name
        patients = {s.patient for s in sources if any(spelling(each.name) == spelling(name) for each in s.structures)}
        if not is_common_name(name) and len(patients) < 2:
            name = f"ROI_{structure.number}"
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return names
