"""Which earlier input a new input is.

A result is identified by its image's content, series, region and name. A new input takes over the result
directory, and so the edits, of the earlier input that agrees with it in most of these.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path, PurePath

from histomode._core.errors import InputError
from histomode._core.threads import map_threads
from histomode._output.entries import Entry
from histomode._output.fingerprint import compute_fingerprint, is_fingerprint_current
from histomode._output.record import EDITS_FILE

type _Key = Callable[[Entry], Hashable | None]


def match_entries(
    entries: Sequence[Entry], known: Sequence[Entry], is_superseded: Callable[[Entry], bool]
) -> dict[int, Entry]:
    """Pair new inputs with earlier ones, and set the `fingerprint` of those that had to be read.

    Parameters
    ----------
    entries, known : sequence of Entry
        The new and the earlier inputs.
    is_superseded : callable
        Whether an earlier input leaves the tables anyway. Only then may a file with another name or other
        regions take over its directory.

    Returns
    -------
    dict
        The earlier input of each index of `entries` that has one.
    """
    matches: dict[int, Entry] = {}
    unmatched = {entry.name: entry for entry in known}

    def match(key: _Key, accept: Callable[[Entry, Entry], bool] = lambda new, old: True) -> None:
        pending = [(index, new) for index, new in enumerate(entries) if index not in matches]
        candidates = defaultdict(list)
        for old in unmatched.values() if pending else ():
            candidates[key(old)].append(old)
        candidates.pop(None, None)
        for index, new in pending:
            group = candidates.get(key(new), [])
            if (position := next((n for n, old in enumerate(group) if accept(new, old)), None)) is not None:
                matches[index] = unmatched.pop(group.pop(position).name)

    def has_content(entry: Entry) -> bool:
        return entry.fingerprint is not None and not entry.is_named

    match(lambda entry: entry.location, lambda new, old: new.is_named or _is_unchanged(new, old))
    if len(matches) < len(entries) and any(map(has_content, unmatched.values())):
        map_threads(update_fingerprint, [entry for n, entry in enumerate(entries) if n not in matches])
        # The region file changed in place, or a file was touched.
        match(lambda entry: (image := _get_image_key(entry)) and (image, entry.location))
        # A copy in another directory.
        match(lambda entry: (content := _get_content_key(entry)) and (content, PurePath(entry.path or "").name))
        # A renamed file, and then other regions.
        for key in (_get_content_key, lambda e: (image := _get_image_key(e)) and (image, e.path), _get_image_key):
            match(key, lambda new, old: is_superseded(old))
    match(lambda entry: entry.location)  # The image changed in place.
    return matches


def find_edit_sources(entries: Sequence[Entry], known: Sequence[Entry], directory: Path) -> dict[str, Path]:
    """Return, by the name of each of the unmatched `entries`, a result directory with edits of its image."""
    edited = {
        _get_image_key(old): directory / old.name
        for old in known
        if os.path.exists(f"{directory}/{old.name}/{EDITS_FILE}")  # noqa: PTH110 (A Path per input is slow.)
    }
    edited.pop(None, None)
    map_threads(update_fingerprint, entries if edited else ())
    return {new.name: edited[key] for new in entries if (key := _get_image_key(new)) in edited}


def get_image_digest(entry: Entry) -> str | None:
    """Return the SHA-256 of the image's files, if it is known."""
    return entry.fingerprint.image_sha256 if entry.fingerprint else None


def _get_image_key(entry: Entry) -> Hashable | None:
    """Return a key of the image's pixels, whatever its file name and regions, or None if they are unknown."""
    image_sha256 = get_image_digest(entry)
    return (image_sha256, entry.options.get("series") or 0) if image_sha256 and not entry.is_named else None


def update_fingerprint(entry: Entry) -> None:
    """Bring `entry.fingerprint` up to date, if its files can be read."""
    if entry.path:
        with contextlib.suppress(OSError, InputError):
            entry.fingerprint = compute_fingerprint(entry.paths, entry.options, entry.fingerprint)


def _get_content_key(entry: Entry) -> Hashable | None:
    if entry.fingerprint is None or entry.is_named:
        return None
    return entry.fingerprint.sha256, entry.options.get("series") or 0


def _is_unchanged(new: Entry, old: Entry) -> bool:
    with contextlib.suppress(OSError, InputError):
        return old.fingerprint is not None and is_fingerprint_current(old.fingerprint, new.paths, new.options)
    return False
