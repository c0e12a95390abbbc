"""The names and colours of the brain's labels."""

from collections.abc import Mapping
from typing import NamedTuple

UNDIVIDED_LABEL, LESION_LABEL = 4, 5


class TissueClass(NamedTuple):
    name: str
    abbreviation: str
    colour: tuple[int, int, int]


FIVE_CLASSES = {
    1: TissueClass("Cerebrospinal Fluid", "CSF", (40, 120, 220)),
    2: TissueClass("Cerebrospinal Fluid and Gray Matter", "CSF/GM", (135, 115, 130)),
    3: TissueClass("Gray Matter", "GM", (225, 110, 40)),
    4: TissueClass("Gray Matter and White Matter", "GM/WM", (230, 160, 75)),
    5: TissueClass("White Matter", "WM", (235, 205, 110)),
}
TISSUES = {1: FIVE_CLASSES[1], 2: FIVE_CLASSES[3], 3: FIVE_CLASSES[5]}
LABEL_CLASSES = TISSUES | {
    UNDIVIDED_LABEL: TissueClass("Brain", "Brain", (130, 140, 150)),
    LESION_LABEL: TissueClass("Lesion", "Lesion", (240, 50, 160)),
}


def format_bids_lookup_table(classes: Mapping[int, TissueClass]) -> str:
    """Return the BIDS look-up table of a discrete segmentation, as TSV text."""
    rows = [
        f"{index}\t{entry.name}\t{entry.abbreviation}\t#{bytes(entry.colour).hex()}\n"
        for index, entry in classes.items()
    ]
    return "index\tname\tabbreviation\tcolor\n" + "".join(rows)
