"""Complete jobs in Python, including measurements, against peers that only compute labels."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import peers
from harness import DATA, KIDNEY, KIDNEY_PIXEL_UM, Case, compare_timings
from labelled import read_nuclei
from nucleus_phantom import make_nuclei
from scipy import ndimage
from skimage import data, filters

import histomode as hm
from histomode._jobs.vessels.synthetic import make_stained_field


def generate_vessel_cases():
    def read_field(name):
        return hm.read_image(KIDNEY / name).data

    fields = {
        "capillaries, 1024²": (read_field("fields/L15_x1248_y2000.png"), KIDNEY_PIXEL_UM),
        "the most crowded field, 1024²": (read_field("fields/L15_x10048_y3088.png"), KIDNEY_PIXEL_UM),
        "40×, 1536²": (read_field("fields-40x/L16_x36352_y6944.png"), KIDNEY_PIXEL_UM / 2),
        "synthetic, 601×777": (make_stained_field(shape=(601, 777)).image.data, 0.5),
        "synthetic, 3005×3885": (np.tile(make_stained_field(1, (601, 777)).image.data, (5, 5, 1)), 0.5),
    }
    for name, (rgb, size_um) in fields.items():
        ours, peer = partial(hm.count_vessels, rgb, pixel_size_um=size_um), partial(peers.label_vessels, rgb)
        yield Case(f"`count_vessels`, {name}", ours, "scikit-image", peer)
    ours, peer = (partial(work, KIDNEY / "slide.tif") for work in (hm.count_vessels, peers.count_slide))
    yield Case("`count_vessels`, the kidney slide, 28138×6820", ours, "scikit-image", peer)
    images = {
        "fluorescence, 1024²": np.tile(hm.read_image(DATA / "vessels-vessmap/images/1643.png").data, (4, 4)),
        "fluorescence, 25×512×512": hm.read_image(DATA / "vessels-vesselnn/images/poon2015_BBB_noLeakage.tif").data,
    }
    for name, image in images.items():
        ours, peer = partial(hm.count_vessels, image), partial(peers.measure_network, image)
        yield Case(f"`count_vessels`, {name}", ours, "scikit-image", peer)


def generate_nucleus_cases():
    field, large = read_nuclei("BBBC039")[0][0], read_nuclei("gnf")[0][0]
    images = {
        "BBBC039, 520×696": (field, 28),
        "gnf, 1030×1349": (large, 110),
        "small nuclei, 601×777": (make_nuclei((601, 777), 1500, 10, blur=0.08)[0], 10),
        "crowded intestine, 512×512": (read_nuclei("Intestine")[0][0], 19),
        "crowded polyp, 256×256": (read_nuclei("Polyps")[0][0], 11),
        "H&E, 1000×1000": (read_nuclei("MoNuSeg")[1][0], 24),
        "BBBC039 tiled, 4160×4176": (np.tile(field, (8, 6)), 28),
        "stack, 32×600×600": (make_nuclei((32, 600, 600), 700, (9, 20, 20))[0], 20),
    }
    for name, (image, diameter) in images.items():
        ours, peer = partial(hm.count_nuclei, image), partial(peers.label_nuclei, image, diameter)
        yield Case(f"`count_nuclei`, {name}", ours, "scikit-image", peer)


def generate_brain_cases():
    scan = hm.read_image(DATA / "mri-ibsr/IBSR_01.nii.gz")
    spacing_mm = np.divide(scan.spacing_um, 1000)
    peer = ("Atropos", peers.run_atropos(scan.data, scan.data > 0, spacing_mm)[1]) if peers.ANTS_PYTHON else ()
    yield Case("`segment_brain`, 256×128×256", partial(hm.segment_brain, scan), *peer)
    fine = ndimage.zoom(scan.data, spacing_mm / 0.6, order=0)
    yield Case("`segment_brain`, the same in 0.6 mm voxels", partial(hm.segment_brain, fine, spacing_mm=0.6))
    path = DATA / "mri-brainweb/head_T1.nii.gz"
    head, peer = hm.read_image(path), ("brainextractor", peers.run_brainextractor(path))
    yield Case("`extract_brain`, a 1 mm head", partial(hm.extract_brain, head), *peer)
    yield Case("`segment_brain`, the same head, against stripping alone", partial(hm.segment_brain, head), *peer)


def generate_segment_cases():
    def apply_multi_otsu(image):
        return np.digitize(image, filters.threshold_multiotsu(image, 3))

    camera = data.camera()
    stack = np.random.default_rng(0).normal(np.tile(camera, (64, 1, 1)) * 40.0 + 500, 90).astype(np.uint16)
    for name, image in {"512²": camera, "4096²": np.tile(camera, (8, 8))}.items():
        ours, peer = partial(hm.segment, image, 3), partial(apply_multi_otsu, image)
        yield Case(f"`segment`, 3 classes, uint8, {name}", ours, "scikit-image", peer)
    yield Case('`segment`, `"auto"`, uint8, 512²', partial(hm.segment, camera))
    yield Case('`segment`, `"auto"`, uint16, 64×512×512', partial(hm.segment, stack))
    yield Case("`segment`, the same, relaxed", partial(hm.segment, stack, refine="relax"))
    yield Case("`smooth`, 512²", partial(hm.smooth, camera), "OpenCV", partial(peers.run_opencv_mean_shift, camera, 12))


def generate_output_cases(scratch):
    batch = partial(hm.run_batch, "vessels", KIDNEY / "fields", pixel_size_um=KIDNEY_PIXEL_UM, overwrite=True)
    yield Case("`run_batch`, 12 fields, read and written", partial(batch, output=scratch / "batch"))
    result = hm.count_vessels(KIDNEY / "fields/L15_x1248_y2000.png", pixel_size_um=KIDNEY_PIXEL_UM)
    yield Case("`save`, one field", partial(result.save, scratch / "one", overwrite=True))
    yield Case("`load_result`, one field", partial(hm.load_result, scratch / "one"))


def jobs():
    with tempfile.TemporaryDirectory() as scratch:
        compare_timings(
            "Jobs",
            [
                *generate_vessel_cases(),
                *generate_nucleus_cases(),
                *generate_brain_cases(),
                *generate_segment_cases(),
                *generate_output_cases(Path(scratch)),
            ],
        )
