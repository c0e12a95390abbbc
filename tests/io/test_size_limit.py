"""Read files whose headers declare far more pixels than they contain, under a memory limit."""

import struct
import subprocess
import sys
import zlib

import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from image_files import make_noise, write_dicom, write_nifti, write_zarr

READ_WITH_MEMORY_LIMIT = """
import resource, sys
import histomode as hm
import imagecodecs, nibabel, tifffile, zarr
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
for limit in (1, 1000):
    for path in sys.argv[1:]:
        try:
            hm.read_image(path, size_limit_gb=limit)
        except hm.InputError as error:
            print(error)
"""
DECLARED_SIZE = 60_000


def patch_bytes(path, offset, replacement):
    content = path.read_bytes()
    path.write_bytes(content[:offset] + replacement + content[offset + len(replacement) :])


def write_oversized_headers(directory):
    small = make_noise((16, 16), np.uint8)
    for name in ("a.png", "a.jpg", "a.bmp"):
        PIL.Image.fromarray(small).save(directory / name)
    chunk = b"IHDR" + struct.pack(">IIBBBBB", DECLARED_SIZE, DECLARED_SIZE, 8, 0, 0, 0, 0)
    patch_bytes(directory / "a.png", 12, chunk + struct.pack(">I", zlib.crc32(chunk)))
    patch_bytes(
        directory / "a.jpg",
        (directory / "a.jpg").read_bytes().index(b"\xff\xc0") + 5,
        struct.pack(">HH", DECLARED_SIZE, DECLARED_SIZE),
    )
    patch_bytes(directory / "a.bmp", 18, struct.pack("<ii", DECLARED_SIZE, DECLARED_SIZE))
    for name, compression in (("a.tif", None), ("b.tif", "zlib")):
        tifffile.imwrite(directory / name, small, metadata=None, compression=compression)
        with tifffile.TiffFile(directory / name, mode="r+b") as tiff:
            for tag in ("ImageWidth", "ImageLength"):
                tiff.pages.first.tags[tag].overwrite(DECLARED_SIZE)
    header = nibabel.Nifti1Header(write_nifti(directory / "a.nii", small).read_bytes()[:348])
    header.set_data_shape((3000, 3000, 3000))
    patch_bytes(directory / "a.nii", 0, header.binaryblock)
    write_dicom(directory / "a.dcm", small, Rows=DECLARED_SIZE, Columns=DECLARED_SIZE)
    write_zarr(directory / "a.zarr", small, "yx", [1, 1])
    zarr.create_array(directory / "a.zarr/0", shape=(DECLARED_SIZE, DECLARED_SIZE), dtype=np.uint8, overwrite=True)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS needs Linux")
def test_oversized_header_raises_before_allocation(tmp_path):
    write_oversized_headers(tmp_path)
    paths = sorted(tmp_path.iterdir())
    process = subprocess.run([sys.executable, "-c", READ_WITH_MEMORY_LIMIT, *paths], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    lines = process.stdout.splitlines()
    assert [line.partition(": ")[0] for line in lines] == list(map(str, paths)) * 2
    assert all("over the size limit of 1 GB" in line for line in lines[: len(paths)])
    assert all("corrupt" in line or "fit in memory" in line for line in lines[len(paths) :])
