import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import histomode as hm
from histomode._napari.views import ArrayView, Layout, build_levels

SOURCE = np.arange(2 * 5 * 6 * 7).reshape(2, 5, 6, 7)


@given(st.tuples(*(st.slices(size) | st.integers(-size, size - 1) for size in (7, 5, 6))))
def test_array_view_indexing_matches_numpy(index):
    view = ArrayView(SOURCE, (1, range(5)[::-1], range(6), range(7)), (2, 0, 1))
    np.testing.assert_array_equal(view[index], SOURCE[1, ::-1].transpose(2, 0, 1)[index])


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_restore_undoes_apply(order, signs):
    affine = np.diag([*signs, 1.0])[:, [*order, 3]]
    layout = Layout.from_image(image := hm.Image(SOURCE[0], "XYZ", affine=affine))
    np.testing.assert_array_equal(layout.restore(layout.apply(image), "XYZ"), SOURCE[0])


@pytest.mark.parametrize(
    ("stored_widths", "expected_widths"),
    [
        ([3000], [3000]),
        ([16000], [16000, 8000, 4000, 2000, 1000]),
        ([16000, 4000, 250], [16000, 4000, 2000, 1000, 250]),
    ],
)
def test_build_levels_fills_the_gaps_between_stored_levels(stored_widths, expected_widths):
    stored = [np.zeros((width // 100, width, 3), np.uint8) for width in stored_widths]
    assert [level.shape[1] for level in build_levels(stored, "YXS")] == expected_widths
