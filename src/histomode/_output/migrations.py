"""Upgrading the JSON of format 1 to format 2, in memory. Stored files change only when a run rewrites them."""

import contextlib
import json
import ntpath
from pathlib import Path

from histomode._core.options import FILE_OPTIONS, PER_INPUT_OPTIONS
from histomode._output.json_files import Json
from histomode._output.ownership import UNKNOWN_SIGNATURE


def migrate_record(stored: Json) -> Json:
    """Upgrade a ``result.json``."""
    stored["summary_line"] = stored.pop("headline")
    # Only this code is needed, to replace the note after an edit.
    codes = ("too_few_hot_spots" if text.startswith("Hot spots: ") else "unknown" for text in stored["notes"])
    stored["notes"] = list(zip(codes, stored["notes"], strict=True))
    stored["signatures"] = dict.fromkeys(stored["files"], UNKNOWN_SIGNATURE)
    stored["fingerprint"] = _migrate_fingerprint(stored)
    for chart in stored["charts"]:
        chart["reference_lines"] = chart.pop("marks")
    return stored


def migrate_run(directory: Path, stored: Json) -> Json:
    """Upgrade the ``run.json`` of `directory`."""
    stored["directory"] = stored.pop("folder")
    for entry in (*stored["inputs"], *stored["unlisted"]):
        # run.json had the last run's roi and mask. Each input's own were in its record.
        options, fingerprint = stored["options"], None
        with contextlib.suppress(OSError, ValueError, KeyError):
            record = json.loads((directory / entry["name"] / "result.json").read_bytes())
            options = record["options"]
            fingerprint = _migrate_fingerprint(record)
        sha256 = entry.pop("sha256")
        saved = sha256 and {"options": options, "fingerprint": {"sha256": sha256, "stamp": ""}}
        entry["fingerprint"] = fingerprint or (saved and _migrate_fingerprint(saved))
        entry["is_from_manifest"] = any((stored["manifest"], entry["patient"], entry["columns"]))
        entry["is_named"] = entry["path"] is None or not (
            entry["is_from_manifest"] or ntpath.basename(entry["path"]) == ntpath.basename(entry["image"])
        )
        per_input = {name: options[name] for name in PER_INPUT_OPTIONS if options.get(name) is not None}
        entry["options"] = per_input | entry["options"]
        if entry["options"].get("roi"):  # Format 1 ignored the bounds of a slide.
            entry["options"]["uncropped"] = True
    tables = {
        "summary.csv": True,
        "report.html": True,
        "patients.csv": any(entry["patient"] for entry in stored["inputs"]),
        "agreement.csv": stored["manual_counts"],
    }
    stored["files"] = {name: UNKNOWN_SIGNATURE for name, is_written in tables.items() if is_written}
    return stored


def migrate_corrected_record(stored: Json) -> Json:
    """Upgrade a ``corrected_result.json``. Its statistics are a cache, so only its list of files is kept."""
    return {"files": dict.fromkeys(stored["exports"] or (), UNKNOWN_SIGNATURE)}


def _migrate_fingerprint(record: Json) -> Json | None:
    if not (fingerprint := record["fingerprint"]):
        return None
    has_region = any(record["options"].get(name) for name in FILE_OPTIONS)
    return {
        "sha256": fingerprint["sha256"],
        "image_sha256": None if has_region else fingerprint["sha256"],
        "stat_signature": fingerprint["stamp"],
    }
