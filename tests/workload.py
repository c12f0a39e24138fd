"""A program for nsys to record: cudf-polars' and kvikio's labels, imitated with Python's nvtx, and no GPU work.

Each of two iterations has some scans of 1,000 bytes on a second thread, and then a Join around a Select.
"""

import sys
import threading
import time
from functools import partial

import nvtx

operator = partial(nvtx.annotate, domain="cudf_polars")


def scan(count):
    for _ in range(count):
        with operator("Scan"), nvtx.annotate("kvikio::FileHandle::pread(void*)", domain="libkvikio", payload=1000):
            time.sleep(0.001 / count)


for iteration in range(2):
    with operator(f"Query 0 - Iteration {iteration}"):
        worker = threading.Thread(target=scan, args=[int(sys.argv[1])])
        worker.start()
        worker.join()
        with operator("Join"), operator("Select"):
            time.sleep(0.002)
