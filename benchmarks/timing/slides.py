"""How time and memory grow with the size of a slide."""

import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from harness import KIDNEY, print_table, run_command
from nucleus_phantom import make_section

SLIDE = KIDNEY / "slide.tif"


def write_copies(path: Path, copies: int) -> Path:
    """Write `copies` of the kidney slide, stacked vertically, without decoding its full-resolution tiles."""
    with tifffile.TiffFile(SLIDE) as source, tifffile.TiffWriter(path, bigtiff=True) as writer:
        base_page = source.pages.first
        rows, columns = base_page.imagelength // base_page.tilelength, base_page.chunked[1]
        tiles = [
            data
            for data, _ in source.filehandle.read_segments(base_page.dataoffsets, base_page.databytecounts, sort=False)
        ]
        height = rows * base_page.tilelength
        layout = {"tile": base_page.tile, "compression": "jpeg", "metadata": None}
        writer.write(
            iter(tiles[: rows * columns] * copies),
            shape=(height * copies, *base_page.shape[1:]),
            dtype=base_page.dtype,
            resolution=base_page.resolution,
            resolutionunit=base_page.resolutionunit,
            **layout,
        )
        for page, factor in zip(source.pages[1:], (4, 16), strict=True):
            writer.write(np.tile(page.asarray()[: height // factor], (copies, 1, 1)), subfiletype=1, **layout)
    return path


def write_ihc_slide(path: Path, pixel_size_um: float, count: int, side: int = 32_768, tile_px: int = 512) -> Path:
    """Write a Ki-67 slide that is tissue throughout, as copies of one tile with `count` nuclei of 7 µm."""
    section = make_section((tile_px, tile_px), count, 7 / pixel_size_um, dab=(0, 0, 0, 0.35, 0.9))[0]
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for factor in (1, 4, 16):
            small = np.rint(section.reshape(-1, factor, tile_px // factor, factor, 3).mean(axis=(1, 3)))
            tile = imagecodecs.jpeg8_encode(np.tile(small.astype(np.uint8), (factor, factor, 1)), 80)
            writer.write(
                iter([tile] * (side // factor // tile_px) ** 2),
                shape=(side // factor, side // factor, 3),
                dtype=np.uint8,
                tile=(tile_px, tile_px),
                compression="jpeg",
                subfiletype=int(factor > 1),
                resolution=(10_000 / pixel_size_um / factor,) * 2,
                resolutionunit="centimeter",
                metadata=None,
            )
    return path


def nucleus_slides() -> None:
    rows = []
    for name, write in {
        "6 copies of the kidney slide, 1.15 gigapixels": lambda path: write_copies(path, 6),
        "Generated Ki-67 at 40×, 290,000 nuclei": lambda path: write_ihc_slide(path, 0.25, 70),
        "Generated Ki-67 at 20×, 1.6 million nuclei": lambda path: write_ihc_slide(path, 0.5, 400),
    }.items():
        with tempfile.TemporaryDirectory() as directory:
            slide = write(Path(directory, "slide.tif"))
            seconds, peak_mb = run_command("nuclei", slide, "--marker", "DAB", "-o", Path(directory, "out"))
        rows.append([name, f"{seconds:.1f}", round(peak_mb)])
    print_table("`nuclei --marker DAB` on a gigapixel slide", ["Slide", "Seconds", "Peak MB"], rows)


def slides() -> None:
    rows = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            slide = write_copies(Path(directory, "slide.tif"), copies)
            seconds, peak_mb = run_command("vessels", slide, "-o", Path(directory, "out"))
        rows.append([copies, f"{seconds:.1f}", round(peak_mb)])
    print_table("Copies of the kidney slide, as a whole command", ["Copies", "Seconds", "Peak MB"], rows)
