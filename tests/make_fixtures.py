"""Write the synthetic fixtures and the README's picture again: `uv run python tests/make_fixtures.py`."""

import subprocess
import sys
from pathlib import Path

from synthetic import Simulation, host_bound, nights, rule_runner

ROOT = Path(__file__).parent.parent
CAUSES = {"slow_reads": 1, "launch_bound": (5, "Select")}
RUNS = {
    "demo": lambda: Simulation(seed=1, **CAUSES).suite(),
    "demo-slower": lambda: Simulation(seed=2, slow={(2, "Join"): 1.4}, **CAUSES).suite(),
    "host": host_bound,
    "rules": rule_runner,
}
PICTURE = ["timeline", "--query", "0", "--iteration", "1", "--format", "svg", "--no-parquet-cache"]

if __name__ == "__main__":
    for name, make in RUNS.items():
        make().save(ROOT / "fixtures" / f"{name}.sqlite")
    (ROOT / "fixtures" / "nights.jsonl").write_text(nights())
    with (ROOT / "fixtures" / "timeline.svg").open("w") as picture:
        subprocess.run(
            [sys.executable, "cpr.py", *PICTURE, "fixtures/demo.sqlite"], cwd=ROOT, stdout=picture, check=True
        )
