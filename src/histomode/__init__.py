"""Segment and count in biomedical images, with no training and no tuning."""

from histomode._core.version import VERSION
lazy from histomode._batch.demo_field import make_demo_field
lazy from histomode._batch.loading import load_objects, load_result
lazy from histomode._batch.run import run_batch
lazy from histomode._core.errors import InputError
lazy from histomode._core.image import Image
lazy from histomode._core.progress import subscribe_to_progress
lazy from histomode._core.threads import set_thread_count
lazy from histomode._io.multiscale import list_series, open_multiscale
lazy from histomode._io.read import read_image
lazy from histomode._jobs.brain.api import extract_brain, segment_brain
lazy from histomode._jobs.brain.result import BrainResult
lazy from histomode._jobs.nuclei.api import count_nuclei
lazy from histomode._jobs.nuclei.result import NucleusResult
lazy from histomode._jobs.segment.api import segment
lazy from histomode._jobs.segment.object_result import SegmentObjectResult
lazy from histomode._jobs.segment.result import SegmentResult
lazy from histomode._jobs.smooth.api import smooth
lazy from histomode._jobs.smooth.result import SmoothResult
lazy from histomode._jobs.vessels.api import count_vessels
lazy from histomode._jobs.vessels.result import VesselResult
lazy from histomode._measure.compare import Comparison, compare_labels
lazy from histomode._measure.objects import measure_objects
lazy from histomode._methods.mean_shift.filter import filter_mean_shift
lazy from histomode._methods.mean_shift.recursive import RecursiveMeanShift, filter_mean_shift_recursive
lazy from histomode._methods.mixture.fit import Mixture, fit_mixture
lazy from histomode._methods.mixture.relax import relax_labels
lazy from histomode._methods.thresholds.find import find_thresholds
lazy from histomode._methods.thresholds.histogram import Histogram
lazy from histomode._methods.thresholds.quantization import Quantization
lazy from histomode._methods.vector_quantization.quantize import ChannelQuantization, quantize_channels
lazy from histomode._results.description import ResultDescription, describe_result, find_source_files
lazy from histomode._results.result import Result

__version__ = VERSION

__all__ = [
    "BrainResult",
    "ChannelQuantization",
    "Comparison",
    "Histogram",
    "Image",
    "InputError",
    "Mixture",
    "NucleusResult",
    "Quantization",
    "RecursiveMeanShift",
    "Result",
    "ResultDescription",
    "SegmentObjectResult",
    "SegmentResult",
    "SmoothResult",
    "VesselResult",
    "compare_labels",
    "count_nuclei",
    "count_vessels",
    "describe_result",
    "extract_brain",
    "filter_mean_shift",
    "filter_mean_shift_recursive",
    "find_source_files",
    "find_thresholds",
    "fit_mixture",
    "list_series",
    "load_objects",
    "load_result",
    "make_demo_field",
    "measure_objects",
    "open_multiscale",
    "quantize_channels",
    "read_image",
    "relax_labels",
    "run_batch",
    "segment",
    "segment_brain",
    "set_thread_count",
    "smooth",
    "subscribe_to_progress",
]
