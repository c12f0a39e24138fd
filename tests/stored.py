"""Read back all that a cache holds, for tests that look for what must not be in it."""

from pathlib import Path

import pyarrow.parquet as pq


def cached_text(folder):
    """Every value in the files of a cache folder, as one text.

    Tables are decoded, since compression can hide a word from a search of their bytes. A column's dictionary is
    included whole, since it can hold words that no row uses.
    """
    paths = sorted(Path(folder).iterdir())
    assert any(path.suffix == ".parquet" for path in paths), f"nothing is cached in {folder}"
    return "\n".join(table_text(path) if path.suffix == ".parquet" else path.read_text() for path in paths)


def table_text(path):
    with pq.ParquetFile(path) as file:
        chunks = [chunk for column in file.read().columns for chunk in column.chunks]
    return str([getattr(chunk, "dictionary", chunk).to_pylist() for chunk in chunks])
