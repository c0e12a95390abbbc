"""Each command as a process that writes all its files, against a peer script that writes none."""

import tempfile
from functools import partial
from pathlib import Path

from harness import DATA, KIDNEY, KIDNEY_PIXEL_UM, ROUNDS, format_ratio, print_table, run_command, run_process

FIELD = KIDNEY / "fields/L15_x1248_y2000.png"
NUCLEI_DIRECTORY = DATA / "nuclei-bbbc039/images"
READ_SCRIPT = "import sys, numpy, PIL.Image; image = numpy.asarray(PIL.Image.open(sys.argv[1]))\n"
VESSEL_SCRIPT = READ_SCRIPT + "import peers; peers.label_vessels(image)"
SLIDE_SCRIPT = "import sys, peers; peers.count_slide(sys.argv[1])"
WATERSHED_SCRIPT = READ_SCRIPT + "import peers; peers.label_nuclei(image, 28)"
OTSU_SCRIPT = READ_SCRIPT + "from skimage import filters; image > filters.threshold_otsu(image)"
MEAN_SHIFT_SCRIPT = "import sys, cv2; cv2.pyrMeanShiftFiltering(cv2.imread(sys.argv[1]), 12, 26, maxLevel=0)"


def run_with_temporary_output(arguments, **environment):
    with tempfile.TemporaryDirectory() as directory:
        has_output = arguments[0] not in ("--help", "info")
        return run_command(*arguments, *(["-o", directory] if has_output else []), **environment)


def time_command(name, arguments, script=None):
    """Return a table row. The first run starts with an empty kernel cache, which the later runs reuse."""
    with tempfile.TemporaryDirectory() as cache:
        ours = partial(run_with_temporary_output, arguments, NUMBA_CACHE_DIR=cache)
        first_s, _ = ours()
        rounds = [(ours(), script and run_process(script, arguments[1])[0]) for _ in range(ROUNDS)]
    seconds, peak_mb = min(timings[0] for timings in rounds)
    peer_s = script and min(timings[1] for timings in rounds)
    peer_cells = [f"{peer_s:.2f}", format_ratio(peer_s / seconds)] if script else ["", ""]
    return [name, f"{seconds:.2f}", *peer_cells, f"{max(first_s - seconds, 0):.1f}", round(peak_mb)]


def commands():
    size, nuclei = ["--pixel-size-um", KIDNEY_PIXEL_UM], min(NUCLEI_DIRECTORY.iterdir())
    truth = Path(DATA, "nuclei-coelho2009/gnf/labels")
    cases = [
        ("`--help`", ["--help"]),
        ("`demo`", ["demo"]),
        ("`vessels`, one field", ["vessels", FIELD, *size], VESSEL_SCRIPT),
        ("`vessels`, 12 fields", ["vessels", FIELD.parent, *size]),
        ("`vessels`, the kidney slide", ["vessels", KIDNEY / "slide.tif"], SLIDE_SCRIPT),
        ("`nuclei`, one field", ["nuclei", nuclei], WATERSHED_SCRIPT),
        ("`nuclei`, 30 fields", ["nuclei", NUCLEI_DIRECTORY]),
        ("`segment`, one field", ["segment", nuclei], OTSU_SCRIPT),
        ("`brain`, one volume", ["brain", DATA / "mri-ibsr/IBSR_01.nii.gz"]),
        ("`smooth`, one colour field", ["smooth", FIELD], MEAN_SHIFT_SCRIPT),
        ("`info`", ["info", KIDNEY / "slide.tif"]),
        ("`compare`", ["compare", min(truth.iterdir()), max(truth.iterdir())]),
    ]
    header = ["Command", "Seconds", "Peer's script", "Ratio", "First run adds", "Peak MB"]
    print_table("Commands, on all cores", header, (time_command(*case) for case in cases))
