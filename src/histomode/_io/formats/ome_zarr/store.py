"""A local Zarr store that detects truncated Blosc chunks."""

from pathlib import Path
from typing import Any

import zarr

from histomode._io.error_translation import make_corrupt_file_error

_BLOSC_LENGTH_FIELD = slice(12, 16)  # The bytes of a Blosc header that contain the compressed length.


class CheckedStore(zarr.storage.LocalStore):
    """Validates chunk lengths, because Blosc reads past the end of a truncated chunk without an error."""

    def __init__(self, root: Path, *, read_only: bool = True) -> None:
        super().__init__(root, read_only=read_only)
        self._checked_prefixes: tuple[str, ...] = ()

    def register_array(self, array: Any) -> Any:
        """Enable validation for the chunks of `array`, and return it. Shards have their own checksum."""
        if not array.shards and "blosc" in repr(array.compressors[-1:]).lower():
            self._checked_prefixes += (f"{array.path}/".lstrip("/"),)
        return array

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        content = await super().get(key, prototype, byte_range)
        if content is not None and key.startswith(self._checked_prefixes) and key[-1].isdigit():
            expected_length = int.from_bytes(content[_BLOSC_LENGTH_FIELD].to_bytes(), "little")
            if len(content) < max(expected_length, _BLOSC_LENGTH_FIELD.stop):
                raise make_corrupt_file_error(f"chunk {key} is truncated")
        return content
