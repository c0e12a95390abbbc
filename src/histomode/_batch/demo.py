"""The demo's input."""

import tempfile
from pathlib import Path

from histomode._core.errors import InputError
from histomode._core.files import write_atomically
from histomode._io.write import write_image
from histomode._jobs.vessels.synthetic import make_stained_field


def write_synthetic_field(directory: Path) -> tuple[Path, int]:
    """Write a synthetic stained field as a calibrated TIFF, and return its path and true vessel count."""
    field = make_stained_field()
    with tempfile.TemporaryDirectory() as temporary_directory:
        written = write_image(Path(temporary_directory), "synthetic", field.image)
        path, content = directory / written.name, written.read_bytes()
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary:
            temporary.write_bytes(content)
    elif path.read_bytes() != content:
        raise InputError(f"{path}: is in the way; choose another output directory")
    return path, field.count
