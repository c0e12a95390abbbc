"""The interface between a job and the batch, output and review code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self
lazy from concurrent.futures import Executor

from histomode._core.notes import Note
from histomode._core.options import InputOptions
lazy from histomode._core.image import Image
lazy from histomode._edits.edit import Edit
lazy from histomode._output.fingerprint import Fingerprint
lazy from histomode._output.record import Record

RGB_CHANNEL = -1
"""The display channel that shows three channels as red, green and blue."""


class LabelClass(NamedTuple):
    """One entry of the review page's legend."""

    name: str
    colour: list[int]
    size: str


class JobResult(Protocol):
    """What the output code uses of a `Result`."""

    @property
    def record(self) -> Record: ...
    def write(self, directory: Path, fingerprint: Fingerprint | None) -> None: ...
    def apply_edits(self, edits: Sequence[Edit]) -> Self: ...
    def write_exports(self, directory: Path) -> None: ...


class Job[Options: InputOptions = Any](ABC):
    """A job's metadata and entry points. A subclass's docstring is its command's help text.

    ``--help`` imports every subclass, so its module imports everything but its options lazily.

    Attributes
    ----------
    name : str
        The command, and the ``job`` key of stored files.
    options_type : type
        The dataclass of the job's options.
    references : tuple of str
        The papers that the report cites.
    cohort_column : str or None
        The summary column whose distribution the report plots.
    group_columns : tuple of str
        The input's or summary's columns that divide a patient into several rows.
    exclusive_names : tuple of str
        Files that mark a directory as another program's. A run is refused there unless it wrote them.
    plate_columns : tuple of str
        The columns of ``wells.csv`` that the report draws as heat maps.
    corrected_columns : tuple of str
        The summary columns that edits can change.
    object_nouns : tuple of str or None
        The singular and plural of what the job counts.
    mask_names : tuple of str
        The boolean attributes of a result that the review page outlines.
    outputs_intensities : bool
        Whether the output is a filtered image rather than labels.
    max_concurrent_input_bytes : int
        Smaller files run concurrently. A larger one uses all cores alone, and several would exhaust memory.
    """

    name: ClassVar[str]
    options_type: type[Options]
    references: ClassVar[tuple[str, ...]] = ()
    cohort_column: ClassVar[str | None] = None
    group_columns: ClassVar[tuple[str, ...]] = ()
    exclusive_names: ClassVar[tuple[str, ...]] = ()
    plate_columns: ClassVar[tuple[str, ...]] = ("count", "positive_fraction", "top_class_fraction")
    corrected_columns: ClassVar[tuple[str, ...]] = ()
    object_nouns: ClassVar[tuple[str, str] | None] = None
    mask_names: ClassVar[tuple[str, ...]] = ()
    outputs_intensities: ClassVar[bool] = False
    max_concurrent_input_bytes: ClassVar[int] = 8_000_000

    @abstractmethod
    def compute(self, source: Path | Image, options: Options, executor: Executor | None) -> JobResult:
        """Run the job on one input. `executor` runs the tiles of an image that is too large to load."""

    @abstractmethod
    def load(self, directory: Path, record: Record) -> JobResult:
        """Read the result that `record` describes from its result directory."""

    def specialise(self, options: Mapping[str, Any]) -> Job[Options]:
        """Return the variant of this job whose attributes suit the stored `options`."""
        return self

    def pool_records(self, records: Sequence[Record], options: Options) -> Mapping[str, Any]:
        """Return the job's columns of ``patients.csv`` for one patient's `records`, which may be empty."""
        return {}

    def expand_input(self, directory: Path) -> list[dict[str, Any]] | None:
        """Return the keyword arguments of one `Entry` per image if `directory` is a data set, else None."""
        return None

    def list_derived_files(
        self, results: Iterable[tuple[Path, Path]], other_names: Iterable[str]
    ) -> Mapping[str, Path | str]:
        """Return additional files of the output directory: by relative path, a file to link or text to write.

        `results` has the path and the result directory of each finished input, and `other_names` the run's
        other top-level names.
        """
        return {}

    def shares_estimates(self, options: Options) -> bool:
        """Return whether a run with `options` needs `harmonise_results`."""
        return False

    def harmonise_results(self, records: Sequence[Record], options: Options) -> list[Callable[[Any], JobResult] | None]:
        """Return, for each record, a function that updates its result to the run's shared estimates, or None."""
        return [None] * len(records)

    def compare_inputs(self, records: Sequence[Record]) -> list[list[Note]]:
        """Return, for each record, notes on how it differs from the others."""
        return [[] for _ in records]

    def select_plane(self, record: Record, position: Mapping[str, int]) -> Record:
        """Return `record` with the summary of the frame or slice at `position`, if each has its own."""
        return record

    def list_classes(self, record: Record) -> list[LabelClass]:
        """Return the meaning of each label from 1, if the labels are classes rather than objects."""
        return []

    def select_display_channel(self, image: Image, options: Options) -> int | str | None:
        """Return the index or name of the analysed channel, `RGB_CHANNEL`, or None for the only one in use."""
        channel = getattr(options, "channel", None)
        return RGB_CHANNEL if channel is None and "S" in image.axes and "C" not in image.axes else channel

    def is_editable(self, record: Record) -> bool:
        """Return whether edits can change the statistics of `record`."""
        return not record.summary.keys().isdisjoint(self.specialise(record.options).corrected_columns)
