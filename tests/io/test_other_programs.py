"""Open written files in ImageJ, SimpleITK and ome-zarr-models, and read a file that ImageJ wrote."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from image_files import make_noise

import histomode as hm
from histomode._io.label_zarr import write_label_zarr
from histomode._io.write import write_image

IMAGEJ_JAR = Path("/usr/share/java/ij.jar")
# Saves a stack with a Z spacing of 1 µm to the first argument, and prints one line for each other argument.
IMAGEJ_PROGRAM = """
import ij.*;

public class Describe {
    public static void main(String[] paths) {
        ImagePlus stack = IJ.createImage("stack", "16-bit", 8, 8, 3);
        stack.getCalibration().setUnit("um");
        stack.getCalibration().pixelWidth = stack.getCalibration().pixelHeight = 0.5;
        IJ.saveAsTiff(stack, paths[0]);
        for (int i = 1; i < paths.length; i++) {
            ImagePlus image = IJ.openImage(paths[i]);
            var calibration = image.getCalibration();
            int last = image.getStackSize();
            System.out.println(
                image.getNFrames() + " " + image.getNSlices() + " " + image.getNChannels() + " "
                + calibration.pixelDepth + " " + calibration.pixelHeight + " " + calibration.pixelWidth + " "
                + calibration.getX(0) + " " + image.getStack().getProcessor(last).getf(2, 1) + " "
                + image.getStack().getSliceLabel(last));
        }
        System.exit(0);
    }
}
"""
DATA = make_noise((4, 3, 2, 20, 30))
LABELS = hm.Image(DATA[0, :, 0], "ZYX", (2.0, 0.5, 0.25), translation_px={"Z": 3, "Y": 20, "X": 80})
CHANNELS = hm.Image(DATA, "TZCYX", (2.0, 0.5, 0.25), channel_names=("DAPI", "GFP"))


@pytest.fixture(scope="module")
def imagej_run(tmp_path_factory):
    """The path of the stack that ImageJ saved, and its description of `LABELS` and of `CHANNELS`."""
    if not (IMAGEJ_JAR.is_file() and shutil.which("javac")):
        pytest.skip("needs Debian's imagej and a JDK")
    directory = tmp_path_factory.mktemp("imagej")
    (directory / "Describe.java").write_text(IMAGEJ_PROGRAM)
    paths = [write_image(directory, "labels", LABELS), write_image(directory, "channels", CHANNELS)]
    command = ["java", "-Djava.awt.headless=true", "-cp", IMAGEJ_JAR, "Describe.java", "saved.tif", *paths]
    return directory / "saved.tif", subprocess.check_output(command, cwd=directory, text=True).splitlines()


def test_imagej_reads_labels_with_calibration_and_origin(imagej_run):
    assert imagej_run[1][0] == f"1 3 1 2.0 0.5 0.25 20.0 {LABELS.data[-1, 1, 2]}.0 null"


def test_imagej_reads_hyperstack_with_channel_names(imagej_run):
    assert imagej_run[1][1] == f"4 3 2 2.0 0.5 0.25 0.0 {DATA[-1, -1, -1, 1, 2]}.0 GFP"


def test_z_spacing_that_imagej_omits_is_one(imagej_run):
    assert hm.read_image(imagej_run[0]).spacing_um == (1, 0.5, 0.5)


def test_translation_round_trips_through_imagej_tiff(tmp_path):
    assert hm.read_image(write_image(tmp_path, "a", LABELS)).translation_px == LABELS.translation_px


def test_ome_tiff_has_translation_as_plane_positions(tmp_path):
    path = write_image(tmp_path, "a", replace(LABELS, data=LABELS.data.astype(np.uint32) << 16))
    planes = tifffile.xml2dict(tifffile.tiffcomment(path))["OME"]["Image"]["Pixels"]["Plane"]
    positions = [[plane[f"Position{axis}"] for axis in "ZYX"] for plane in planes]
    assert positions == [[6, 10, 20], [8, 10, 20], [10, 10, 20]]


@pytest.mark.parametrize("shift", [0, 16], ids=["ImageJ TIFF", "OME-TIFF"])
def test_simpleitk_reads_tiff_labels(tmp_path, shift):
    sitk = pytest.importorskip("SimpleITK")
    labels = LABELS.data.astype(np.uint32) << shift
    actual = sitk.ReadImage(str(write_image(tmp_path, "a", replace(LABELS, data=labels))))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(actual), labels)


def test_label_zarr_is_valid_and_keeps_translation_at_every_level(tmp_path):
    models = pytest.importorskip("ome_zarr_models.v04.image_label")
    write_label_zarr(tmp_path / "a.zarr", replace(LABELS, data=np.ones((2, 9, 5000), np.uint8)), np.uint8)
    group = models.ImageLabel.from_zarr(zarr.open_group(tmp_path / "a.zarr", mode="r"))
    datasets = group.attributes.multiscales[0].datasets
    assert len(datasets) > 1
    assert all(dataset.coordinateTransformations[1].translation == [6, 10, 20] for dataset in datasets)
