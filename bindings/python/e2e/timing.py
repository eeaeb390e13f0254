"""What the benchmarks of live servers share."""

import ctypes.util
import os
import statistics
import sys
import tempfile
from pathlib import Path

from fleet import Fleet


def preload_tcmalloc():
    """vLLM's CPU builds bundle it, and vLLM's own copies and packer are much slower without."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    os.environ["LD_PRELOAD"] = tcmalloc or sys.exit("vLLM at its best needs tcmalloc: libtcmalloc-minimal4")


def milliseconds(seconds, digits=2):
    return f"{statistics.median(seconds) * 1e3:.{digits}f} ({min(seconds) * 1e3:.{digits}f})"


def cpu_name():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = dict(reversed([map(str.strip, line.split(":", 1)) for line in lines if ":" in line]))
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def run(main):
    with (
        tempfile.TemporaryDirectory() as logs,
        Fleet(lambda name: Path(tempfile.mkdtemp(name, dir=logs))) as fleet,
    ):
        main(fleet)
