"""The distance of the mean-shift filter's output from the continuous modes."""

import numba
import numpy as np
from harness import print_table
from peers import run_opencv_mean_shift
from skimage import color, data, util

import histomode as hm


@numba.njit
def find_continuous_modes(image, radius, range_radius):
    """Algorithm 1 with no rounding."""
    filtered = np.empty(image.shape)
    for start in np.ndindex(image.shape):
        y, x, level = float(start[0]), float(start[1]), float(image[start])
        for _ in range(1000):
            count = sum_y = sum_x = sum_level = 0
            for row in range(max(int(y) - radius, 0), min(int(y) + radius + 2, image.shape[0])):
                for column in range(max(int(x) - radius, 0), min(int(x) + radius + 2, image.shape[1])):
                    value = image[row, column]
                    if (row - y) ** 2 + (column - x) ** 2 <= radius**2 and abs(value - level) <= range_radius:
                        count, sum_level = count + 1, sum_level + value
                        sum_y, sum_x = sum_y + row, sum_x + column
            last, (y, x, level) = (y, x, level), (sum_y / count, sum_x / count, sum_level / count)
            if last == (y, x, level):
                break
        filtered[start] = level
    return filtered


def main():
    corner = util.img_as_ubyte(color.rgb2gray(data.immunohistochemistry()))[:256, :256].copy()
    exact = find_continuous_modes(corner.astype(np.int64), 12, 15)
    filtered = {
        "histomode, 8-bit": hm.filter_mean_shift(corner),
        "histomode, float": hm.filter_mean_shift(corner.astype(float), 12, 15),
        "OpenCV": run_opencv_mean_shift(corner, 12)[..., 0],
    }
    rows = [(name, float(np.abs(image - exact).mean())) for name, image in filtered.items()]
    print_table("Mean distance from the continuous modes", ["Filter", "Grey levels"], rows)


if __name__ == "__main__":
    main()
