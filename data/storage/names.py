"""Makes user-defined names unique, and safe to use in a path or a spreadsheet."""

import re


class UniqueNames:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def reserve_name(self, base_name: str) -> str:
        """Return `base_name`, with a numeric suffix if it is already reserved."""
        name, counts = base_name, self._counts
        while name in counts:
            counts[base_name] = count = counts[base_name] + 1
            name = f"{base_name}_{count}"
        counts[name] = 0
        return name


def escape_spreadsheet_text(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def make_file_stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:60] or "unnamed"
