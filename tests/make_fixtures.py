"""Write the synthetic fixtures and the README's picture again: `uv run python tests/make_fixtures.py`."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from browsers import CHROMIUM_FLAGS
from playwright.sync_api import sync_playwright
from synthetic import Simulation, host_bound, rule_runner
from synthetic_results import nights, sweep

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
DEMO_CAUSES = {"queued_reads": 1, "launch_bound": (5, "Select")}


def demo_simulation():
    return Simulation(seed=1, **DEMO_CAUSES)


def demo():
    return demo_simulation().suite()


def slower_demo():
    return Simulation(seed=2, slow={(2, "Join"): 1.4}, **DEMO_CAUSES).suite()


def demo_sweep():
    """A results file that begins with the demo's run, and goes on with other settings."""
    simulation = demo_simulation()
    simulation.suite()
    return sweep(simulation.durations_ms)


# By a fixture's name, the function that returns the `Run` of its export, or the text of its results file.
RUNS = {"demo": demo, "demo-slower": slower_demo, "host": host_bound, "rules": rule_runner}
RESULTS = {"nights": nights, "sweep": demo_sweep}


def take_picture():
    """Save the top of the demo's page, for the README. It needs Chromium."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        shutil.copy(FIXTURES / "demo.sqlite", folder)
        subprocess.run([sys.executable, ROOT / "cpr.py", "html", "demo.sqlite"], cwd=folder, check=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1040, "height": 992})
        page.goto(Path(folder, "demo.html").as_uri())
        page.screenshot(path=FIXTURES / "page.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-picture", action="store_true", help="leave page.png as it is, and so need no Chromium")
    options = parser.parse_args()
    for name, make_run in RUNS.items():
        make_run().save(FIXTURES / f"{name}.sqlite")
    for name, make_text in RESULTS.items():
        (FIXTURES / f"{name}.jsonl").write_text(make_text())
    if not options.no_picture:
        take_picture()


if __name__ == "__main__":
    main()
