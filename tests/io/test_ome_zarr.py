"""OME-Zarr, beyond the reader contract."""

import numpy as np
import pytest
import zarr
from image_files import make_noise, write_zarr

import histomode as hm

RGB = make_noise((20, 30, 3), np.uint8)
CYX_AXES = [{"name": "c", "type": "channel"}] + [{"name": a, "type": "space", "unit": "micrometer"} for a in "yx"]
SCALE = {"type": "scale", "scale": [1, 0.5, 0.25]}
TRANSLATION = {"type": "translation", "translation": [0, 10, 20]}


def write_cyx(path, version, transforms, **multiscale):
    group = zarr.open_group(path, mode="w")
    group.create_array("s0", data=RGB.transpose(2, 0, 1))
    multiscale["datasets"] = [{"path": "s0", "coordinateTransformations": transforms}]
    group.attrs["ome"] = {"version": version, "multiscales": [multiscale]}
    return path


def test_zarr_scale_without_unit_gives_no_spacing(tmp_path):
    assert hm.read_image(write_zarr(tmp_path / "a", RGB[..., 0], "yx", [1, 1], unit=None)).spacing_um is None


def test_zarr_channels_named_red_green_blue_are_rgb(tmp_path):
    path = write_zarr(tmp_path / "a", np.moveaxis(RGB, -1, 0), "cyx", [1, 1, 1], channels="RGB")
    np.testing.assert_array_equal(hm.read_image(path).data, RGB)


def test_zarr_plate_fields_are_series(tmp_path):
    plate = zarr.open_group(tmp_path / "plate", mode="w")
    plate.attrs["ome"] = {"plate": {"wells": [{"path": "A/1"}, {"path": "A/2"}]}}
    for index, well in enumerate(("A/1", "A/2")):
        plate.require_group(well).attrs["ome"] = {"well": {"images": [{"path": "0"}]}}
        write_zarr(tmp_path / "plate" / well / "0", RGB[..., index], "yx", [1, 1])
    with pytest.raises(hm.InputError, match="A/2/0"):
        hm.read_image(tmp_path / "plate")
    np.testing.assert_array_equal(hm.read_image(tmp_path / "plate", series=1).data, RGB[..., 1])


@pytest.mark.parametrize(("version", "output"), [("0.6", {"name": "stage"}), ("0.6.dev2", "stage")])
def test_version_0_6_uses_intrinsic_coordinate_system(tmp_path, version, output):
    atlas = {"type": "scale", "scale": [1, 3, 3], "input": output, "output": {"name": "atlas"}}
    path = write_cyx(
        tmp_path / "a",
        version,
        [{"type": "sequence", "transformations": [SCALE, TRANSLATION], "output": output}],
        coordinateSystems=[{"name": name, "axes": CYX_AXES} for name in ("stage", "atlas")],
        coordinateTransformations=[atlas],
    )
    image = hm.read_image(path)
    assert (image.axes, image.spacing_um, image.translation_px) == ("CYX", (0.5, 0.25), {"Y": 20, "X": 80})


def test_version_0_6_uses_shared_scale_if_intrinsic_system_is_uncalibrated(tmp_path):
    path = write_cyx(
        tmp_path / "a",
        "0.6",
        [{"type": "identity", "output": {"name": "pixels"}}],
        coordinateSystems=[{"name": name, "axes": CYX_AXES} for name in ("physical", "pixels")],
        coordinateTransformations=[SCALE | {"input": {"name": "pixels"}, "output": {"name": "physical"}}],
    )
    assert hm.read_image(path).spacing_um == (0.5, 0.25)


@pytest.mark.parametrize("version", ["0.7", "0.10", "1.0"])
def test_later_version_raises(tmp_path, version):
    with pytest.raises(hm.InputError, match=f"version {version} is unsupported"):
        hm.read_image(write_cyx(tmp_path / "a", version, [SCALE], axes=CYX_AXES))


def test_shared_scale_applies_to_level_translation(tmp_path):
    path = write_cyx(tmp_path / "a", "0.5", [TRANSLATION], axes=CYX_AXES, coordinateTransformations=[SCALE])
    assert hm.read_image(path).translation_px == {"Y": 10, "X": 20}


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_series_paths_of_ome_group_are_read(tmp_path, zarr_format):
    root = zarr.open_group(tmp_path / "a", mode="w", zarr_format=zarr_format)
    series = {"series": ["right", "left"]}
    root.create_group("OME").attrs.update({"ome": series} if zarr_format == 3 else series)
    for index, name in enumerate(series["series"]):
        write_zarr(tmp_path / "a" / name, RGB[..., index], "yx", [1, 1], version=zarr_format)
    np.testing.assert_array_equal(hm.read_image(tmp_path / "a", series=1).data, RGB[..., 1])


@pytest.mark.parametrize("name_source", ["multiscales", "xml"])
def test_label_and_macro_images_are_skipped(tmp_path, name_source):
    zarr.open_group(tmp_path / "a", mode="w").create_group("OME")
    names = ["slide.svs", "label image", "macro image"]
    for index, name in enumerate(names):
        name = name if name_source == "multiscales" else ""
        write_cyx(tmp_path / "a" / str(index), "0.5", [SCALE], axes=CYX_AXES, name=name)
    if name_source == "xml":
        images = "".join(f'<Image Name="{name}"/>' for name in names)
        (tmp_path / "a/OME/METADATA.ome.xml").write_text(f"<OME>{images}</OME>")
    assert hm.read_image(tmp_path / "a").axes == "CYX"
