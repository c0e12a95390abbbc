import numpy as np
import pytest

import histomode as hm


def make_dot_mask(count):
    mask = np.zeros((1, 200), np.uint8)
    mask[0, : 2 * count : 2] = 255
    return mask


@pytest.mark.parametrize(
    ("true_count", "false_positive_count", "percent"), [(20, 25, 55.6), (17, 35, 67.3), (21, 20, 48.8)]
)
def test_false_positive_percent_matches_rodriguez_table_3(true_count, false_positive_count, percent):
    score = hm.compare_labels(make_dot_mask(true_count + false_positive_count), make_dot_mask(true_count))
    assert score.false_positive_percent == pytest.approx(percent, abs=0.05)
    assert (score.false_negative_percent, score.recall) == (0, 1)
    assert score.xor.sum() == false_positive_count


def test_missed_objects_are_false_negatives():
    score = hm.compare_labels(make_dot_mask(6), make_dot_mask(8))
    assert (score.false_negatives, score.false_negative_percent, score.recall) == (2, 20, 0.75)
    assert score.f1 == score.dice == pytest.approx(12 / 14)


def test_matches_are_one_to_one():
    halves, merged = [[1, 1, 2, 2]], [[1, 1, 1, 1]]
    assert hm.compare_labels(halves, merged).true_positives == 1
    assert hm.compare_labels(merged, halves, min_iou=0).true_positives == 1
    assert hm.compare_labels(halves, merged, min_iou=0.6).true_positives == 0


def test_f1_of_empty_images():
    assert hm.compare_labels(make_dot_mask(0), make_dot_mask(0)).f1 == 1
    assert (
        hm.compare_labels(make_dot_mask(0), make_dot_mask(2)).f1
        == hm.compare_labels(make_dot_mask(2), make_dot_mask(0)).f1
        == 0
    )


def test_shape_mismatch_raises_input_error():
    with pytest.raises(hm.InputError, match="shape"):
        hm.compare_labels(np.ones((2, 2)), np.ones((2, 3)))
