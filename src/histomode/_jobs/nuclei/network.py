"""Inference of the fitted U-Net in 16-bit fixed point, which gives the same bits on every processor.

``fitting/nuclei/fit.py`` builds its PyTorch model from `LAYERS` and writes the files in ``weights/``.
"""

import functools
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import numpy as np

from histomode._compiler.jit import kernel
from histomode._compiler.simd import Code, Memory, Value, Variable, aligned_copy, has_avx512, simd_intrinsic
from histomode._core.arrays import Array
from histomode._core.threads import map_threads, split_range


class Layer(NamedTuple):
    """A convolution, plus the output of layer `skip`, followed by a ReLU unless it is the last layer.

    With an `upsampling` of 2, each input pixel gives 2×2 output pixels of `channel_count` channels.
    """

    channel_count: int
    stride: int = 1
    upsampling: int = 1
    skip: int | None = None


LAYERS = (
    Layer(16, stride=2),
    Layer(16),
    Layer(32, stride=2),
    Layer(32, skip=2),
    Layer(48, stride=2),
    Layer(48),
    Layer(48, skip=4),
    Layer(32, upsampling=2, skip=3),
    Layer(32),
    Layer(32, skip=7),
    Layer(16, upsampling=2, skip=1),
    Layer(16),
    Layer(16),  # The four outputs of each of 2×2 pixels.
)
TOTAL_STRIDE = 8
"""Shifting the input by a multiple of this many pixels shifts the output and changes nothing else."""

FOREGROUND, OFFSET_Y, OFFSET_X, QUALITY = range(4)
"""The outputs: the logit of being nuclear, the offset to the centre, and the logit of that being right."""

OFFSET_UNIT_PX = 4.0
ACTIVATION_SCALE = 256  # The integer that stands for 1 in features and outputs.
WEIGHT_BITS = 12  # Fractional bits, so a weight is under 8 in magnitude.

_BLOCK_CHANNELS, _BLOCK_PIXELS = 16, 5  # The accumulators of one block take 10 of AVX2's 16 registers.
_PADDING = 2  # Pixels of zeros before the first row and column, for kernels of up to 6×6.
_EXTRA_ROWS, _EXTRA_COLUMNS = 6, 16  # The padding on both sides, and the overhang of the last block.
_MIN_CHUNK_PRODUCTS = 15_000_000  # Fewer multiplications take less time than waking a thread.
_INT16_MAX = 32767
_SKIP_SOURCES = frozenset(layer.skip for layer in LAYERS)


@dataclass(frozen=True, eq=False)
class Model:
    """The fitted parameters of one modality.

    Attributes
    ----------
    weights, biases : tuple of ndarray
        Of each layer, as `pack_layer` returns them.
    confidence_weights : ndarray
        The logistic regression on the columns of `decoding.compute_predictors`.
    """

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    confidence_weights: Array


@functools.cache
def load_model(modality: str) -> Model:
    """Read the model for "fluorescence" or "brightfield"."""
    with (resources.files(__package__) / "weights" / f"{modality}.npz").open("rb") as file:
        arrays = dict(np.load(file))
    weights = [arrays[f"weights_{index}"] for index in range(len(LAYERS))]
    return Model(
        tuple(aligned_copy(array).reshape(array.shape) for array in weights),
        tuple(arrays[f"biases_{index}"] for index in range(len(LAYERS))),
        arrays["confidence_weights"],
    )


def pack_layer(weights: Array, biases: Array) -> tuple[Array, Array]:
    """Quantize (output, input, row, column) `weights` and their `biases`, in the order that is read."""
    output_count, _, size, _ = weights.shape
    scaled = np.rint(weights * 2**WEIGHT_BITS).transpose(0, 2, 3, 1)
    if np.abs(scaled).max() > _INT16_MAX:
        raise ValueError(f"a weight of {np.abs(weights).max():g} does not fit 16-bit fixed point")
    blocks = scaled.reshape(output_count // _BLOCK_CHANNELS, _BLOCK_CHANNELS, size, -1, 2)
    # The half makes the kernel's shift round to nearest.
    rounded_biases = np.rint((biases * ACTIVATION_SCALE + 0.5) * 2**WEIGHT_BITS)
    return blocks.transpose(0, 2, 3, 1, 4).astype(np.int16, order="C"), rounded_biases.astype(np.int32)


def run_network(model: Model, features: Array) -> Array:
    """Map float32 (channel, Y, X) `features` to int16 (Y, X, 4) outputs, in units of `ACTIVATION_SCALE`."""
    channel_count, height, width = features.shape
    source = _allocate_activations(height, width, channel_count)
    _quantize_features(features, source)
    outputs: dict[int, Array] = {}  # Only those that a later layer adds, so that the memory of the rest is reused.
    for index, layer in enumerate(LAYERS):
        skip = None if layer.skip is None else outputs.pop(layer.skip)
        min_value = 0 if index < len(LAYERS) - 1 else -_INT16_MAX
        source = _apply_layer(source, layer, model.weights[index], model.biases[index], skip, min_value)
        if index in _SKIP_SOURCES:
            outputs[index] = source
    pixels = np.empty((height, width), np.int64)
    _interleave_pixels(source.view(np.int64), pixels)
    return pixels.view(np.int16).reshape(height, width, 4)


def _allocate_activations(height: int, width: int, channel_count: int) -> Array:
    return np.empty((height + _EXTRA_ROWS, width + _EXTRA_COLUMNS, channel_count), np.int16)


@kernel
def _clear_padding(activations: Array) -> None:
    row_count, column_count, channel_count = activations.shape
    for y in range(row_count):
        is_inside = _PADDING <= y < row_count + _PADDING - _EXTRA_ROWS
        for x in range(column_count):
            if not (is_inside and _PADDING <= x < column_count + _PADDING - _EXTRA_COLUMNS):
                for channel in range(channel_count):
                    activations[y, x, channel] = 0


def _apply_layer(
    source: Array, layer: Layer, weights: Array, biases: Array, skip: Array | None, min_value: int
) -> Array:
    height = -((_EXTRA_ROWS - source.shape[0]) // layer.stride)
    width = -((_EXTRA_COLUMNS - source.shape[1]) // layer.stride)
    target = _allocate_activations(height, width, layer.channel_count) if skip is None else np.empty_like(skip)
    addend = target[:0] if skip is None else skip
    arguments = (source.view(np.int32), weights, biases, addend, target, layer.stride, layer.upsampling)
    _clear_padding(source)
    chunk_rows = _MIN_CHUNK_PRODUCTS // (weights.size * width)
    if height < 2 * chunk_rows:
        _convolve_rows(*arguments, min_value, width, 0, height)
    else:
        map_threads(lambda rows: _convolve_rows(*arguments, min_value, width, *rows), split_range(height, chunk_rows))
    return target


@kernel
def _quantize_features(features: Array, activations: Array) -> None:
    channel_count, height, width = features.shape
    limit = np.float32(_INT16_MAX)
    for y in range(height):
        for channel in range(channel_count):
            row = activations[y + _PADDING, _PADDING:, channel]
            for x in range(width):
                value = np.rint(features[channel, y, x] * np.float32(ACTIVATION_SCALE))
                row[x] = np.int16(min(max(value, -limit), limit))


@kernel
def _interleave_pixels(blocks: Array, pixels: Array) -> None:
    for y in range(pixels.shape[0]):
        for x in range(pixels.shape[1]):
            pixels[y, x] = blocks[(y >> 1) + _PADDING, (x >> 1) + _PADDING, (y & 1) * 2 + (x & 1)]


@kernel
def _convolve_rows(
    pairs: Array,
    weights: Array,
    biases: Array,
    addend: Array,
    target: Array,
    stride: int,
    upsampling: int,
    min_value: int,
    width: int,
    start: int,
    stop: int,
) -> None:
    """Compute rows `start` to `stop`. `pairs` is the input with two channels to an element."""
    block_count, size, pair_count = weights.shape[:3]
    row_step, corner = pairs.shape[1] * pairs.shape[2], _PADDING - (size - 1) // 2
    blocks_per_row, channel_count = block_count // upsampling, target.shape[2]
    for y in range(start, stop):
        origin = (y * stride + corner) * row_step + corner * pairs.shape[2]
        for block in range(block_count):
            target_row = y * upsampling + block // blocks_per_row + _PADDING
            target_origin = (target_row * target.shape[1] + _PADDING) * channel_count
            target_origin += block % blocks_per_row * _BLOCK_CHANNELS
            _convolve_row(
                (pairs, origin, row_step, stride * pairs.shape[2]),
                (weights, biases, block, size, pair_count),
                (target, addend, target_origin, upsampling * channel_count),
                width,
                min_value,
            )


@simd_intrinsic
def _convolve_row(
    code: Code,
    source: tuple[Memory, Value, Value, Value],
    parameters: tuple[Memory, Memory, Value, Value, Value],
    destination: tuple[Memory, Memory, Value, Value],
    width: Value,
    min_value: Value,
) -> None:
    """Compute one block of channels for `width` pixels, with the sums in registers."""
    pairs, origin, row_step, pixel_step = source
    weights, biases, block, size, pair_count = parameters
    target, addend, target_origin, target_step = destination
    lanes = 16 if has_avx512() else 8
    zero, channels = code.constant(0), range(0, _BLOCK_CHANNELS, lanes)
    with code.loop(zero, width, _BLOCK_PIXELS) as x:
        sums = [
            [Variable(biases.vector(block * _BLOCK_CHANNELS + channel, lanes)) for channel in channels]
            for _ in range(_BLOCK_PIXELS)
        ]
        with code.loop(zero, size) as row, code.loop(zero, pair_count) as pair:
            first = ((block * size + row) * pair_count + pair) * (2 * _BLOCK_CHANNELS)
            vectors = [weights.vector(first + 2 * channel, 2 * lanes) for channel in channels]
            for pixel, pixel_sums in enumerate(sums):
                inputs = pairs[origin + row * row_step + (x + pixel) * pixel_step + pair]
                for total, vector in zip(pixel_sums, vectors, strict=True):
                    total.value += vector.dot_pairs(inputs)
        for pixel, pixel_sums in enumerate(sums):
            index = target_origin + (x + pixel) * target_step
            joined = pixel_sums[0].value.shuffle(range(_BLOCK_CHANNELS), pixel_sums[-1].value)
            output = Variable(joined.shift_signed(WEIGHT_BITS))
            with code.when(addend.size.not_equal(0)):
                output.value += addend.vector(index, _BLOCK_CHANNELS).resize(32)
            target[index] = output.value.clip_signed(min_value, _INT16_MAX)
