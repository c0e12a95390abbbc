"""``histomode demo``."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from histomode._cli.batch import RunOptions, get_exit_code, run_job
from histomode._cli.terminal import print_result
lazy from histomode._batch.demo import write_synthetic_field


def run_demo(*, output: Annotated[Path, Parameter(alias="-o")]) -> int:
    """Count the vessels of a synthetic stained field, and print the true count beside the result.

    Parameters
    ----------
    output
        The output directory. The field is written there too, as synthetic.tif.
    """
    path, true_count = write_synthetic_field(output)
    tables = run_job("vessels", [path], RunOptions(output=output))
    for item in tables.items:
        if item.record and item.entry.image == path.name:
            count = item.record.summary["count"]
            print_result(f"Synthetic field: found {count} vessels, true count {true_count}")
    return get_exit_code(tables)
