"""Renders a page and its result as one HTML file that needs no network."""

import json
from math import isfinite
from pathlib import Path
from typing import Any

from ....data.results import REQUIRED_CHECKS, Result
from ....data.storage.run_directory import REPORT
from ....data.storage.user_files import write_user_files
from ..text import format_time
from .components import Page
from .terms import CHECK_DESCRIPTIONS, TERMS

MAX_LISTED_FINDINGS, _MAX_FINDING_LINKS = 200, 100
_TEMPLATE = Path(__file__).with_name("template.html")


def format_page_time(microseconds: float) -> str:
    """Return a time with the unit symbols that the page's script uses."""
    return format_time(microseconds).replace("us", "µs")


def encode_components(value: Any) -> Any:
    """Return `value` as JSON data. A component becomes an object with its class name as `type`."""
    if isinstance(value, float):
        return value if isfinite(value) else str(value)
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return list(map(encode_components, value))
    fields = {name: encode_components(field) for name, field in vars(value).items()}
    return fields | {"type": type(value).__name__}


def render_page(page: Page, result: Result) -> bytes:
    content = encode_components(page) | {
        "verdict": result.verdict.value,
        "errorCount": len(result.errors),
        "warningCount": sum(finding.severity == "warning" for finding in result.findings),
        "findingCount": len(result.findings),
        "findings": [
            vars(finding) | {name: getattr(finding, name)[:_MAX_FINDING_LINKS] for name in ("nodes", "tasks")}
            for finding in result.findings[:MAX_LISTED_FINDINGS]
        ],
        "checks": [
            {"check": check, "description": CHECK_DESCRIPTIONS.get(check, "")} for check in result.checks
        ],
        "skipped": [
            {"check": entry.check, "reason": entry.reason, "isRequired": entry.check in REQUIRED_CHECKS}
            for entry in result.skipped
        ],
        "terms": TERMS,
    }
    # Without "<", no string can close the script element.
    content_json = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    title = f"{result.verdict.capitalize()}: {page.title}".replace("&", "&amp;").replace("<", "&lt;")
    head, _, tail = _TEMPLATE.read_bytes().partition(b"<!--content-->")
    elements = f'<title>{title}</title><script id="content" type="application/json">{content_json}</script>'
    return b"".join((head, elements.encode(errors="replace"), tail))


def write_page(page: bytes, directory: Path, overwrite: bool) -> None:
    """Write the report of a command that has no other output file."""
    with write_user_files(directory, overwrite) as transaction:
        (transaction.staging_directory / REPORT).write_bytes(page)
