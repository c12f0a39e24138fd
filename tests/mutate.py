"""Break cpr.py one small change at a time, and say which breaks the tests miss.

`uv run python tests/mutate.py` tries them all, and `uv run python tests/mutate.py diagnose` those of one topic.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
        ("owners.stretches(recorded[kind.name], kind.anchor)", 'owners.stretches(recorded[kind.name], "start")'),
        ("(closer != 0) & (closer != opener)", "closer != 0"),
        (".is_between(0, clock.duration)", ".is_between(0, clock.duration - 1)"),
    ],
    "summary properties drill runs io": [  # windows
        ('pairs.sort(pl.col("start") - pl.col("end"), "right")', 'pairs.sort("right")'),
        ("self.occurrences = found.sort(WINDOW,", 'self.occurrences = found.sort("start",'),
        ("len(self.members) == 1 and self.rules == Rules()", "self.rules == Rules()"),
        ("len(self.members) == 1 and self.rules == Rules()", "len(self.members) == 1"),
        ("by_start(self.table(DOMAIN_RANGES).collect())", "self.table(DOMAIN_RANGES).collect()"),
        ("facts.end), facts.last_event)", "facts.end), 0)"),
        (".when(overrun > 0)", ".when(overrun >= 0)"),
        ('pl.col("trailing") & (overrun >= 0)', 'pl.col("trailing") & (overrun > 0)'),
        ("pl.when(first != last)", "pl.when(False)"),
        ("own.get(process, self.occurrences)", "self.occurrences"),
        ('pl.col("start") + 1)).with_row_index()', 'pl.col("start") + 2)).with_row_index()'),
        ('found.sort("duration_ns", descending=True', 'found.sort("duration_ns", descending=False'),
        (">= ask.warmup", "> ask.warmup"),
        ('pl.col("unclosed").any().over("window")', 'pl.col("unclosed").all().over("window")'),
        ("member.facts.utc_ns - earliest", "earliest - member.facts.utc_ns"),
        ('("call_row", "ranges row"', '("call_row", "id"'),
        ('("launch", "time"', '("launch", "int"'),
    ],
    "io": [  # bytes
        ('~pl.col("nested") | (sized & ~sized_pools)', '~pl.col("nested")'),
        ('~pl.col("nested") | (sized & ~sized_pools)', "sized & ~sized_pools"),
        ('["process", "write"]', '["write"]'),
        ('["process", "write"]', '["process"]'),
        ("sized | ~any_sized | sized_pools", "sized"),
        (r"(?:\(|$)", ""),
        ("File|Remote|Mmap", "File|Remote"),
        ("(pl.len() == 0) | (pl.col(key).count() > 0)", "pl.len() >= 0"),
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
    "compare gate statistics": [  # the gate
        ("1 - ALPHA / self.queries", "1 - ALPHA"),
        ("2 * self.drift**2", "self.drift**2"),
        ("min(BORROWED, len(own) - 1)", "0"),
        ("min(map(len, kept)) >= 2", "min(map(len, kept)) >= 3"),
        ('margin else "slower" if change > 0', 'margin else "slower" if change < 0'),
        (" or query not in new for", " for"),
        ('found.verdict == "slower" for', "found.verdict in FLAGGED for"),
        ("abs(math.expm1(change)) > threshold", "abs(change) > 0"),
        ("len(ordered) // 3", "len(ordered) // 2"),
        ("max(5 * sigma, math.log(1.2))", "5 * sigma"),
        ("min(v, cap)", "v"),
        ('Judgement("failed") for query in new.failed', 'Judgement("failed") for query in ()'),
        ("path in storage.spared or ", ""),
        ("if not (said and self.rules.window):", "if True:"),
        ("if name not in matched", "if False"),
        ("latest.get(query, -1) + 1", "0"),
        (" or self.unmatched or not judged", " or self.unmatched"),
    ],
    "blind_spots windows": [  # what the recording cannot show
        ('.gather(pl.col("window")) > stopped', '.gather(pl.col("window")) < stopped'),
        ('pl.col("after") & pl.col("later").any().over("process")', 'pl.col("after")'),
        ("process in launching & without_kernels", "False"),
        ("cuda > held", "False"),
        ("pl.concat([self.unrecorded, ", "pl.concat(["),
        (', pl.col("process").is_in(together))', ")"),
        ("spans[use.process] for use in self.cuda.values() if device in use.devices", "spans[process]"),
        ("filter(~in_windows(trace.on_cpu), ", "filter("),
        ("trace.blind if on_gpu else trace.unrecorded", "trace.blind if on_gpu else trace.on_cpu"),
        ("pl.when(times[0] == 0)", "pl.when(True)"),
        ('(best["start"] <= group["start"]) & (group["end"] <= best["end"])', 'best["start"] <= group["start"]'),
        ("(following > 0) & ", ""),
        ("[rules.domain, GIL_DOMAIN]", "[rules.domain]"),
    ],
    "api memory": [  # the host side
        ("axis.end[rows[1:]] > reach", "axis.end[rows[1:]] >= reach"),
        ("np.lexsort((-axis.end, axis.start))", "np.lexsort((axis.end, axis.start))"),
        ('pl.col("counted") * (pl.col("start") >= low)', 'pl.col("counted")'),
        ("if len(users) == 1:", "if True:"),
        ('["process", "address"], pl', '["address"], pl'),
        ('.sort(-pl.col("bytes"), "start")', '.sort(-pl.col("bytes"), -pl.col("start"))'),
        (".filter(label=1)", ""),
        ('GOOD_PART * pl.col("took") >= lengths', 'pl.col("took") > 0'),
    ],
    "diagnose": [  # the brackets
        ('pl.min_horizontal("active", room)', '"active"'),
        ('cause.is_in(["kernel", "migration"])', 'cause.is_in(["kernel"])'),
        ('spans["cause"].unique().sort(descending=True)', 'spans["cause"].unique().sort()'),
        (' & (leading != CODES["sync"])', ""),
        ('busiest=pl.max("active")', 'busiest=pl.sum("active")'),
        ('pl.max("active") - pl.mean("active")', 'pl.max("active") - pl.min("active")'),
        (".with_columns(at_least_ns=0)", ""),
        (" & (label != EXECUTION_LABEL)", ""),
        ("json.dumps([self.rules, ", "json.dumps(["),
    ],
    "plan results trend": [  # results files
        (" + 2 * math.log(len(levels))", ""),
        ("/ sigma, BAD_NIGHT)", "/ sigma, 999)"),
        ("after / before - 1) > threshold", "after / before - 1) > 0"),
        ('pl.col("start", "end") - pl.col("offset")', 'pl.col("start", "end")'),
        ('own["duration_ns"]).sort("distance", "row")', 'own["duration_ns"]).sort("distance", descending=True)'),
        ('pl.n_unique("node").over("row") == 1', "True"),
        ("len(close) >= 0.75 * len(errors)", "True"),
        ("night.run.started, str(night.run.iterations)", "str(night.run.iterations)"),
        ("any(is_report_of(report, night.run) for report in reports)", "bool(reports)"),
    ],
    "page": [
        ("html.escape(without_credentials(printable(text)))", "without_credentials(printable(text))"),
        ("os.path.lexists(target) and not is_page(target)", "False"),
        ("usable.row((len(usable) - 1) // 2", "usable.row(0"),
    ],
}


def survives(source, topics):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, f"{folder}/copy", ignore=shutil.ignore_patterns(".*", "__pycache__")))
        (copy / "cpr.py").write_text(source)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-xq",
            "-n0",
            *(f"tests/test_{topic}.py" for topic in topics.split()),
        ]
        return subprocess.run(command, cwd=copy, capture_output=True).returncode == 0


def trouble(source, topics, change):
    old, new = change
    return "no longer applies" if source.count(old) != 1 else survives(source.replace(old, new), topics) and "survives"


def main(chosen):
    source, missed = (ROOT / "cpr.py").read_text(), 0
    for topics, breaks in BREAKS.items():
        if chosen and not set(chosen) & set(topics.split()):
            continue
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            sound = pool.submit(survives, source, topics)
            for (old, new), found in zip(breaks, pool.map(partial(trouble, source, topics), breaks), strict=True):
                missed += bool(found)
                print(f"{found or 'caught'}: {old} -> {new}", flush=True)
        if not sound.result():
            return f"the tests of {topics} fail with nothing broken"
    return f"{missed} breaks need attention" if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
