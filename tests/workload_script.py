"""A program for nsys to record: a user's script, with the ranges that cudf-polars gives its collects imitated.

For each of three days it sorts that day's orders, and then joins two tables inside a range of its own.
"""

import time
from functools import partial

import nvtx

cudf_range = partial(nvtx.annotate, domain="cudf_polars")


def collect(operator, *paths):
    with cudf_range("ConvertIR"):
        time.sleep(0.001)
    with cudf_range("ExecuteIR"):
        for path in paths:
            with cudf_range(f"ParquetScanTask: {path} [1/1]"), cudf_range("Scan"):
                time.sleep(0.001)
        with cudf_range(operator):
            time.sleep(0.01)


for day in (1, 2, 3):
    collect("Sort", f"data/orders-2026-01-0{day}.parquet")
    with nvtx.annotate("enrich"):
        collect("Join", "data/region.parquet", "data/customer.parquet")
