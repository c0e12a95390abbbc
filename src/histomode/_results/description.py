"""What a viewer needs to display the result of any job."""

from dataclasses import dataclass
from pathlib import Path

from histomode._core.image import Image
from histomode._output.source_search import find_verified_source
from histomode._results.result import Result


@dataclass(frozen=True, eq=False)
class ResultDescription:
    """The parts of a result that a viewer displays.

    Attributes
    ----------
    job_name : str
        The job's command, such as "vessels".
    summary_line : str
        The main statistics in a few words.
    image : Image
        The labels, or the pixels of a `SmoothResult`, with their axes and spacing.
    class_names, class_colours : list
        The name and the 8-bit RGB colour of each label from 1. They do not apply to a result with `objects`.
    """

    job_name: str
    summary_line: str
    image: Image
    class_names: list[str]
    class_colours: list[list[int]]


def describe_result(result: Result) -> ResultDescription:
    """Return the labels of any job's result with their geometry and legend."""
    classes = result.job.list_classes(result.record)
    names, colours = [entry.name for entry in classes], [entry.colour for entry in classes]
    return ResultDescription(result.job.name, result.record.summary_line, result.label_image, names, colours)


def find_source_files(result: Result) -> list[Path]:
    """Locate the input of a result that `load_result` read, even if it has moved with the output directory.

    Returns
    -------
    list of Path
        The image's file, or one file per channel. Empty if the input is missing, has changed or was an array.
    """
    location = find_verified_source(result.directory, result.record)
    if not location or not location.path:
        return []
    return list((location.channel_paths or {}).values()) or [location.path]
