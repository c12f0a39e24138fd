"""Break cpr.py one small change at a time, and say which breaks the tests miss: `uv run python tests/mutate.py`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BREAKS = {
    "summary properties drill": [  # attribution
        ("values[last] > floor, last", "values[last] >= floor, last"),
        ('points, side="right") - 1, points', 'points, side="left") - 1, points'),
        ("descending=[False, False, False, True]", "descending=[False, False, False, False]"),
        ('condition & ~pl.col("crossed")', "condition"),
        ("process.astype(np.int64) << 32 | correlation", "process.astype(np.int64) * 0 | correlation"),
        ("np.minimum.at(launch, slots, starts)", "launch[slots] = starts"),
        ("index *= self.lanes[index] == lane", "index *= 1"),
        ('key = ["process", "domain_id"]', 'key = ["domain_id"]'),
        ("first_twin[inside]", "inside + 1"),
        ('owners.stretches(kernels, "launch")', 'owners.stretches(kernels, "start")'),
        ("(closer != 0) & (closer != opener)", "closer != 0"),
        (".is_between(0, clock.duration)", ".is_between(0, clock.duration - 1)"),
    ],
    "summary properties drill runs io": [  # windows
        ('pairs.sort(pl.col("start") - pl.col("end"), "right")', 'pairs.sort("right")'),
        ('"unclosed").sort(*WINDOW, "start")', '"unclosed").sort("start")'),
        ("len(self.parts) == 1 and self.rules == Rules()", "self.rules == Rules()"),
        ("len(self.parts) == 1 and self.rules == Rules()", "len(self.parts) == 1"),
        ("if len(self.parts) > 1 else known", "if False else known"),
        ('windows_among(tables["marks"], facts.last_event)', 'windows_among(tables["marks"], 0)'),
        (".when(overrun > 0)", ".when(overrun >= 0)"),
        ('pl.col("trailing") & (overrun >= 0)', 'pl.col("trailing") & (overrun > 0)'),
        ("pl.when(first != last)", "pl.when(False)"),
        ("own.get(process, marked)", "marked"),
        ('pl.col("start") + 1', 'pl.col("start") + 2'),
        ('found.sort("duration_ns", descending=True', 'found.sort("duration_ns", descending=False'),
        ("pl.int_range(pl.len()) >= warmup", "pl.int_range(pl.len()) > warmup"),
        ('pl.col("unclosed").any().over(WINDOW)', 'pl.col("unclosed").all().over(WINDOW)'),
        ("start - earliest", "earliest - start"),
    ],
    "io": [  # bytes
        ('~pl.col("nested") | (sized & ~sized_pools)', '~pl.col("nested")'),
        ('~pl.col("nested") | (sized & ~sized_pools)', "sized & ~sized_pools"),
        ('["process", "write"]', '["write"]'),
        ('["process", "write"]', '["process"]'),
        ("sized | ~any_sized | sized_pools", "sized"),
        (r"(?:\(|$)", ""),
        ("File|Remote|Mmap", "File|Remote"),
        ("(sizes.len() == 0) | (sizes.count() > 0)", "sizes.len() >= 0"),
    ],
    "cache exports": [  # freshness
        ('manifest["version"] == self.version and ', ""),
        ("if whole and manifest", "if manifest"),
        ('zlib.crc32(data) == manifest["tables"][name]', "True"),
        ('f"{size}:{checksum:08x}"', 'f"{size}"'),
        ("max(size - block, 0))", "0)"),
        ("all(found) if found else None", "any(found) if found else None"),
        ("(same or newer)", "newer"),
        ("if located.certain else {}", "if True else {}"),
        ("self.storage.use_cache and not self.storage.force_export", "self.storage.use_cache"),
    ],
    "compare statistics": [  # the gate
        ("1 - ALPHA / self.queries", "1 - ALPHA"),
        ("2 * self.drift**2", "self.drift**2"),
        ("min(BORROWED, len(own) - 1)", "0"),
        ("len(new[query])) >= 2", "len(new[query])) >= 3"),
        ('"slower" if change > 0', '"slower" if change < 0'),
        (" or query not in new.durations", ""),
        ('found.verdict == "slower" for', "found.verdict in FLAGGED for"),
        ("abs(math.expm1(change)) > threshold", "abs(change) > 0"),
    ],
}


def survives(copy, source, topics):
    (copy / "cpr.py").write_text(source)
    tests = [f"tests/test_{topic}.py" for topic in topics.split()]
    return (
        subprocess.run([sys.executable, "-B", "-m", "pytest", "-xq", *tests], cwd=copy, capture_output=True).returncode
        == 0
    )


def main():
    source, missed = (ROOT / "cpr.py").read_text(), 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, f"{folder}/copy", ignore=shutil.ignore_patterns(".*", "__pycache__")))
        for topics, breaks in BREAKS.items():
            if not survives(copy, source, topics):
                return f"the tests of {topics} fail with nothing broken"
            for old, new in breaks:
                trouble = (
                    "no longer applies"
                    if source.count(old) != 1
                    else survives(copy, source.replace(old, new), topics) and "survives"
                )
                missed += bool(trouble)
                print(f"{trouble or 'caught'}: {old} -> {new}", flush=True)
    return f"{missed} breaks need attention" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
