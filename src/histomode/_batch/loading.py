"""Reading saved results."""

from pathlib import Path
from typing import cast

import numpy as np

from histomode._batch.registry import get_job
from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.files import PathLike
from histomode._core.tables import get_columns, make_table
from histomode._output.record import RECORD_FILE, Record
from histomode._output.run_file import RUN_FILE, Run
from histomode._results.object_result import ObjectResult
from histomode._results.result import Result


def load_result(folder: PathLike) -> Result:
    """Read a saved result.

    Parameters
    ----------
    folder : path
        One input's directory inside an output directory, or an output directory with only one input.

    Returns
    -------
    Result
        Of the class that the job returned.
    """
    directories = list_result_directories(Path(folder))
    if not directories:
        raise InputError(f"{folder}: holds no result; pass a directory that histomode wrote")
    if len(directories) > 1:
        raise InputError(
            f"{folder}: holds {len(directories)} results; pass the directory of one, such as {directories[0]}"
        )
    directory, record = directories[0], Record.read(directories[0])
    for name in record.files:
        if not (directory / name).exists():
            raise InputError(f"{directory / name}: is missing from the result; run the job again")
    return cast(Result, get_job(record.job).load(directory, record))


def list_result_directories(directory: Path) -> list[Path]:
    """Return `directory` if it is a result directory, and otherwise the result directories in it."""
    if (directory / RECORD_FILE).exists():
        return [directory]
    return sorted(path.parent for path in directory.glob(f"[!.]*/{RECORD_FILE}"))


def load_objects(output_directory: PathLike, *, corrected: bool = False) -> Array:
    """Read the objects of all images of a run as one table.

    Parameters
    ----------
    output_directory : path
        The output directory of a job that counts objects.
    corrected : bool
        Apply the edits of ``histomode review``.

    Returns
    -------
    ndarray
        A structured array with one row per object, which ``pandas.DataFrame`` accepts. Its columns are
        ``image``, ``folder``, ``patient`` and the manifest's or the file names' other fields, then those of
        ``objects.csv``. Where an image lacks a column, it has NaN or empty text. Failed images have no rows.
    """
    directory = Path(output_directory).expanduser()
    run, chunks = Run.read(directory / RUN_FILE), []
    for entry in run.inputs:
        if entry.error or not (directory / entry.name / RECORD_FILE).exists():
            continue
        result = load_result(directory / entry.name)
        if not isinstance(result, ObjectResult):
            raise InputError(f"{directory}: its results, of the job {run.job}, have no objects")
        objects = get_columns((result.corrected if corrected else result).objects)
        texts = {"image": entry.image, "folder": entry.name} | ({"patient": entry.patient} if entry.patient else {})
        for name, text in entry.columns.items():
            texts[f"manifest_{name}" if name in objects or name in texts else name] = text
        chunks.append({name: np.full(len(objects["label"]), text) for name, text in texts.items()} | objects)
    if not chunks:
        raise InputError(f"{directory}: has no finished result")
    samples = {name: column for chunk in chunks for name, column in chunk.items()}
    fill_values = {name: {"U": "", "b": False}.get(column.dtype.kind, np.nan) for name, column in samples.items()}
    return make_table(
        {
            name: np.concatenate([c[name] if name in c else np.full(len(c["label"]), fill) for c in chunks])
            for name, fill in fill_values.items()
        }
    )
