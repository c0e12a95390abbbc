import numpy as np
import pytest
import tifffile
from image_files import make_noise

import histomode as hm
from histomode._io.discover import find_inputs, list_input_files

STACK = make_noise((3, 32, 48))
RGB = make_noise((32, 48, 3), np.uint8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def assert_reads(path, data, axes, **options):
    image = hm.read_image(path, **options)
    np.testing.assert_array_equal(image.data, data, strict=True)
    assert image.axes == axes
    return image


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"compression": "zstd", "bigtiff": True}])
def test_three_grey_planes_are_not_rgb(path, options):
    tifffile.imwrite(path, STACK, photometric="minisblack", **options)
    assert_reads(path, STACK, "ZYX")


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"compression": "lzw"}])
@pytest.mark.parametrize(("data", "axes"), [(STACK, "ZYX"), (np.stack([RGB, RGB // 2]), "ZYXS")])
def test_appended_planes_form_one_stack(path, data, axes, options):
    for plane in data:
        tifffile.imwrite(path, plane, append=True, **options)
    assert_reads(path, data, axes)


@pytest.mark.parametrize("options", [{}, {"metadata": None}])
def test_stack_truncated_between_pages_raises(path, options):
    for plane in STACK:
        size = path.stat().st_size if path.exists() else 0
        tifffile.imwrite(path, plane, append=True, **options)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(hm.InputError, match="corrupt"):
        hm.read_image(path)


@pytest.mark.parametrize("options", [{"imagej": True}, {"photometric": "minisblack"}])
def test_truncated_stack_with_one_ifd_raises(path, options):
    tifffile.imwrite(path, STACK, truncate=True, **options)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(hm.InputError, match="corrupt"):
        hm.read_image(path)


@pytest.mark.parametrize("dialect", ["imagej", "ome"])
def test_colour_table_does_not_replace_intensities(path, dialect):
    colormap = make_noise((3, 256)) * 16
    tifffile.imwrite(path, RGB[..., 0], colormap=colormap, photometric="palette", **{dialect: True})
    assert_reads(path, RGB[..., 0], "YX")


def test_planar_rgb_has_samples_last(path):
    tifffile.imwrite(path, np.moveaxis(RGB, -1, 0), photometric="rgb", planarconfig="separate")
    assert_reads(path, RGB, "YXS")


def test_non_rgb_samples_are_channels(path):
    tifffile.imwrite(path, STACK, photometric="minisblack", planarconfig="separate")
    assert_reads(path, STACK, "CYX")


@pytest.mark.parametrize(
    ("options", "stored"),
    [({"compression": "jpeg"}, (200, 100, 50)), ({"photometric": "ycbcr", "subsampling": (1, 1)}, (124, 86, 182))],
)
def test_ycbcr_is_converted_to_rgb(path, options, stored):
    tifffile.imwrite(path, np.full((16, 16, 3), stored, np.uint8), **options)
    np.testing.assert_allclose(hm.read_image(path).data[8, 8], (200, 100, 50), atol=2)


def test_min_is_white_keeps_its_values(path):
    tifffile.imwrite(path, STACK[0], photometric="miniswhite")
    assert assert_reads(path, STACK[0], "YX").inverted


def test_each_series_has_its_name_and_spacing(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(RGB, metadata={"Name": "left", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
        file.write(STACK[0], metadata={"Name": "right", "PhysicalSizeX": 2, "PhysicalSizeY": 2})
    with pytest.raises(hm.InputError, match=r"0 \(left, YXS 32×48×3\), 1 \(right, YX 32×48\) with --series"):
        hm.read_image(path)
    assert assert_reads(path, STACK[0], "YX", series=1).spacing_um == (2, 2)


def test_pyramid_with_thumbnail_is_one_image(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB, tile=(16, 16), subifds=1)
        file.write(RGB[::2, ::2], tile=(16, 16), subfiletype=1)
        file.write(RGB[:5, :9], subfiletype=1)
    assert_reads(path, RGB, "YXS")


def test_missing_tiles_are_masked(path):
    tiles = iter([RGB[:16, :16], None])
    tifffile.imwrite(path, tiles, shape=(16, 32, 3), dtype=np.uint8, tile=(16, 16), compression="zlib")
    assert hm.read_image(path).mask.all(axis=0).tolist() == [True] * 16 + [False] * 16


def test_positions_are_separate_images(path):
    tifffile.imwrite(path, STACK, photometric="minisblack", metadata={"axes": "RYX"})
    assert_reads(path, STACK[2], "YX", series=2)


@pytest.mark.parametrize(
    ("unit", "resolution", "spacing"),
    [("inch", 300, None), ("cm", 28.35, None), ("pixel", 1, None), ("mm", 2, (None, 500, 500))],
)
def test_imagej_units_are_converted(path, unit, resolution, spacing):
    metadata = {"unit": unit, "axes": "ZYX"}
    tifffile.imwrite(path, STACK, imagej=True, resolution=(resolution,) * 2, metadata=metadata)
    assert hm.read_image(path).spacing_um == spacing


def test_ome_placeholder_sizes_give_no_spacing(path):
    tifffile.imwrite(path, RGB, ome=True, metadata={"PhysicalSizeX": 352.7778, "PhysicalSizeY": 352.7778})
    assert hm.read_image(path).spacing_um is None
    tifffile.imwrite(path, RGB, ome=True, resolution=(1e4, 1e4), resolutionunit="centimeter")
    assert hm.read_image(path).spacing_um is None


@pytest.mark.parametrize("metadata_file", [None, "z0.ome.tif", "set.companion.ome"])
def test_ome_set_is_one_image_from_any_member(tmp_path, metadata_file):
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(3)
    )
    image = (
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="48" '
        f'SizeY="32" SizeZ="3" SizeC="1" SizeT="1" PhysicalSizeZ="2"><Channel/>{planes}</Pixels></Image>'
    )
    xml = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{}">{}</OME>'
    paths = [tmp_path / f"z{z}.ome.tif" for z in range(3)]
    for z, path in enumerate(paths):
        body = image if metadata_file in (None, path.name) else f'<BinaryOnly MetadataFile="{metadata_file}" UUID="x"/>'
        tifffile.imwrite(path, STACK[z], description=xml.format(f"urn:uuid:{z}", body), metadata=None)
    if metadata_file == "set.companion.ome":
        (tmp_path / metadata_file).write_text(xml.format("x", image))
    for path in paths:
        assert assert_reads(path, STACK, "ZYX").spacing_um == (2, None, None)
        assert set(list_input_files(path)) == set(tmp_path.iterdir())
    assert find_inputs([tmp_path]) == find_inputs(paths) == paths[:1]
    paths[2].unlink()
    with pytest.raises(hm.InputError, match=r"needs z2\.ome\.tif"):
        hm.read_image(paths[1])
