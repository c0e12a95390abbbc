"""``histomode compare``."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from histomode._cli.terminal import print_message, print_result
lazy from histomode._batch.comparison import compare_files


def compare(
    found: Path,
    truth: Path,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    min_iou: float = 0.5,
    overwrite: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Score detected objects against true ones.

    Parameters
    ----------
    found
        A label image, a mask or a result directory. 0 is background.
    truth
        The same, with the same shape; or GeoJSON from QuPath with one point or polygon per object.
    output
        A directory for comparison.csv and xor.png, which is black where the two differ.
    min_iou
        The minimum intersection over union of a match. At 0, any overlap matches.
    overwrite
        Replace those two files.
    """
    scores = compare_files(found, truth, min_iou, output, overwrite)
    if area_px := scores.get("region_area_px"):
        print_message(f"The comparison is limited to the {area_px:,.0f} pixels of the enclosing annotations.")
    print_result(f"Matched: {scores['true_positives']}")
    print_result(f"False positives: {scores['false_positives']} (FP {scores['false_positive_percent']:.1f}%)")
    print_result(f"False negatives: {scores['false_negatives']} (FN {scores['false_negative_percent']:.1f}%)")
    for name in ("precision", "recall", "f1", "dice"):
        if scores[name] is not None:
            print_result(f"{name.capitalize()}: {scores[name]:.3f}")
