"""Time `read_image` against a direct library call, for a small and a large file of each format."""

import tempfile
from functools import partial
from pathlib import Path

import czifile
import image_files
import imagecodecs
import liffile
import nd2
import nibabel
import numpy as np
import openslide
import PIL.Image
import pydicom
import tifffile
import zarr
from harness import DATA, ROUNDS, measure_min_seconds, print_table

import histomode as hm
from histomode._core.threads import get_thread_count

BUDGET_S = 0.05


def read_with_pydicom(path):
    dataset = pydicom.dcmread(path)
    return pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset)


def read_series_with_pydicom(directory):
    slices = sorted(map(pydicom.dcmread, directory.iterdir()), key=lambda dataset: dataset.ImagePositionPatient[2])
    return np.stack([pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset) for dataset in slices])


def read_with_openslide(path):
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.dimensions))


LIBRARY_READERS = {
    ".png": lambda path: imagecodecs.png_decode(path.read_bytes()),
    ".jpg": lambda path: np.asarray(PIL.Image.open(path)),
    ".bmp": lambda path: np.asarray(PIL.Image.open(path)),
    ".tif": tifffile.imread,
    ".zarr": lambda path: zarr.open_group(path, mode="r")["0"][...],
    ".nii": lambda path: np.asarray(nibabel.load(path, mmap=False).dataobj),
    ".gz": lambda path: np.asarray(nibabel.load(path).dataobj),
    ".dcm": read_with_pydicom,
    ".series": read_series_with_pydicom,
    ".svs": read_with_openslide,
    ".lif": liffile.imread,
    ".czi": czifile.imread,
    ".nd2": nd2.imread,
}


def write_files(directory: Path, size: int) -> None:
    ramp = np.add.outer(np.arange(size), np.arange(size)) % 1000
    stack = (ramp + image_files.make_noise((8, size, size)) % 32).astype(np.uint16)
    rgb = np.moveaxis(stack[:3] // 5, 0, -1).astype(np.uint8, order="C")
    for name in ("rgb.png", "rgb.jpg", "rgb.bmp"):
        PIL.Image.fromarray(rgb).save(directory / name, compress_level=1)
    tifffile.imwrite(directory / "plane.tif", stack[0])
    tifffile.imwrite(directory / "imagej.tif", stack, imagej=True)
    tifffile.imwrite(directory / "deflate.ome.tif", stack, compression="zlib", compressionargs={"level": 1})
    image_files.write_zarr(directory / "stack.zarr", stack, "zyx", [1, 1, 1])
    image_files.write_nifti(directory / "volume.nii", stack.T)
    image_files.write_nifti(directory / "volume.nii.gz", stack.T)
    image_files.write_dicom(directory / "slice.dcm", stack[0], PixelSpacing=[1, 1])
    image_files.write_dicom_series(directory / "ct.series", stack, RescaleSlope=1, RescaleIntercept=-1024)
    image_files.write_lif(directory / "stack.lif", stack.reshape(4, 2, size, size))
    image_files.write_czi(directory / "stack.czi", [(p, {"Z": z}) for z, p in enumerate(stack)])


def time_readers(name: str, path: Path) -> tuple[str, float, float, float]:
    readers = partial(LIBRARY_READERS[path.suffix], path), partial(hm.read_image, path)
    library_s, histomode_s = np.min(
        [[measure_min_seconds(read, BUDGET_S) for read in readers] for _ in range(ROUNDS)], axis=0
    )
    return name, library_s * 1e3, histomode_s * 1e3, histomode_s / library_s


def reading() -> None:
    rows = []
    for size in (512, 2048):
        with tempfile.TemporaryDirectory() as directory:
            write_files(Path(directory), size)
            rows += [time_readers(f"{path.name}, {size}²", path) for path in sorted(Path(directory).iterdir())]
    real_names = ("wsi/cmu-1-small-region.svs", "nd2/example-multichannel.nd2", "dicom/MR2_J2KR.dcm")
    rows += [time_readers(name, DATA / "formats" / name) for name in real_names if DATA.is_dir()]
    print_table(f"Reading, {get_thread_count()} threads", ("File", "Library, ms", "histomode, ms", "Ratio"), rows)
