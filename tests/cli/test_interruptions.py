"""Runs whose processes are killed."""

import os
import signal
import subprocess
import sys
import time

import pytest
from cohort import write_field

import histomode as hm
from histomode._cli.main import main

FIELD_COUNT = 40


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    lines = [f"{write_field(directory / f'{n}.png', n % 5, 800).name},p{n % 7},0.5" for n in range(FIELD_COUNT)]
    (directory / "cohort.csv").write_text("\n".join(["image,patient,pixel_size_um", *lines]))
    hm.run_batch("vessels", manifest=directory / "cohort.csv", output=directory / "uninterrupted")
    return directory


def make_arguments(study, output):
    return ["vessels", "--manifest", str(study / "cohort.csv"), "-o", str(output)]


def start_command(*arguments, stderr=subprocess.DEVNULL):
    command = [sys.executable, "-m", "histomode", *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr, text=True)


def wait_for_results(process, output, count):
    while len(list(output.glob("[!.]*/result.json"))) < count:
        assert process.poll() is None
        time.sleep(0.002)


def assert_complete(study, output):
    for name in ("summary.csv", "patients.csv", "7/objects.csv"):
        assert (output / name).read_bytes() == (study / "uninterrupted" / name).read_bytes()
    assert not list(output.glob(".partial*"))


def test_rerun_after_kills_matches_uninterrupted_run(study, tmp_path):
    for finished in (1, 15):
        with start_command(*make_arguments(study, tmp_path)) as process:
            wait_for_results(process, tmp_path, finished)
            process.kill()
    assert main(make_arguments(study, tmp_path)) == 0
    assert_complete(study, tmp_path)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
def test_lost_dask_worker_does_not_change_tables(study, tmp_path):
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(**settings, scheduler_kwargs={"dashboard": False}) as cluster,
        start_command(*make_arguments(study, tmp_path), "--scheduler", cluster.scheduler_address) as process,
    ):
        wait_for_results(process, tmp_path, 3)
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        assert process.wait(120) == 0
    assert_complete(study, tmp_path)


@pytest.fixture
def scheduler():
    """A scheduler process with no workers, and its address."""
    pytest.importorskip("distributed")
    arguments = ["--host", "127.0.0.1", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        yield process, next(line.split()[-1] for line in process.stderr if "Scheduler at" in line)
        process.kill()


def test_scheduler_without_workers_is_reported_and_its_death_is_one_error(study, tmp_path, scheduler):
    scheduler_process, address = scheduler
    arguments = make_arguments(study, tmp_path)
    with start_command(*arguments, "--scheduler", address, stderr=subprocess.PIPE) as process:
        assert "no workers" in process.stderr.readline()
        scheduler_process.kill()
        (line,) = process.stderr.readlines()
    assert (process.returncode, "run the same command again" in line) == (2, True)
    assert main(arguments) == 0
    assert_complete(study, tmp_path)
