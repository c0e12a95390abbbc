"""PNG, JPEG and BMP, and labels or masks saved in those formats."""

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from image_files import make_noise

import histomode as hm
from histomode._io.read import read_labels

PALETTE = np.array([[0, 0, 0], [200, 10, 10], [10, 200, 10]], np.uint8)
INDICES = np.array([[0, 1, 2], [2, 2, 0]], np.uint8)


def save_with_pillow(path, pixels, **options):
    PIL.Image.fromarray(pixels).save(path, **options)
    return path


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3), (1, 1)])
def test_16_bit_png_keeps_its_values(tmp_path, shape):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(data := np.full(shape, 4000, np.uint16)))
    np.testing.assert_array_equal(hm.read_image(tmp_path / "a.png").data, data, strict=True)


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tif"])
def test_palette_gives_colours_as_image_and_indices_as_labels(tmp_path, name):
    pil_image = PIL.Image.fromarray(INDICES)
    pil_image.putpalette(PALETTE.tobytes())
    pil_image.save(tmp_path / name)
    np.testing.assert_array_equal(hm.read_image(tmp_path / name).data, PALETTE[INDICES])
    np.testing.assert_array_equal(read_labels(tmp_path / name).data, INDICES)


@pytest.mark.parametrize(("name", "sample_count"), [("a.png", 2), ("a.png", 4), ("a.tif", 2), ("a.tif", 4)])
def test_transparent_pixels_are_masked(tmp_path, name, sample_count):
    pixels = make_noise((4, 5, sample_count), np.uint8)
    pixels[1, :2, -1] = 0
    image = hm.read_image(save_with_pillow(tmp_path / name, pixels))
    np.testing.assert_array_equal(image.data, pixels[..., :-1].squeeze())
    np.testing.assert_array_equal(image.mask, pixels[..., -1] > 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_transparent_value_is_masked(tmp_path, dtype):
    image = hm.read_image(save_with_pillow(tmp_path / "a.png", INDICES.astype(dtype), transparency=2))
    np.testing.assert_array_equal(image.data, INDICES)
    np.testing.assert_array_equal(image.mask, INDICES != 2)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.png", "a.bmp"])
@pytest.mark.parametrize(("dpi", "size"), [(72, None), (300, None), (2400, None), (50_800, (0.5, 0.5))])
def test_generic_resolution_is_used_only_below_10_um(tmp_path, name, dpi, size):
    image = hm.read_image(save_with_pillow(tmp_path / name, INDICES, dpi=(dpi, dpi)))
    assert image.spacing_um == (size and pytest.approx(size, rel=1e-4))


@pytest.mark.parametrize("trailer", [b"", b"\xff\xd9"])
@pytest.mark.parametrize("shape", [(64, 64), (64, 64, 3)])
def test_truncated_jpeg_raises(tmp_path, shape, trailer):
    path = save_with_pillow(tmp_path / "a.jpg", make_noise(shape, np.uint8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] + trailer)
    with pytest.raises(hm.InputError, match=r"a\.jpg.*corrupt"):
        hm.read_image(path)


def test_uniform_grey_jpeg_is_not_reported_as_truncated(tmp_path):
    assert (hm.read_image(save_with_pillow(tmp_path / "a.jpg", np.full((40, 40, 3), 128, np.uint8))).data == 128).all()


def test_exif_orientation_is_noted_and_not_applied(tmp_path):
    exif = PIL.Image.Exif()
    exif[274] = 6
    image = hm.read_image(save_with_pillow(tmp_path / "a.jpg", INDICES, exif=exif))
    assert image.data.shape == INDICES.shape
    assert "90° clockwise" in image.notes[0]


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_is_converted_to_rgb(tmp_path, name):
    PIL.Image.new("CMYK", (16, 16), (0, 255, 255, 55)).save(tmp_path / name, quality=100 if "jpg" in name else None)
    np.testing.assert_allclose(hm.read_image(tmp_path / name).data[0, 0], (200, 0, 0), atol=2)


def test_format_is_detected_from_content(tmp_path):
    assert hm.read_image(save_with_pillow(tmp_path / "a.tif", INDICES, format="PNG")).format == "PNG"


def test_unreadable_paths_have_specific_messages(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("not an image")
    causes = {
        "missing.png": "no such file",
        "empty.png": "is empty",
        "text.png": "no supported format",
        "": "neither a DICOM",
    }
    for name, cause in causes.items():
        with pytest.raises(hm.InputError, match=cause):
            hm.read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("pixels", "labels"),
    [
        (np.dstack([INDICES] * 3), INDICES),
        (np.dstack([INDICES, 0 * INDICES, 0 * INDICES, 0 * INDICES + 255]), INDICES),
        (PALETTE[[0, 2, 1]][INDICES], INDICES),
        (np.array([[255, 255, 255], [0, 0, 9], [9, 0, 0]], np.uint8)[INDICES], INDICES),
        (np.dstack([0 * INDICES] * 3 + [INDICES]), INDICES > 0),
        (INDICES > 0, INDICES > 0),
    ],
    ids=["grey as RGB", "in red", "colours on black", "colours on white", "black on transparent", "one bit"],
)
def test_read_labels_decodes_colour_images(tmp_path, pixels, labels):
    np.testing.assert_array_equal(read_labels(save_with_pillow(tmp_path / "a.png", pixels)).data, labels)


def test_read_labels_requires_non_negative_integers(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", INDICES.astype(np.float32))
    assert read_labels(tmp_path / "a.tif").data.dtype.kind == "i"
    for values, cause in ((INDICES / 2, "fractional"), (-INDICES.astype(np.int16), "negative")):
        tifffile.imwrite(tmp_path / "a.tif", values)
        with pytest.raises(hm.InputError, match=cause):
            read_labels(tmp_path / "a.tif")


def test_jpeg_ignores_pillow_pixel_limit(tmp_path, monkeypatch):
    PIL.Image.new("L", (64, 64), 90).save(tmp_path / "a.jpg")
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100)
    assert hm.read_image(tmp_path / "a.jpg").data.shape == (64, 64)
    assert PIL.Image.MAX_IMAGE_PIXELS == 100
