from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pytest

import histomode as hm
from histomode._napari.parameters import format_label, format_message, list_parameters

JOBS = [hm.count_vessels, hm.count_nuclei, hm.segment, hm.segment_brain, hm.smooth]


def make_parameter(annotation):
    def run_job(image, option: annotation = None): ...

    return list_parameters(run_job)[0]


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (float | None, "1e-3", 0.001),
        (int | str | None, "2", 2),
        (int | str | None, "Alexa 488, left", "Alexa 488, left"),
        (int | Literal["auto"], "auto", "auto"),
        (str | None, "Fold,Fat", "Fold,Fat"),
        (tuple[float, ...] | None, "1, 2.5", (1.0, 2.5)),
        (Sequence[int | str] | None, "DAPI, 1", ("DAPI", 1)),
        (str | Path | None, "~/a.geojson", Path.home() / "a.geojson"),
    ],
)
def test_text_is_parsed_by_the_annotation(annotation, text, expected):
    assert make_parameter(annotation).parse_text(text) == expected


def test_invalid_text_names_the_field_and_its_values():
    with pytest.raises(hm.InputError, match=r"Option is '2\.5'; it must be an integer or auto"):
        make_parameter(int | Literal["auto"]).parse_text("2.5")


@pytest.mark.parametrize("function", [*JOBS, hm.find_thresholds])
def test_every_parameter_has_help(function):
    assert [parameter.name for parameter in list_parameters(function) if not parameter.description] == []


@pytest.mark.parametrize("function", JOBS)
def test_every_parameter_can_be_entered(function):
    def can_be_entered(parameter):
        if parameter.choices or isinstance(parameter.default, bool) or parameter.name == "executor":
            return True
        return parameter.parse_text("1") is not None

    assert all(map(can_be_entered, list_parameters(function)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("pixel_size_um", "Pixel size (µm)"), ("density_per_mm2", "Density (per mm²)"), ("roi", "ROI")],
)
def test_labels_state_their_units(name, expected):
    assert format_label(name) == expected


def test_messages_name_options_by_their_labels():
    with pytest.raises(hm.InputError) as raised:
        hm.smooth([[1]], pixel_size_um=-1)
    assert format_message(str(raised.value)).startswith("“Pixel size (µm)” is -1")
