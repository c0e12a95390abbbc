"""Each job's options are the keyword parameters of its public function."""

import inspect
import pickle
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest

import histomode as hm
from histomode._batch.registry import JOBS

FUNCTION_NAMES = {"vessels": "count_vessels", "nuclei": "count_nuclei", "brain": "segment_brain"}
each_job = pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)


def get_function(job):
    return getattr(hm, FUNCTION_NAMES.get(job.name, job.name))


@each_job
def test_signature_has_every_option_with_its_default(job):
    parameters = inspect.signature(get_function(job)).parameters
    expected = {field.name: field.default for field in fields(job.options_type)}
    assert {name: parameters[name].default for name in expected} == expected
    assert next(iter(parameters)) == "image"
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())


@each_job
def test_docstring_describes_every_parameter(job):
    function = get_function(job)
    assert [name for name in inspect.signature(function).parameters if f"\n{name} : " not in function.__doc__] == []


@each_job
def test_function_can_be_pickled(job):
    assert pickle.loads(pickle.dumps(get_function(job))) is get_function(job)


@pytest.mark.parametrize("error_type", [hm.InputError, TypeError])
def test_unknown_option_is_named(error_type):
    with pytest.raises(error_type, match="no option 'pixel_size'"):
        hm.segment(np.zeros((4, 4)), pixel_size=0.5)


def test_importing_allocates_no_large_block():
    code = (
        "import tracemalloc, numpy; tracemalloc.start(); import histomode._core.arrays; "
        "print(tracemalloc.get_traced_memory()[1])"
    )
    peak_bytes = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert int(peak_bytes) < 5_000_000
