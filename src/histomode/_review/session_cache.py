"""The state of one server: the run index, the recently opened images and the table updater."""

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from histomode._core.errors import InputError
from histomode._output.items import has_edits
from histomode._output.record import RECORD_FILE
from histomode._output.run_file import STUDY_FILE
from histomode._output.source_search import SourceFinder
from histomode._review.image_session import ImageSession
from histomode._review.run_index import RunIndex, get_stat_signature
from histomode._review.table_updater import TableUpdater

_MAX_SESSION_COUNT = 3  # Two tabs and the previous image. Each session may hold a stack in memory.


class UnknownImageError(InputError):
    """No input has the requested ID."""


class SessionCache:
    """An LRU cache of image sessions. A session is reopened when a run replaces its result."""

    def __init__(self, directory: Path, search_paths: Sequence[Path]) -> None:
        self.run_index = RunIndex(directory)
        self.table_updater = TableUpdater(directory)
        self._finder = SourceFinder(directory, search_paths)
        self._sessions: dict[str, ImageSession] = {}
        self._lock = threading.Lock()
        # The previous server may have been killed before it updated the tables.
        entries = self.run_index.run.inputs
        if (directory / STUDY_FILE).exists() or any(has_edits(directory / entry.name) for entry in entries):
            self.table_updater.request_update()

    def open_session(self, image_id: str) -> ImageSession:
        if not (match := self.run_index.find_entry(image_id)):
            raise UnknownImageError("this run has no image with that ID")
        run, entry = match
        directory = self.run_index.directory / entry.name
        with self._lock:
            signature = get_stat_signature(directory / RECORD_FILE)
            if entry.error or signature is None:
                raise InputError(entry.error or "this image has no result yet")
            session = self._sessions.pop(image_id, None)
            if session is None or session.signature != signature:
                session = ImageSession(directory, signature, partial(self._finder.find_source, run, entry))
            self._sessions = dict([*self._sessions.items(), (image_id, session)][-_MAX_SESSION_COUNT:])
            return session

    def close(self) -> None:
        self.table_updater.close()
