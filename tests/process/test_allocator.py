"""Memory is reused during a task, and the process's own settings return after it."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, resource
from facet_dask._kernels.compile import kernel_scope

def faults(size):
    counts = []
    for _ in range(50):
        bytearray(b"x") * size
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    return counts[-1] - counts[5]

os.environ["MALLOC_TRIM_THRESHOLD_"] = "65536"  # As a nanny leaves it in its own process.
with kernel_scope():
    inside = faults(4_000_000)
print([inside, faults(24_000_000)])  # Too large for any hole that is left in the heap.
"""


@pytest.mark.parametrize("as_a_worker", [False, True])
def test_a_task_reuses_memory_and_restores_the_allocator(as_a_worker):
    variables = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
    variables |= {"MALLOC_TRIM_THRESHOLD_": "65536"} if as_a_worker else {}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=variables)
    inside, after = json.loads(output)
    assert inside < 100
    assert (after > 100) == as_a_worker
