"""Opens a report in Chromium. The page may log no error, fetch nothing, and have no serious axe violation."""

from contextlib import contextmanager
from pathlib import Path

import pytest

AXE_SCRIPT = Path(__file__).parents[2] / "tools/page/node_modules/axe-core/axe.min.js"
_RUN_AXE = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(violation => ["serious", "critical"].includes(violation.impact))
    .map(violation => `${violation.id}: ${violation.nodes[0].html} ${violation.nodes[0].failureSummary}`)"""
_LIST_OVERFLOWS = """() => [document.documentElement, ...document.querySelectorAll(".scroller")]
    .filter(element => element.scrollWidth > element.clientWidth)
    .map(element => element.textContent.slice(0, 60))"""


def wait_until_drawn(page):
    page.locator("main[aria-busy=false]").wait_for()
    page.evaluate("() => new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))")


def assert_accessible(page):
    """Also assert that neither the page nor a table scrolls horizontally."""
    assert page.evaluate(_LIST_OVERFLOWS) == []
    if not AXE_SCRIPT.is_file():
        pytest.skip("axe-core is not installed. Run `npm ci` in tools/page.")
    page.evaluate(AXE_SCRIPT.read_text("utf-8"))
    assert page.evaluate(_RUN_AXE) == []


@contextmanager
def open_report(tab, path, theme="light"):
    """Load `path`, or the report in the directory `path`, in `tab`."""
    url, problems = Path(path, "report.html" if Path(path).is_dir() else "").absolute().as_uri(), []
    listeners = {
        "console": lambda line: line.type in ("error", "warning") and problems.append(line.text),
        "pageerror": lambda error: problems.append(str(error)),
        "dialog": lambda dialog: problems.append(dialog.message),
        "request": lambda request: (
            request.url.endswith("report.html") or request.url == url or problems.append(request.url)
        ),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    try:
        tab.emulate_media(color_scheme=theme)
        tab.goto(url)
        wait_until_drawn(tab)
        yield tab
    finally:
        for event, listener in listeners.items():
            tab.remove_listener(event, listener)
        assert problems == []


def find_panel(page, title):
    return page.locator(f'[data-title="{title}"]')


def read_table(page, title):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return find_panel(page, title).locator("tbody tr").evaluate_all(script)


def read_figures(page, section="verdict"):
    """Return the value and the detail of each figure, by label."""
    script = "items => items.map(item => [...item.children].map(child => child.textContent))"
    rows = page.locator(f"#{section} > .figures > div").evaluate_all(script)
    return {label: values for label, *values in rows}
