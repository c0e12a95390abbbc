"""Fit the nucleus network of one modality, and write its file in ``src/histomode/_jobs/nuclei/weights``.

It needs PyTorch, and for fluorescence the sets BBBC039 and DSB 2018 under ``HISTOMODE_DATA``.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import examples
import numpy as np
import torch
from scipy import optimize, special
from torch import nn
from torch.nn import functional

from histomode._jobs.nuclei import decoding, network

BATCH_SIZE = 10
FILTER_NORM = 1.5  # About where the steps and the weight decay balance.
STEMS = {"fluorescence": (2, 6), "brightfield": (4, 4)}  # The first layer's input channels and kernel size.
QUALITY_RADIUS = 0.3  # In nucleus radii. An offset that misses the centre by this much has a quality of 0.6.
# The probability of a match that is reported as confidence 0.5, for a solitary and for a crowded object. In packed
# fluorescent tissue a low-confidence object is a nucleus with an uncertain outline; elsewhere it is mostly no nucleus.
OPERATING_POINTS = {"fluorescence": (0.45, 0.1), "brightfield": (0.69, 0.4)}
# Subtracted from the foreground logit after fitting. It matches the size of the outlines to people's.
FOREGROUND_SHIFTS = {"fluorescence": -0.05, "brightfield": 1.1}


class Network(nn.Module):
    """`network.LAYERS`, with batch normalization that `export_layers` folds into the weights."""

    def __init__(self, modality):
        super().__init__()
        input_count, stem_size = STEMS[modality]
        self.layers = nn.ModuleList()
        for index, layer in enumerate(network.LAYERS):
            size = stem_size if index == 0 else 1 if layer.upsampling > 1 else 3
            output_count, is_last = (layer.channel_count * layer.upsampling**2, index == len(network.LAYERS) - 1)
            convolution = nn.Conv2d(input_count, output_count, size, layer.stride, (size - 1) // 2, bias=is_last)
            self.layers.append(nn.Sequential(convolution, *[nn.BatchNorm2d(output_count)] * (not is_last)))
            input_count = layer.channel_count

    def forward(self, values):
        height, width = values.shape[2:]
        values, outputs = functional.pad(values, (0, width % 2, 0, height % 2)), []
        for layer, module in zip(network.LAYERS[:-1], self.layers, strict=False):
            values = module(values) if layer.upsampling == 1 else interleave_pixels(module(values))
            if layer.skip is not None:
                skip = outputs[layer.skip]
                values = values[:, :, : skip.shape[2], : skip.shape[3]] + skip
            values = functional.relu(values)
            outputs.append(values)
        return interleave_pixels(self.layers[-1](values))[:, :, :height, :width]

    @torch.no_grad()
    def import_layers(self, model, inputs):
        """Reproduce a fixed-point `model`, with the normalization statistics of a batch of `inputs`."""

        def preserve_values(normalization, arguments, scales, biases):
            variance, mean = torch.var_mean(arguments[0], (0, 2, 3), correction=0)
            normalization.weight[:] = (variance + normalization.eps).sqrt() * scales
            normalization.bias[:] = mean * scales + biases

        hooks = []
        for layer, packed, rounded_biases in zip(self.layers, model.weights, model.biases, strict=True):
            output_count, input_count, size, _ = layer[0].weight.shape
            weights = torch.tensor(packed).permute(0, 3, 1, 2, 4).reshape(output_count, size, size, input_count)
            weights = weights.permute(0, 3, 1, 2) / 2**network.WEIGHT_BITS
            biases = (torch.tensor(rounded_biases) / 2**network.WEIGHT_BITS - 0.5) / network.ACTIVATION_SCALE
            if len(layer) == 1:
                layer[0].weight[:], layer[0].bias[:] = weights, biases
                continue
            scales = weights.flatten(1).norm(dim=1).clip(1e-6) / FILTER_NORM
            layer[0].weight[:] = weights / scales[:, None, None, None]
            hooks.append(layer[1].register_forward_pre_hook(partial(preserve_values, scales=scales, biases=biases)))
        self(inputs)
        for hook in hooks:
            hook.remove()

    def export_layers(self):
        """The packed weights and biases of each layer."""
        self.eval()
        fused = [nn.utils.fuse_conv_bn_eval(*layer) for layer in self.layers[:-1]] + [self.layers[-1][0]]
        return [network.pack_layer(c.weight.detach().numpy(), c.bias.detach().numpy()) for c in fused]


def interleave_pixels(values):
    """Turn channels in the order (row, column, channel) into 2×2 pixels."""
    count, channel_count, height, width = values.shape
    rows = values.permute(0, 2, 3, 1).reshape(count, height, width, 2, -1).transpose(2, 3)
    return rows.reshape(count, 2 * height, 2 * width, channel_count // 4).permute(0, 3, 1, 2)


def compute_losses(outputs, targets):
    """The losses of the foreground, of the offsets in units of each nucleus's shape, and of the quality."""
    foreground, offset_y, offset_x, quality = outputs.transpose(0, 1).contiguous()
    coverage, true_y, true_x, yy, yx, xx, weight = targets
    error_y, error_x = offset_y * network.OFFSET_UNIT_PX - true_y, offset_x * network.OFFSET_UNIT_PX - true_x
    squared_error = (yy * error_y + yx * error_x) ** 2 + (yx * error_y + xx * error_x) ** 2
    true_quality = torch.exp(-squared_error.detach() / (2 * QUALITY_RADIUS**2)) * (weight > 0)
    quality_weight = torch.where(weight > 0, 1, torch.sigmoid(foreground.detach()))
    return torch.stack(
        [
            functional.binary_cross_entropy_with_logits(foreground, coverage, (1.3 * weight).clip(1)),
            # The logarithm makes an ambiguous pixel choose one centre instead of the mean of two.
            2 * (torch.log1p(2 * torch.sqrt(squared_error + 0.002)) * weight).mean(),
            functional.binary_cross_entropy_with_logits(quality, true_quality, quality_weight) / 2,
        ]
    )


@torch.no_grad()
def apply_muon_step(weights, momentum, rate):
    """Step along the orthogonalized momentum, in float32: ``torch.optim.Muon`` takes only matrices."""
    momentum.lerp_(weights.grad, 0.08)
    update = weights.grad.lerp(momentum, 0.92).flatten(1)
    update /= update.norm() + 1e-9
    for _ in range(5):  # Newton-Schulz iterations.
        gram = update @ update.T
        update = torch.addmm(update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445)
    weights.mul_(1 - 0.1 * rate).sub_(update.reshape(weights.shape), alpha=2 * rate)


def fit_network(model, arguments, real_examples, rng):
    generated = [examples.generate_example(arguments.modality, rng) for _ in range(200)]
    if arguments.start == "shipped":
        inputs = np.stack([examples.sample_crop(generated, examples.CROP_PX, rng)[0] for _ in range(100)])
        model.import_layers(network.load_model(arguments.modality), torch.from_numpy(inputs))
        model.layers[-1][0].bias.data[network.FOREGROUND :: 4] += FOREGROUND_SHIFTS[arguments.modality]
    momenta = {layer[0].weight: torch.zeros_like(layer[0].weight) for layer in model.layers[1:-1]}
    others = [parameter for parameter in model.parameters() if parameter not in momenta]
    adam, totals = torch.optim.Adam(others, betas=(0.9, 0.99), fused=True), 0
    for step in range(arguments.steps):
        rate = arguments.rate * min((step + 1) / 60, 1, (1 - step / arguments.steps) / 0.7 + 0.01)
        if step % (2 if step < 2000 else 4) == 0:
            generated.append(examples.generate_example(arguments.modality, rng))
        # An image may end anywhere in a block of the coarsest layer.
        size = examples.CROP_PX - step // 2 % network.TOTAL_STRIDE
        crops = [examples.sample_crop(real_examples, size, rng, 3) for _ in range(2 + step % 2) if real_examples]
        crops += [examples.sample_crop(generated, size, rng) for _ in range(BATCH_SIZE - len(crops))]
        inputs, targets = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*crops, strict=True))
        outputs = model(inputs.contiguous(memory_format=torch.channels_last))
        losses = compute_losses(outputs, targets.transpose(0, 1).contiguous())
        model.zero_grad()
        losses.sum().backward()
        adam.param_groups[0]["lr"] = 0.6 * rate
        adam.step()
        for weights, momentum in momenta.items():
            apply_muon_step(weights, momentum, rate)
        totals += losses.detach().numpy()
        if (step + 1) % 250 == 0:
            print(step + 1, (totals / 250).round(4), f"{time.process_time():.0f} s", flush=True)  # noqa: T201
            torch.save(model.state_dict(), arguments.checkpoint)
            totals = 0


def fit_confidence(layers, validation_examples, operating_points, rng):
    """Regress whether an object matches a true nucleus at an IoU of 0.5 on `decoding.compute_predictors`."""
    model, rows, matches = network.Model(*zip(*layers, strict=True), np.zeros(0)), [], []
    for example in validation_examples:
        example = example.astype("f4")
        outputs = network.run_network(model, examples.compute_features(example, rng))
        labels, sections, modes = decoding.cluster_votes(outputs[None], example[:1])
        truth = example[examples.LABELS].astype(int)
        overlaps = np.zeros((len(sections), truth.max() + 1))
        np.add.at(overlaps, (labels[0], truth), 1)
        unions = overlaps.sum(axis=0) + overlaps.sum(axis=1, keepdims=True) - overlaps
        rows.append(decoding.compute_predictors(labels, sections, modes)[1:, 0])
        matches.append((2 * overlaps > unions)[1:, 1:].any(axis=1))
    predictors, is_match = np.concatenate(rows), np.concatenate(matches)

    def compute_loss(weights):
        logits = predictors @ weights
        return (np.logaddexp(0, logits) - is_match * logits).sum() + weights @ weights / 2

    weights = optimize.minimize(compute_loss, np.zeros(predictors.shape[1])).x
    solitary, crowded = special.logit(operating_points)
    weights[:2] -= solitary, crowded - solitary
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modality", choices=STEMS)
    parser.add_argument("checkpoint", type=Path, help="where to save the PyTorch parameters")
    parser.add_argument("--start", help="a checkpoint of either modality to start from, or 'shipped'")
    parser.add_argument("--average", type=Path, nargs="*", default=[], help="earlier checkpoints to average with")
    parser.add_argument("--steps", type=int, default=25_000, help="0 only exports a checkpoint")
    parser.add_argument("--rate", type=float, default=0.01, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-directory", type=Path, default=Path(network.__file__).parent / "weights")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(arguments.seed)
    rng, modality = np.random.default_rng(arguments.seed), arguments.modality
    model = Network(modality).to(memory_format=torch.channels_last)
    if arguments.start not in (None, "shipped"):
        state = model.state_dict()
        stored = torch.load(arguments.start).items()
        model.load_state_dict(state | {name: value for name, value in stored if value.shape == state[name].shape})
    real = examples.read_real_examples(Path(os.environ["HISTOMODE_DATA"]), rng) if modality == "fluorescence" else []
    if arguments.steps:
        fit_network(model, arguments, real, rng)

    exports = [model.export_layers()]
    for path in arguments.average:
        model.load_state_dict(torch.load(path))
        exports.append(model.export_layers())
    layers = [
        [np.rint(np.mean(arrays, axis=0)).astype(arrays[0].dtype) for arrays in zip(*versions, strict=True)]
        for versions in zip(*exports, strict=True)
    ]
    shift = FOREGROUND_SHIFTS[modality] * network.ACTIVATION_SCALE * 2**network.WEIGHT_BITS
    layers[-1][1][network.FOREGROUND :: 4] -= round(shift)
    validation = [examples.generate_example(modality, rng) for _ in range(250)] + real[::5]
    arrays = {"confidence_weights": fit_confidence(layers, validation, OPERATING_POINTS[modality], rng)}
    for index, (weights, biases) in enumerate(layers):
        arrays |= {f"weights_{index}": weights, f"biases_{index}": biases}
    np.savez(arguments.output_directory / f"{modality}.npz", **arrays)


if __name__ == "__main__":
    main()
