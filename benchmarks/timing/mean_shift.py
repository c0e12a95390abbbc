"""The mean-shift filter against OpenCV's, which uses one thread regardless of its thread setting."""

from functools import partial

import cv2
import numpy as np
from harness import KIDNEY, Case, compare_timings, measure_seconds
from peers import run_opencv_mean_shift
from skimage import color, data, util

import histomode as hm


def make_pass_case(name, image, radius=12, **options):
    ours = partial(hm.filter_mean_shift, image, radius, **options)
    return Case(name, ours, "OpenCV", partial(run_opencv_mean_shift, image, radius))


def list_photograph_cases(colour, grey):
    for path in sorted((KIDNEY / "fields").glob("*.png"))[::4]:
        field = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        yield make_pass_case(f"CD34 field {path.stem}, grey, 1024²", field)
    for radius in (7, 20):
        yield make_pass_case(f"The same at radius {radius}", field, radius)
    colour_field = cv2.imread(str(path))
    yield make_pass_case("The same in colour, at radius 12", colour_field, range_radius=26, channel_axis=-1)
    yield make_pass_case("Immunohistochemistry, grey, 512²", grey)
    yield make_pass_case("The same at radius 2", grey, 2)
    yield make_pass_case("The same in colour", colour, range_radius=26, channel_axis=-1)

    grey_16_bit = grey.astype(np.uint16) * 257
    noisy = (
        (grey_16_bit + np.random.default_rng(0).integers(-128, 129, grey_16_bit.shape)).clip(0, 65535).astype(np.uint16)
    )
    recursion = partial(hm.filter_mean_shift_recursive, grey)
    others = {
        "The same as 16-bit": partial(hm.filter_mean_shift, grey_16_bit, 12, 15 * 257),
        "16-bit, with a random low byte": partial(hm.filter_mean_shift, noisy, 12, 15 * 257),
        "float32": partial(hm.filter_mean_shift, util.img_as_float32(grey), 12, 15 / 255),
        f"The whole recursion, {len(recursion().entropies)} passes": recursion,
    }
    opencv_s = measure_seconds(partial(run_opencv_mean_shift, grey, 12))
    yield from (Case(name, function, "One 8-bit OpenCV pass", opencv_s) for name, function in others.items())


def list_edge_cases(grey):
    large = np.tile(grey, (4, 4))[:2001, :1999]
    stack = np.stack([grey[z : z + 200, :200] for z in range(100)])
    yield make_pass_case("Flat, 2001×1999", np.full_like(large, 200))
    yield make_pass_case("Noise, 500²", np.random.default_rng(0).integers(0, 256, (500, 500), np.uint8))
    yield make_pass_case("Transposed, 1999×2001, radius 5", large.T, 5)
    yield make_pass_case("Small, 61×47", grey[:61, :47])
    yield Case("Stack, 100×200×200, radius 1.8", partial(hm.filter_mean_shift, stack, 1.8))
    yield Case("The same as float32", partial(hm.filter_mean_shift, stack.astype(np.float32), 1.8))
    yield Case("Stack, 20×200×200, radius 5", partial(hm.filter_mean_shift, stack[:20], 5))


def mean_shift():
    colour = data.immunohistochemistry()
    grey = util.img_as_ubyte(color.rgb2gray(colour))
    compare_timings(
        "Mean shift, at radius 12 unless stated", [*list_photograph_cases(colour, grey), *list_edge_cases(grey)]
    )
