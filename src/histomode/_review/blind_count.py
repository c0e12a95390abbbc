"""The server side of a blind count: creating the study, and saving an observer's marks."""

from pathlib import Path
from typing import Any

from histomode._batch.registry import get_job
from histomode._core.errors import InputError
from histomode._core.options import require_number
from histomode._output.edit_log import lock_edits
from histomode._output.run_file import RUN_FILE, STUDY_FILE, Run
from histomode._output.validation import METHOD_NAME
from histomode._output.validation_file import FieldCount, Study, parse_mark
from histomode._review.field_sampling import sample_fields
from histomode._review.run_index import compute_digest

_DEFAULT_FIELD_COUNT = 20
_MAX_FIELD_COUNT = 1000
_MAX_MARK_COUNT = 5000
_MAX_NAME_LENGTH = 60


def prepare_study(directory: Path, field_count: int | None, seed: int | None) -> None:
    """Draw the fields, unless the directory has a study with the same `field_count` and `seed`, or None."""
    if field_count is not None:
        require_number("fields", field_count, min_value=1, max_value=_MAX_FIELD_COUNT)
    require_number("seed", seed or 0, min_value=0)
    run = Run.read(directory / RUN_FILE)
    with lock_edits(directory):
        study = Study.read(directory) if (directory / STUDY_FILE).exists() else None
        if (
            study
            and study.job == run.job
            and field_count in (None, study.requested_field_count)
            and seed in (None, study.seed)
        ):
            return
        if study and study.observers:
            raise InputError(
                f"{directory / STUDY_FILE}: has marks in {len(study.fields)} fields of {study.job} with seed "
                f"{study.seed}; omit --fields and --seed to continue, or move the file away to draw other fields"
            )
        field_count, seed = field_count or _DEFAULT_FIELD_COUNT, seed or 0
        Study(run.job, seed, field_count, sample_fields(directory, run, field_count, seed)).write(directory)


def encode_study(study: Study, run: Run, observer: str) -> dict[str, Any]:
    """Return the fields with the marks of `observer` alone, and nothing of the automatic result."""
    fields: list[dict[str, Any]] = []
    for sampled, count in zip(study.fields, _get_counts(study, _match_name(study, observer)), strict=True):
        entry = sampled.find_entry(run.inputs)
        fields.append(
            {"image_id": entry and compute_digest(entry.name), "box": sampled.box, "position": sampled.position}
            | {"marks": count.marks, "is_reviewed": count.is_complete, "count": len(count.marks) or None}
        )
    nouns = get_job(study.job).object_nouns or ("object", "objects")
    return {"job": study.job, "nouns": nouns, "observers": list(study.observers), "fields": fields}


def update_study(directory: Path, command: dict[str, Any]) -> tuple[Study, bool]:
    """Run a command from the page. Return the study after it is on disk, and whether the scores change."""
    observer, index = command.get("observer"), command.get("field")
    if not (isinstance(observer, str) and 0 < len(observer.strip()) <= _MAX_NAME_LENGTH and observer.isprintable()):
        raise InputError(f"the observer's name must have 1 to {_MAX_NAME_LENGTH} printable characters")
    if observer.strip().casefold() == METHOD_NAME:
        raise InputError(f"{METHOD_NAME!r} is the name of the method in the tables; choose another observer name")
    with lock_edits(directory):
        study = Study.read(directory)
        if not isinstance(index, int) or index not in range(len(study.fields)):
            raise InputError(f"field must be an integer from 0 to {len(study.fields) - 1}")
        observer = _match_name(study, observer)
        count = study.observers.setdefault(observer, _get_counts(study, observer))[index]
        was_complete = count.is_complete
        match command.get("action"):
            case "add" | "remove" as action:
                mark = parse_mark(command.get("point"))
                count.marks = [other for other in count.marks if other != mark] + [mark] * (action == "add")
            case "complete" | "reopen" as action:
                count.is_complete = action == "complete"
            case _:
                raise InputError("action must be add, remove, complete or reopen")
        if len(count.marks) > _MAX_MARK_COUNT:
            raise InputError(f"a field can have at most {_MAX_MARK_COUNT:,} marks")
        study.write(directory)
    return study, was_complete or count.is_complete


def _match_name(study: Study, observer: str) -> str:
    """Return the stored spelling of `observer`, so that letter case does not create a second observer."""
    return next((name for name in study.observers if name.casefold() == observer.strip().casefold()), observer.strip())


def _get_counts(study: Study, observer: str) -> list[FieldCount]:
    return study.observers.get(observer) or [FieldCount() for _ in study.fields]
