"""The ``histomode`` command."""

import gc
import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from histomode._batch.registry import JOBS
from histomode._cli.batch import make_job_command
from histomode._cli.compare import compare
from histomode._cli.config import apply_config
from histomode._cli.demo import run_demo
from histomode._cli.info import print_info
from histomode._cli.review import review
from histomode._cli.terminal import print_error
from histomode._core.errors import InputError
from histomode._core.version import VERSION

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # With Python's default, the imports trigger many collections.

app = App(
    name="histomode",
    help="Segment and count in biomedical images, with no training and no tuning.",
    help_epilogue="A research tool, not a diagnostic device.",
    version=VERSION,
    config=apply_config,
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
    result_action="return_int_as_exit_code_else_zero",
)
for job in JOBS:
    app.command(make_job_command(job), name=job.name)
app.command(review)
app.command(print_info, name="info")
app.command(compare)
app.command(run_demo, name="demo")


def run_program() -> None:
    """The console entry point: configure the process, and call `main`."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads busy-wait on our cores.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    code = main()
    gc.freeze()  # Otherwise the exit searches every library's objects for cycles.
    sys.exit(code)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has µ, or a file name's letters.
    try:
        return app(arguments)
    except (CycloptsError, InputError) as error:
        print_error(" ".join(str(error).split()))
        return 2
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    except KeyboardInterrupt:
        print_error("interrupted; run the same command again to resume")
        return 130
