"""Typed access to the fields of config.json. It records which were read, so that none is overlooked."""

import json
from collections.abc import Collection, Mapping
from math import isfinite
from pathlib import Path
from typing import Any, NoReturn

from .....data.errors import ErrorCode, InvalidInputError

MAX_INTEGER_FIELD = 1 << 31


class ConfigFields:
    """One JSON object. A getter without a `default` requires its field; null counts as absent."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path, self.values, self.prefix = path, dict(values), prefix
        self._read_names: set[str] = set()

    def reject_field(self, name: str, valid_values: str) -> NoReturn:
        value = self.values.get(name)
        state = "is missing" if value is None else f"is {json.dumps(value)[:80]}"
        raise InvalidInputError(
            ErrorCode.BAD_MODEL, f"{self.path}: {self.prefix}{name} {state}. Valid values: {valid_values}."
        )

    def get_value(self, name: str, default: Any = None) -> Any:
        self._read_names.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def select_spelling(self, *names: str) -> str:
        """Return the first of `names`, the spellings of one field, that has a value."""
        self._read_names.update(names)
        return next((name for name in names if self.values.get(name) is not None), names[0])

    def get_integer(
        self, name: str, default: int | None = None, minimum: int = 1, maximum: int = MAX_INTEGER_FIELD
    ) -> int:
        value = self.get_value(name, default)
        if type(value) not in (int, float) or not minimum <= value <= maximum or value != int(value):
            self.reject_field(name, f"an integer from {minimum} to {maximum:,}")
        return int(value)

    def get_optional_integer(self, name: str) -> int | None:
        return None if self.get_value(name) in (None, 0) else self.get_integer(name)

    def get_number(self, name: str, default: float | None = None) -> float:
        value = self.get_value(name, default)
        if type(value) not in (int, float) or not 0 < value < 1e300 or not isfinite(value):
            self.reject_field(name, "a number above 0")
        return float(value)

    def get_optional_number(self, name: str) -> float | None:
        return None if self.get_value(name) in (None, 0) else self.get_number(name)

    def get_switch(self, name: str, default: bool = False) -> bool:
        if (value := self.get_value(name, default)) not in (True, False):
            self.reject_field(name, "true, false")
        return bool(value)

    def get_choice(self, name: str, choices: Collection[Any], default: Any = None) -> Any:
        if (value := self.get_value(name, default)) not in list(choices):
            self.reject_field(name, ", ".join(json.dumps(choice).strip('"') for choice in choices))
        return value

    def get_list(self, name: str, *item_types: type) -> list[Any]:
        value = self.get_value(name, [])
        if not isinstance(value, list) or any(type(item) not in item_types for item in value):
            self.reject_field(name, f"a list of {'strings' if str in item_types else 'numbers'}")
        return value

    def get_object(self, name: str) -> ConfigFields:
        if not isinstance(value := self.get_value(name, {}), dict):
            self.reject_field(name, "an object")
        return ConfigFields(self.path, value, f"{self.prefix}{name}.")

    def list_unread_names(self) -> list[str]:
        return [
            name for name, value in self.values.items() if name not in self._read_names and value is not None
        ]
