"""Output directories of each format version open completely. The samples are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from cohort import read_counts, read_rows

import histomode as hm
from histomode._output.run_file import Run
from histomode._output.tables import write_tables

STORED = Path(__file__).parents[1] / "stored"
DIRECTORIES = sorted(STORED.glob("format-?/*"))
EXPECTED_VALUES = {
    "vessels": [0, 1, 2, 3],
    "nuclei": [0, 1, 2, 3],
    "segment": [1, 2],
    "brain": [0, 1, 2, 3],
    "smooth": [100, 1000],
}


@pytest.mark.parametrize("stored", DIRECTORIES, ids=lambda directory: f"{directory.parent.name}/{directory.name}")
def test_stored_directory_opens_with_labels_tables_and_edits(stored, tmp_path):
    directory = shutil.copytree(stored, tmp_path / "moved")
    result = hm.load_result(directory)
    assert np.unique(result.labels).tolist() == EXPECTED_VALUES[stored.name]
    (row,) = write_tables(result.job, directory, Run.read(directory / "run.json")).summary
    assert row["status"] == "ok"
    assert result.summary.items() <= row.items()
    if stored.name in ("vessels", "nuclei"):
        assert (row["count"], row["corrected_count"], result.corrected.count) == (3, 2, 2)


@pytest.fixture
def study(tmp_path):
    """A format-1 cohort with a region, edits and tables. Its stored paths start with /study."""
    directory = shutil.copytree(STORED / "format-1-cohort", tmp_path / "study")
    for path in directory.rglob("*.json"):
        path.write_text(path.read_text().replace('"/study', json.dumps(str(directory))[:-1]))
    return directory


def test_format_1_cohort_keeps_its_statistics(study):
    (expected,) = read_rows(study / "out" / "patients.csv")
    write_tables(hm.load_result(study / "out" / "a").job, study / "out", Run.read(study / "out" / "run.json"))
    (actual,) = read_rows(study / "out" / "patients.csv")
    assert expected.items() <= actual.items()


def test_format_1_cohort_is_rerun_with_its_edits(study):
    (study / "b.png").rename(study / "c.png")
    (study / "cohort.csv").write_text((study / "cohort.csv").read_text().replace("b.png", "c.png"))
    tables = hm.run_batch("vessels", manifest=study / "cohort.csv", output=study / "out", pixel_size_um=0.5)
    assert read_counts(study / "out", "corrected_count") == {"a.png": "1", "c.png": "1"}
    assert not any("input has changed" in row["notes"] for row in tables.summary)
    assert not list(study.rglob("modified_*"))


def test_format_1_config_has_each_inputs_region(study):
    hm.run_batch("vessels", config=study / "out", output=study / "again")
    assert read_counts(study / "again") == {"a.png": "2", "b.png": "2"}
    assert read_counts(study / "again", "corrected_count") == {"a.png": "1", "b.png": "1"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_format_1_regions_stay_uncropped_until_overwritten(study, overwrite):
    options = {"pixel_size_um": 0.5, "overwrite": overwrite}
    hm.run_batch("vessels", manifest=study / "cohort.csv", output=study / "out", **options)
    assert hm.load_result(study / "out" / "a").options.uncropped != overwrite


def test_pooled_row_states_that_it_mixes_versions(study):
    tables = hm.run_batch("vessels", manifest=study / "cohort.csv", output=study / "out", pixel_size_um=0.5)
    assert f"histomode 0.1.0 and {hm.__version__}" in tables.patients[0]["notes"]
