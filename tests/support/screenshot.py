"""Writes docs/report.png from the report of the bundled example: python tests/support/screenshot.py"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

from npuflow.flows import Job, run_job

IMAGE = Path(__file__).parents[2] / "docs" / "report.png"

if __name__ == "__main__":
    with TemporaryDirectory() as directory, sync_playwright() as playwright:
        run_job(Job(schedule="parallel", output=Path(directory, "run")))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(Path(directory, "run", "report.html").as_uri())
        page.locator("main[aria-busy=false]").wait_for()
        bottom = page.locator(".ops").evaluate("element => element.getBoundingClientRect().bottom")
        page.screenshot(
            path=IMAGE, full_page=True, clip={"x": 0, "y": 0, "width": 1400, "height": bottom + 8}
        )
