"""Time every public function and every command against its fastest peer.

Optional arguments select benchmarks, as in ``python benchmarks/speed.py mean_shift jobs``. To restrict the
kernels to AVX2, set ``NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+bmi,+bmi2,+popcnt``.
"""

from harness import run_selected
from timing.commands import commands
from timing.jobs import jobs
from timing.mean_shift import mean_shift
from timing.measures import measures
from timing.reading import reading
from timing.review import review
from timing.scaling import scaling
from timing.slides import nucleus_slides, slides
from timing.thresholds import thresholds

if __name__ == "__main__":
    run_selected([mean_shift, thresholds, measures, jobs, commands, slides, nucleus_slides, scaling, reading, review])
