"""Write the synthetic fixtures and the README's picture again: `uv run python tests/make_fixtures.py`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from synthetic import Simulation, host_bound, nights, rule_runner
from test_page import QUIET

ROOT = Path(__file__).parent.parent
CAUSES = {"slow_reads": 1, "launch_bound": (5, "Select")}
RUNS = {
    "demo": lambda: Simulation(seed=1, **CAUSES).suite(),
    "demo-slower": lambda: Simulation(seed=2, slow={(2, "Join"): 1.4}, **CAUSES).suite(),
    "host": host_bound,
    "rules": rule_runner,
}


def take_picture():
    """The top of the page, for the README. It needs Chromium."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        shutil.copy(ROOT / "fixtures" / "demo.sqlite", folder)
        subprocess.run([sys.executable, ROOT / "cpr.py", "html", "demo.sqlite"], cwd=folder, check=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET.split())
        page = browser.new_page(viewport={"width": 1040, "height": 1380})
        page.goto(Path(folder, "demo.html").as_uri())
        page.screenshot(path=ROOT / "fixtures" / "page.png")


if __name__ == "__main__":
    for name, make in RUNS.items():
        make().save(ROOT / "fixtures" / f"{name}.sqlite")
    (ROOT / "fixtures" / "nights.jsonl").write_text(nights())
    take_picture()
