"""Draw the manual's figures from synthetic data: ``python docs/make_images.py [NAME ...]``.

It needs the ``test`` extra, and ``chromium`` on the path for the plate.
"""

import contextlib
import io
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import matplotlib
import nibabel
import numpy as np
import PIL.Image
import shapely
import tifffile
from matplotlib import pyplot
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright
from scipy.ndimage import gaussian_filter

import histomode as hm
from histomode._jobs.vessels.synthetic import make_stained_field

DOCS = Path(__file__).resolve().parent
MAX_WIDTH_PX = 900
JPEG_QUALITY = 70


def make_panels(images: dict[str, np.ndarray], **options: object) -> Figure:
    """Return `images` side by side, with their keys as titles. `options` go to ``imshow``."""
    height, width = next(iter(images.values())).shape[:2]
    size = 9, 9 / len(images) * height / width + 0.35
    figure, axes = pyplot.subplots(1, len(images), figsize=size, layout="constrained")
    for one, (title, image) in zip(axes, images.items(), strict=True):
        one.imshow(image, cmap="gray", **options)
        one.set_title(title, fontsize=11)
        one.set_axis_off()
    return figure


def outline_objects(figure: Figure, labels: np.ndarray) -> None:
    """Outline each label in the last panel. The overlay's own lines are too thin at this size."""
    for label in np.unique(labels)[1:]:
        figure.axes[-1].contour(labels == label, [0.5], colors="#00c832", linewidths=1.3)


def make_classes(size: int = 240) -> np.ndarray:
    """Return smooth regions with the values 0, 1 and 2."""
    field = gaussian_filter(np.random.default_rng(1).normal(size=(size, size)), size / 16)
    return np.digitize(field, np.quantile(field, [0.5, 0.8]))


def make_nuclei(shape: tuple[int, int], count: int, seed: int) -> np.ndarray:
    """Return a nuclear and a marker channel of up to `count` ellipses. Every third one is positive."""
    random, (y, x), channels, centres = np.random.default_rng(seed), np.indices(shape), np.zeros((2, *shape)), []
    for centre in random.uniform(0, shape, (count, 2)):
        if all(np.hypot(*centre - other) > 20 for other in centres):
            centres.append(centre)
            offsets = (x - centre[1] + 1j * (y - centre[0])) * np.exp(1j * random.uniform(0, np.pi))
            is_inside = np.hypot(offsets.real / 13, offsets.imag / 10) < 1
            channels[:, is_inside] = np.c_[[random.uniform(400, 900), 500 * (len(centres) % 3 == 0)]]
    return random.poisson(100 + gaussian_filter(channels, (0, 1.2, 1.2))).astype(np.uint16)


def draw_regions() -> Figure:
    image = make_stained_field().image
    regions = {
        "Tumor": (shapely.box(40, 40, 620, 728), "tab:red"),
        "Stroma": (shapely.box(620, 200, 984, 728), "tab:green"),
        "Ignore*": (shapely.Point(250, 330).buffer(150), "black"),
    }
    features = [
        {"type": "Feature", "geometry": polygon.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, (polygon, _) in regions.items()
    ]
    Path("regions.geojson").write_text(json.dumps(features))
    result = hm.count_vessels(image, roi="regions.geojson")
    figure = make_panels({"Annotations": image.data, f"{result.count} vessels are counted": image.data})
    included = (regions["Tumor"][0] | regions["Stroma"][0]) - regions["Ignore*"][0]
    is_outside = ~shapely.contains_xy(included, *np.indices(result.labels.shape)[::-1])
    figure.axes[1].imshow(is_outside[..., None] * np.array([0, 0, 0, 0.45]))
    outline_objects(figure, result.labels)
    for name, (polygon, colour) in regions.items():
        figure.axes[0].plot(*polygon.exterior.xy, color=colour)
        left, top, right, _ = polygon.bounds
        figure.axes[0].text((left + right) / 2, top + 12, name, color="white", ha="center", backgroundcolor=colour)
    return figure


def draw_thresholds() -> Figure:
    pixels = np.random.default_rng(0).normal(1000 + 1000 * make_classes(), 220).astype(np.uint16)
    return hm.segment(pixels).plot()


def draw_relaxation() -> Figure:
    pixels = np.random.default_rng(0).normal(2000 + 1000 * make_classes(), 350).astype(np.uint16)
    labels = {f"--refine {name}": hm.segment(pixels, classes=3, refine=name).labels for name in ("none", "relax")}
    return make_panels({"Input": pixels} | labels)


def draw_channels() -> Figure:
    means = np.array([[100, 100], [300, 120], [140, 320]])[make_classes()]
    image = hm.Image(np.random.default_rng(0).normal(means, 28), "YXC", channel_names=("DAPI", "GFP"))
    return hm.segment(image, channels=["DAPI", "GFP"]).plot()


def draw_smoothing() -> Figure:
    pixels = np.random.default_rng(0).normal(60 + 65 * make_classes(), 10).astype(np.uint8)
    once, recursive = (hm.smooth(pixels, range_radius=25, recursive=flag).image for flag in (False, True))
    return make_panels({"Input": pixels, "One pass": once, "--recursive": recursive}, vmin=30, vmax=220)


def draw_vessels() -> Figure:
    image = make_stained_field(1, (480, 640)).image
    result = hm.count_vessels(image)
    figure = make_panels({"Input": image.data, f"{result.count} vessels": image.data})
    outline_objects(figure, result.labels)
    return figure


def draw_slide() -> Path:
    pixels = make_stained_field(2, (1536, 2048), 1.0).image.data
    y, x = np.indices(pixels.shape[:2])
    pixels[np.hypot((y - 768) / 700, (x - 1024) / 950) > 1] = np.percentile(pixels, 99.5, axis=(0, 1))
    with tifffile.TiffWriter("slide.tif") as writer:
        writer.write(pixels, tile=(256, 256), metadata=None)
        writer.write(pixels[::4, ::4], tile=(256, 256), subfiletype=1, metadata=None)
    return hm.count_vessels("slide.tif", pixel_size_um=1, hot_spot_area_mm2=0.15).save("slide") / "overlay.png"


def draw_nuclei() -> Figure:
    channels = make_nuclei((300, 400), 110, 0)
    result = hm.count_nuclei(hm.Image(channels, "CYX", channel_names=("DAPI", "EdU")), marker="EdU")
    title = f"{result.count} nuclei, {result.summary['positive_count']} positive"
    return make_panels({"DAPI": channels[0], "EdU": channels[1], title: result.overlay})


def draw_brain() -> Path:
    head, *_ = runpy.run_path(str(DOCS.parent / "tests" / "brain_phantom.py"))["make_head"]()
    nibabel.save(nibabel.Nifti1Image(head, np.diag([2.5, 2.5, 2.5, 1])), "head.nii")
    return hm.segment_brain("head.nii").save("brain") / "overlay.png"


def draw_plate() -> io.BytesIO:
    Path("plate").mkdir()
    for index, (row, column) in enumerate(np.ndindex(4, 6)):
        for channel, pixels in enumerate(make_nuclei((160, 160), 40 - 6 * column, index), 1):
            tifffile.imwrite(f"plate/{'ABCD'[row]}{column + 1:02}_w{channel}.tif", pixels)
    hm.run_batch("nuclei", "plate", output="wells", name_pattern="{well}_w{channel}.tif", channel="w1", marker="w2")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 640, "height": 600}, device_scale_factor=1.25)
        page.goto(Path("wells/report.html").resolve().as_uri())
        return io.BytesIO(page.locator(".panel:has(.plate)").screenshot())


def save_image(source: Figure | Path | io.BytesIO, path: Path) -> None:
    if isinstance(source, Figure):
        figure, source = source, io.BytesIO()
        figure.savefig(source, dpi=MAX_WIDTH_PX / figure.get_figwidth())
    with PIL.Image.open(source) as image:
        image.thumbnail((MAX_WIDTH_PX, MAX_WIDTH_PX))
        image.convert("RGB").save(path, quality=JPEG_QUALITY, optimize=True, subsampling=0)


if __name__ == "__main__":
    matplotlib.use("agg")
    functions = {name.removeprefix("draw_"): value for name, value in vars().items() if name.startswith("draw_")}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in sys.argv[1:] or functions:
            save_image(functions[name](), DOCS / "images" / f"{name}.jpg")
