"""A program for nsys to record: a query on a real thread pool, whose operators only sleep.

Four scans share two threads, and a Join follows them. A Sort keeps the third thread busy meanwhile. The argument makes
the scans so many times as fast. At 4 the Sort ends the query, which goes from 300 ms to 215, and not to 165.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import nvtx


def operator(label, ms):
    with nvtx.annotate(label, domain="cudf_polars"):
        time.sleep(ms / 1000)


speedup = float(sys.argv[1])
with ThreadPoolExecutor(3) as pool:
    for iteration in range(5):
        with nvtx.annotate(f"Query 1 - Iteration {iteration}", domain="cudf_polars"):
            sort = pool.submit(operator, "Sort", 215)
            wait([pool.submit(operator, "Scan", 90 / speedup) for _ in range(4)])
            wait([pool.submit(operator, "Join", 120), sort])
