"""Generated vendor slides, compared with OpenSlide and with their stored pixels."""

from functools import partial

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from image_files import make_noise
from pydicom import uid
from scanner import write_dicom_slide, write_leica_slide, write_slide, write_sparse_slide, write_tiled_pages

import histomode as hm
from histomode._core.boxes import Box
from histomode._io.discover import find_inputs, list_input_files
from histomode._io.pyramid import open_pyramid

RGB = make_noise((203, 301, 3), np.uint8)
REDUCED = make_noise((50, 75, 3), np.uint8, seed=1)  # The downsampling factor is not an integer.
STACK = make_noise((2, 3, 70, 90, 1))
APERIO_DESCRIPTION = "Aperio Image Library v12\n301x203 (32x32)|AppMag = 20|MPP = 0,4990"
RESOLUTION = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
JPEG_TAGS = {"compression": "jpeg", "subsampling": (1, 1)}


def write_aperio(path, tags=None, **options):
    pages = [(pixels, tags or {}) for pixels in (RGB, REDUCED)]
    return write_tiled_pages(path, pages, description=APERIO_DESCRIPTION, **options)


def write_aperio_jpeg(path, photometric, stream_colour_space, has_jfif=False):
    def encode(tile):
        stream = bytes(imagecodecs.jpeg8_encode(tile, outcolorspace=stream_colour_space, subsampling="444"))
        jfif = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
        return stream[:2] + jfif + stream[2:] if has_jfif else stream

    tags = JPEG_TAGS | {"compressionargs": {"outcolorspace": photometric}}
    return write_aperio(path, tags, encode=encode)


def write_trestle(path):
    """Write tiles of 32 pixels that overlap by 8, so that the slide is ``RGB[:200, :296]``."""
    rows, columns = (np.add.outer(np.arange(count) * 24, np.arange(32)).ravel() for count in (8, 12))
    tags = {"software": "MedScan", "description": "OverlapsXY= 8 8", "resolution": (0.5, 0.5)}
    return write_tiled_pages(path, [(RGB[rows][:, columns], tags)])


def write_argos(path):
    """Write three focal planes, of which `RGB` is the middle one."""
    xml = "<Argos.Scan.Metadata><MinZ>-1</MinZ><MaxZ>1</MaxZ></Argos.Scan.Metadata>"
    pages = [(pixels, RESOLUTION) for base in (RGB // 2, RGB, RGB // 3) for pixels in (base, REDUCED)]
    return write_tiled_pages(path, pages, extratags=[(65000, "s", 0, xml, True)])


def write_rgb_dicom(path, **options):
    return write_dicom_slide(path, [RGB[None, None], REDUCED[None, None]], **options) / "0-1.dcm"


SLIDE_WRITERS = {
    "aperio": write_aperio,
    "aperio rgb jpeg": lambda path: write_aperio_jpeg(path, "RGB", "RGB"),
    "aperio ycbcr jpeg": lambda path: write_aperio_jpeg(path, "YCBCR", "YCBCR"),
    "aperio rgb jpeg with jfif": lambda path: write_aperio_jpeg(path, "RGB", "RGB", has_jfif=True),
    "aperio ycbcr jpeg tagged rgb": lambda path: write_aperio_jpeg(path, "RGB", "YCBCR"),
    "aperio jpeg 2000": partial(
        write_aperio, tags={"compression": 33005}, encode=partial(imagecodecs.jpeg2k_encode, codecformat="j2k")
    ),
    "aperio jpeg 2000 ycbcr": partial(
        write_aperio, tags={"compression": 33003}, encode=partial(imagecodecs.jpeg2k_encode, codecformat="j2k")
    ),
    "aperio empty reduced tile": partial(write_aperio, is_stored=lambda *index: index != (1, 0, 1)),
    "aperio empty base tile": partial(write_aperio, is_stored=lambda *index: index != (0, 1, 5)),
    "argos": write_argos,
    "trestle": write_trestle,
    "leica": partial(write_leica_slide, pixels=RGB, origin_px=(70, 33), tile=32),
    "generic": partial(write_slide, pixels=RGB, tile=32, compression="jpeg"),
    "generic sparse": partial(write_sparse_slide, pixels=RGB, origin_px=(64, 32), tile=32),
    "dicom": write_rgb_dicom,
    "dicom sparse": partial(write_rgb_dicom, sparse=True),
    "dicom concatenation": partial(write_rgb_dicom, part_count=2),
}


def read_level_with_openslide(path, level):
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))


def assert_matches_rgba(image, rgba, tolerance=0):
    mask = np.ones(rgba.shape[:2], bool) if image.mask is None else image.mask
    np.testing.assert_array_equal(mask, rgba[..., 3] > 0)
    np.testing.assert_allclose(image.data[mask], rgba[mask][:, :3], atol=tolerance)


@pytest.mark.parametrize("name", SLIDE_WRITERS)
def test_every_level_matches_openslide(tmp_path, name):
    path = SLIDE_WRITERS[name](tmp_path / "slide")
    pyramid = open_pyramid(path)
    with openslide.OpenSlide(path) as slide:
        assert pyramid.levels == tuple(size[::-1] for size in slide.level_dimensions)
    assert_matches_rgba(hm.read_image(path), read_level_with_openslide(path, 0))
    for level, shape in enumerate(pyramid.levels):
        assert_matches_rgba(pyramid.read(level, Box(0, 0, *shape)), read_level_with_openslide(path, level))


# These levels have no single stored page that decodes as in OpenSlide, so OpenSlide renders their windows.
RENDERED = ("argos", "aperio jpeg 2000 ycbcr", "aperio empty reduced tile", "aperio empty base tile")


@pytest.mark.parametrize("name", SLIDE_WRITERS)
def test_window_is_crop_of_level(tmp_path, name):
    path = SLIDE_WRITERS[name](tmp_path / "slide")
    pyramid = open_pyramid(path)
    for level, (height, width) in enumerate(pyramid.levels[: 1 if name in RENDERED else None]):
        box = Box(height // 7, width // 5 + 1, height - 3, width - 1)
        assert_matches_rgba(pyramid.read(level, box), read_level_with_openslide(path, level)[box.slices])


def test_jpeg_dicom_level_is_within_rounding_of_openslide(tmp_path):
    path = write_rgb_dicom(tmp_path / "a", syntax=uid.JPEGBaseline8Bit, encode=imagecodecs.jpeg8_encode)
    box = Box(7, 16, 47, 74)
    assert_matches_rgba(open_pyramid(path).read(1, box), read_level_with_openslide(path, 1)[box.slices], 1)


def test_trestle_overlaps_are_removed(tmp_path):
    np.testing.assert_array_equal(hm.read_image(write_trestle(tmp_path / "a.tif")).data, RGB[:200, :296])


def test_argos_focal_stack_is_read_at_middle_plane(tmp_path):
    np.testing.assert_array_equal(hm.read_image(write_argos(tmp_path / "a.avs")).data, RGB)


def test_aperio_pixel_size_accepts_decimal_comma(tmp_path):
    assert open_pyramid(write_aperio(tmp_path / "a.svs")).spacing_um == (0.499, 0.499)


@pytest.mark.parametrize("pixels", [make_noise((70, 90)), make_noise((70, 90, 3)), RGB[..., 0]])
def test_aperio_slide_that_is_not_8_bit_rgb_keeps_stored_values(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.svs", pixels, tile=(32, 32), description=APERIO_DESCRIPTION, metadata=None)
    image = hm.read_image(tmp_path / "a.svs")
    np.testing.assert_array_equal(image.data, pixels, strict=True)
    assert image.spacing_um == (0.499, 0.499)


def test_fluorescence_leica_slide_keeps_stored_values(tmp_path):
    path = write_leica_slide(tmp_path / "a.scn", pixels := STACK[:, 0, ..., 0], (70, 33), tile=32)
    image = hm.read_image(path)
    np.testing.assert_array_equal(image.data, pixels, strict=True)
    assert (image.axes, image.spacing_um, image.channel_names) == ("CYX", (0.5, 0.5), ("dye 0", "dye 1"))
    np.testing.assert_array_equal(open_pyramid(path).read(1, Box(2, 3, 9, 20)).data, pixels[:, 8:36:4, 12:80:4])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"part_count": 2},
        {"sparse": True},
        {"syntax": uid.JPEG2000Lossless, "encode": partial(imagecodecs.jpeg2k_encode, codecformat="j2k")},
    ],
    ids=["native", "concatenation", "sparse", "compressed"],
)
def test_fluorescence_dicom_slide_keeps_stored_values(tmp_path, options):
    directory = write_dicom_slide(tmp_path / "a", [STACK, STACK[:, :, ::2, ::2]], **options)
    expected = STACK[..., 0].copy()
    if "sparse" in options:
        expected[..., :32, :32] = 0
    image = hm.read_image(directory / "1-1.dcm")
    np.testing.assert_array_equal(image.data, expected, strict=True)
    assert (image.axes, image.spacing_um, image.channel_names) == ("CZYX", (None, 0.5, 0.5), ("dye 0", "dye 1"))
    window = open_pyramid(directory).select_planes(Z=2).read(1, Box(33, 3, 35, 40))
    np.testing.assert_array_equal(window.data, STACK[:, 2, 66::2, 6:80:2, 0])


def test_truncated_fluorescence_dicom_slide_raises(tmp_path):
    path = write_dicom_slide(tmp_path / "a", [STACK]) / "0-1.dcm"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(hm.InputError, match="corrupt"):
        hm.read_image(path)


def test_dicom_slide_directory_is_read_in_windows(tmp_path):
    directory = write_rgb_dicom(tmp_path / "a").parent
    np.testing.assert_array_equal(open_pyramid(directory).read(0, Box(5, 6, 70, 80)).data, RGB[5:70, 6:80])


def test_dicom_slide_is_one_input(tmp_path):
    path = write_rgb_dicom(tmp_path / "a")
    assert find_inputs([tmp_path]) == find_inputs(list_input_files(path)) == [path]
    assert len(list_input_files(path)) == 2
