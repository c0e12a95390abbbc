"""The fixed-point network, its features and the decoding of its outputs, against plain references."""

import numpy as np
import pytest
from scipy import ndimage

from histomode._jobs.nuclei import decoding, features, network
from histomode._ndimage.resample import rescale


def run_reference(model, values):
    """The same integer arithmetic, one kernel tap at a time."""
    shape, outputs = values.shape[1:], []
    values = np.rint(np.moveaxis(values, 0, -1) * network.ACTIVATION_SCALE).astype(np.int64)

    def interleave(blocks):
        height, width, _ = blocks.shape
        return blocks.reshape(height, width, 2, 2, -1).swapaxes(1, 2).reshape(2 * height, 2 * width, -1)

    for layer, packed, biases in zip(network.LAYERS, model.weights, model.biases, strict=True):
        size, stride = packed.shape[1], layer.stride
        weights = packed.transpose(1, 2, 4, 0, 3).reshape(size, size, values.shape[2], -1).astype(np.int64)
        padded = np.pad(values, [((size - 1) // 2, size)] * 2 + [(0, 0)])
        height, width = values.shape[:2]
        sums = sum(
            padded[y : y + height : stride, x : x + width : stride] @ weights[y, x] for y, x in np.ndindex(size, size)
        )
        values = (sums + biases) >> network.WEIGHT_BITS
        if layer.upsampling == 2:
            values = interleave(values)
        if layer.skip is not None:
            skip = outputs[layer.skip]
            values = values[: skip.shape[0], : skip.shape[1]] + skip
        values = values.clip(0 if len(outputs) < len(network.LAYERS) - 1 else -32767, 32767)
        outputs.append(values)
    return interleave(values)[: shape[0], : shape[1]]


@pytest.mark.parametrize("shape", [(1, 1), (7, 41), (40, 24), (33, 18)])
@pytest.mark.parametrize(("modality", "channel_count"), [("fluorescence", 2), ("brightfield", 4)])
def test_network_matches_reference_exactly(modality, channel_count, shape):
    values = np.random.default_rng(0).uniform(-1, 2, (channel_count, *shape)).astype(np.float32)
    model = network.load_model(modality)
    np.testing.assert_array_equal(network.run_network(model, values), run_reference(model, values))


def test_weight_outside_fixed_point_range_is_rejected():
    with pytest.raises(ValueError, match="does not fit"):
        network.pack_layer(np.full((16, 2, 3, 3), 9.0), np.zeros(16))


def test_fluorescence_features_are_scaled_arcsinh():
    signal = np.linspace(-50, 50, 600, dtype=np.float32).reshape(20, 30)
    expected = [1.5 * np.arcsinh(signal), 0.4 * np.arcsinh(16 * signal)]
    np.testing.assert_allclose(features.compute_fluorescence_features(signal), expected, atol=1e-5)


@pytest.mark.parametrize("eighths", [9, 16, 27])
def test_rescale_averages_the_covered_area(eighths):
    line = np.random.default_rng(0).random(eighths * 3)
    expected = line.repeat(8).reshape(-1, eighths).mean(axis=1)
    np.testing.assert_allclose(rescale(line, [eighths / 8]), expected, atol=1e-6)


def test_rescale_interpolates_smaller_pixels():
    line = np.random.default_rng(0).random(10)
    expected = np.interp((np.arange(16) + 0.5) * 5 / 8 - 0.5, np.arange(10), line)
    np.testing.assert_allclose(rescale(line, [5 / 8]), expected, atol=1e-6)


def make_ideal_outputs(labels):
    centres = np.array([(0, 0), *ndimage.center_of_mass(labels > 0, labels, range(1, labels.max() + 1))])
    offsets = (centres[labels] - np.moveaxis(np.indices(labels.shape), 0, -1)) / network.OFFSET_UNIT_PX
    logits = np.where(labels > 0, 4, -4)[..., None]
    return (np.dstack([logits, offsets, logits]) * network.ACTIVATION_SCALE).astype(np.int16)


TOUCHING = np.pad(np.arange(1, 7, dtype=np.int32).reshape(2, 3).repeat(14, 0).repeat(7, 1), 3)


def test_ideal_offsets_give_back_touching_objects():
    outputs = make_ideal_outputs(TOUCHING)[None]
    labels, sections, _ = decoding.cluster_votes(outputs, np.ones(outputs.shape[:3], np.float32))
    np.testing.assert_array_equal(labels[0], TOUCHING)
    np.testing.assert_array_equal(sections[1:, 0, decoding.AREA], 98)


@pytest.mark.parametrize(("waist", "expected_count"), [(0.98, 6), (0.5, 12)])
def test_objects_are_split_along_z_only_at_a_waist(waist, expected_count):
    outputs = np.stack([make_ideal_outputs(TOUCHING)] * 5)
    signal = np.ones(outputs.shape[:3], np.float32) * np.float32([0.9, 1, waist, 1.01, 0.9])[:, None, None]
    assert decoding.cluster_votes(outputs, signal)[0].max() == expected_count


def test_upsampled_outline_follows_the_interpolated_logit():
    logits = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 3000, (20, 20)), 2).astype(np.int16)
    outputs, labels = np.dstack([logits] * 4), np.zeros((60, 60), np.int32)
    decoding.upsample_labels((logits > 0).astype(np.int32), outputs, np.array([3.0, 3.0]), labels)
    expected = ndimage.zoom(logits.astype(float), 3, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_array_equal(labels[abs(expected) > 1e-6], expected[abs(expected) > 1e-6] > 0)
