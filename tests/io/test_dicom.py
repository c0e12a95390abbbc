import gzip
import shutil
from dataclasses import replace

import imagecodecs
import numpy as np
import pydicom
import pytest
from image_files import PATIENT_NAME, make_noise, make_sequence, write_dicom, write_dicom_series
from pydicom import uid

import histomode as hm
from histomode._io.discover import find_inputs, list_input_files
from histomode._io.write import write_image

VOLUME = make_noise((5, 12, 16))
OBLIQUE = (0.8, 0.6, 0, 0, 0, -1)


@pytest.mark.parametrize(
    ("slope", "intercept", "values"), [(2, -1000, [-1000, -800]), (0.5, 0.25, [0.25, 50.25]), (700, 0, [0, 70_000])]
)
def test_rescale_slope_and_intercept_are_applied(tmp_path, slope, intercept, values):
    path = write_dicom(tmp_path / "a", np.array([[0, 100]], np.uint16), RescaleSlope=slope, RescaleIntercept=intercept)
    assert hm.read_image(path).data.tolist() == [values]


def test_modality_lut_is_applied(tmp_path):
    table = make_sequence(LUTDescriptor=[3, 0, 16], LUTData=np.array([5, 50, 500], "<u2").tobytes())
    path = write_dicom(tmp_path / "a", np.array([[2, 0]], np.uint8), ModalityLUTSequence=table)
    assert hm.read_image(path).data.tolist() == [[500, 5]]


def test_monochrome1_keeps_values_and_sets_inverted(tmp_path):
    image = hm.read_image(write_dicom(tmp_path / "a", VOLUME[0], photometric="MONOCHROME1"))
    np.testing.assert_array_equal(image.data, VOLUME[0])
    assert image.inverted
    assert "MONOCHROME1" in image.notes[0]


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.RLELossless, None),
        (uid.JPEGLosslessSV1, lambda a: imagecodecs.jpeg8_encode(a.view("u2"), lossless=True, bitspersample=16)),
        (uid.JPEGLSLossless, lambda a: imagecodecs.jpegls_encode(a.view("u2"))),
        (uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k", reversible=True)),
    ],
    ids=["RLE", "JPEG lossless", "JPEG-LS", "JPEG 2000"],
)
@pytest.mark.parametrize("data", [VOLUME, VOLUME.astype(np.int16) - 2000], ids=["unsigned", "signed"])
def test_compressed_frames_decode_exactly_and_truncation_raises(tmp_path, syntax, encode, data):
    path = write_dicom(tmp_path / "a", data, syntax=syntax, encode=encode)
    np.testing.assert_array_equal(hm.read_image(path).data, data, strict=True)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(hm.InputError, match="corrupt"):
        hm.read_image(path)


def test_signed_12_bit_lossless_jpeg_decodes_exactly(tmp_path):
    def encode(frame):
        return imagecodecs.jpeg8_encode(frame.view("u2") & 0xFFF, lossless=True, bitspersample=12)

    data = VOLUME[0].astype(np.int16) - 2000
    path = write_dicom(tmp_path / "a", data, syntax=uid.JPEGLosslessSV1, encode=encode, BitsStored=12)
    np.testing.assert_array_equal(hm.read_image(path).data, data)


@pytest.mark.parametrize(
    ("photometric", "syntax", "encode"),
    [
        ("YBR_FULL_422", uid.JPEGBaseline8Bit, lambda a: imagecodecs.jpeg8_encode(a, level=98)),
        ("RGB", uid.JPEGBaseline8Bit, lambda a: imagecodecs.jpeg8_encode(a, level=98, outcolorspace="RGB")),
        ("RGB", uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        ("YBR_RCT", uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k")),
    ],
)
def test_compressed_colour_is_converted_to_rgb(tmp_path, photometric, syntax, encode):
    colour = np.full((16, 16, 3), (200, 100, 50), np.uint8)
    options = {"syntax": syntax, "encode": encode, "PhotometricInterpretation": photometric}
    path = write_dicom(tmp_path / "a", colour, photometric="RGB", **options)
    np.testing.assert_allclose(hm.read_image(path).data, colour, atol=2)


def test_file_without_preamble_is_read(tmp_path):
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a", VOLUME[0]))
    del dataset.file_meta
    dataset.preamble = None
    pydicom.dcmwrite(tmp_path / "a", dataset, implicit_vr=True, little_endian=True, force_encoding=True)
    np.testing.assert_array_equal(hm.read_image(tmp_path / "a").data, VOLUME[0])


@pytest.mark.parametrize(
    ("depths", "message"),
    [
        ((0, 2, 6, 8, 10), r"gap of 4 mm between the slices at 32 and 36 mm.*1 slice\(s\) missing"),
        ((0, 6, 8), r"gap of 6 mm.*2 slice\(s\) missing"),
        ((0, 2, 4, 7, 10), "uneven"),
        ((0, 0, 2, 2, 4), "missing or duplicated"),
    ],
)
def test_series_with_irregular_positions_raises(tmp_path, depths, message):
    with pytest.raises(hm.InputError, match=message):
        hm.read_image(write_dicom_series(tmp_path / "s", VOLUME[: len(depths)], depths=depths))


def test_series_tolerates_rounded_positions_duplicates_and_scouts(tmp_path):
    directory = write_dicom_series(tmp_path / "s", VOLUME, depths=(0, 0.6, 1.3, 1.9, 2.5))
    shutil.copy(directory / "IM0", directory / "IM0 copy")
    write_dicom_series(directory, VOLUME[:1], prefix="scout", cosines=OBLIQUE)
    image = hm.read_image(directory)
    np.testing.assert_array_equal(image.data, VOLUME)
    assert image.spacing_um[0] == 625
    assert "1 DICOM file(s)" in image.notes[0]


def test_rescale_slope_is_applied_per_slice(tmp_path):
    for index in range(2):
        write_dicom_series(tmp_path, VOLUME[:1], depths=[index], prefix=str(index), RescaleSlope=index + 1)
    np.testing.assert_array_equal(hm.read_image(tmp_path).data, [VOLUME[0], VOLUME[0] * 2])


def test_repeated_positions_form_time_series(tmp_path):
    for time, prefix in enumerate("ba"):
        write_dicom_series(tmp_path, VOLUME + time, prefix=prefix, TemporalPositionIdentifier=time + 1)
    image = hm.read_image(tmp_path)
    assert image.axes == "TZYX"
    np.testing.assert_array_equal(image.data, [VOLUME, VOLUME + 1])


@pytest.mark.parametrize("other", [{"SeriesInstanceUID": "1.2.4", "SeriesNumber": 2}, {"EchoNumbers": 2}])
def test_series_list_contains_no_free_text(tmp_path, other):
    write_dicom_series(tmp_path, VOLUME, prefix="a", SeriesDescription=PATIENT_NAME)
    write_dicom_series(tmp_path, VOLUME + 1, prefix="b", **other)
    with pytest.raises(hm.InputError, match=r"contains 2 images.*--series") as error_info:
        hm.read_image(tmp_path)
    assert PATIENT_NAME not in str(error_info.value)
    np.testing.assert_array_equal(hm.read_image(tmp_path, series=1).data, VOLUME + 1)


def test_radiographs_and_unrelated_files_are_separate_inputs(tmp_path):
    paths = [write_dicom(tmp_path / name, VOLUME[0], Modality="CR") for name in "ab"]
    paths.append(write_dicom(tmp_path / "c", VOLUME[0]))
    assert find_inputs([tmp_path]) == paths


def test_enhanced_file_is_sorted_and_rescaled_per_frame(tmp_path):
    shared = make_sequence(
        PixelMeasuresSequence=make_sequence(PixelSpacing=[0.5, 0.75]),
        PlaneOrientationSequence=make_sequence(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
    )
    per_frame = [
        make_sequence(
            PlanePositionSequence=make_sequence(ImagePositionPatient=[0, 0, -2 * index]),
            PixelValueTransformationSequence=make_sequence(RescaleSlope=1, RescaleIntercept=index),
        )[0]
        for index in range(5)
    ]
    groups = {"SharedFunctionalGroupsSequence": shared, "PerFrameFunctionalGroupsSequence": per_frame}
    image = hm.read_image(write_dicom(tmp_path / "a", VOLUME, **groups))
    np.testing.assert_array_equal(image.data, (VOLUME + np.arange(5)[:, None, None])[::-1])
    assert (image.axes, image.spacing_um) == ("ZYX", (2000, 500, 750))


def test_cine_loop_is_time_series(tmp_path):
    assert hm.read_image(write_dicom(tmp_path / "a", VOLUME, FrameTime=30)).axes == "TYX"


def test_label_geometry_matches_simpleitk_series(tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    directory = write_dicom_series(tmp_path / "s", VOLUME, cosines=OBLIQUE)
    image = hm.read_image(directory)
    path = write_image(tmp_path, "labels", replace(image, data=image.data % 3))
    series = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    labels = sitk.ReadImage(str(path))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(labels), sitk.GetArrayFromImage(series) % 3)
    for getter in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(labels, getter)(), getattr(series, getter)(), atol=1e-4)
    np.testing.assert_allclose(hm.read_image(path).affine, image.affine, atol=1e-4)
    assert b"Secret" not in gzip.decompress(path.read_bytes())


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ({"EchoTime": 10}, {"EchoTime": 80}, "TE 80 ms"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M"]}, {"ImageType": ["ORIGINAL", "PRIMARY", "P"]}, "phase"),
    ],
)
def test_contrasts_at_same_positions_are_separate_images(tmp_path, first, second, name):
    write_dicom_series(tmp_path, VOLUME, prefix="a", **first)
    write_dicom_series(tmp_path, VOLUME + 1, prefix="b", **second)
    with pytest.raises(hm.InputError, match=f"contains 2 images.*{name}"):
        hm.read_image(tmp_path)
    np.testing.assert_array_equal(hm.read_image(tmp_path, series=1).data, VOLUME + 1)


def test_echo_time_that_varies_between_slices_does_not_split_volume(tmp_path):
    for index, plane in enumerate(VOLUME):
        write_dicom_series(tmp_path, [plane], depths=[index], prefix=str(index), EchoTime=10 + index % 2)
    np.testing.assert_array_equal(hm.read_image(tmp_path).data, VOLUME)


@pytest.fixture
def concatenation_parts(tmp_path):
    shared = make_sequence(
        PixelMeasuresSequence=make_sequence(PixelSpacing=[1, 1]),
        PlaneOrientationSequence=make_sequence(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
    )
    per_frame = [
        make_sequence(PlanePositionSequence=make_sequence(ImagePositionPatient=[0, 0, z]))[0] for z in range(5)
    ]
    return [
        write_dicom(
            tmp_path / name,
            VOLUME[frames],
            ConcatenationUID="1.2.9",
            InConcatenationNumber=number,
            InConcatenationTotalNumber=2,
            SharedFunctionalGroupsSequence=shared,
            PerFrameFunctionalGroupsSequence=per_frame[frames],
        )
        for name, number, frames in (("b.dcm", 1, slice(0, 3)), ("a.dcm", 2, slice(3, 5)))
    ]


def test_concatenation_is_one_volume_from_any_part(tmp_path, concatenation_parts):
    for path in (tmp_path, *concatenation_parts):
        np.testing.assert_array_equal(hm.read_image(path).data, VOLUME)


def test_concatenation_is_one_input(tmp_path, concatenation_parts):
    assert len(find_inputs([tmp_path])) == len(find_inputs(concatenation_parts)) == 1
    assert list_input_files(concatenation_parts[0]) == concatenation_parts


def test_incomplete_concatenation_raises(concatenation_parts):
    concatenation_parts[1].unlink()
    with pytest.raises(hm.InputError, match="part 2 of the concatenation is missing"):
        hm.read_image(concatenation_parts[0])


@pytest.mark.parametrize(("vr", "padding_value"), [("SS", -2000), ("US", 63_536)])
def test_padding_is_masked_by_stored_value(tmp_path, vr, padding_value):
    volume = np.where(VOLUME % 3, VOLUME.astype(np.int16), -2000)
    write_dicom_series(tmp_path, volume, RescaleSlope=2, RescaleIntercept=-1024)
    for path in list(tmp_path.iterdir()):
        dataset = pydicom.dcmread(path)
        dataset.add_new("PixelPaddingValue", vr, padding_value)
        dataset.save_as(path)
    np.testing.assert_array_equal(hm.read_image(tmp_path).mask, volume != -2000)


def test_padding_range_is_masked(tmp_path):
    path = write_dicom(tmp_path / "a", VOLUME[0], PixelPaddingValue=900, PixelPaddingRangeLimit=0)
    np.testing.assert_array_equal(hm.read_image(path).mask, VOLUME[0] > 900)


@pytest.fixture
def tilted_series(tmp_path):
    """A series whose slices are tilted by 20° against the direction of the table."""
    cosines = (1, 0, 0, 0, 0.939693, -0.34202)
    for index, plane in enumerate(VOLUME):
        position = {"ImagePositionPatient": [-10, 20, 2.5 * index]}
        write_dicom_series(tmp_path / "s", [plane], prefix=str(index), cosines=cosines, **position)
    return tmp_path / "s"


def test_labels_of_tilted_series_overlay_it_in_simpleitk(tmp_path, tilted_series):
    sitk = pytest.importorskip("SimpleITK")
    labels = sitk.ReadImage(str(write_image(tmp_path, "labels", hm.read_image(tilted_series))))
    series = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tilted_series)))
    for getter in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(labels, getter)(), getattr(series, getter)(), atol=1e-4)


def test_labels_of_tilted_series_keep_sheared_affine(tmp_path, tilted_series):
    image = hm.read_image(tilted_series)
    np.testing.assert_allclose(hm.read_image(write_image(tmp_path, "a", image)).affine, image.affine, atol=1e-4)
