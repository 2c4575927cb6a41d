"""Reads JOBS.toml. A list in place of a value expands to one job per item."""

import tomllib
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.assignments import ASSIGNMENT_FLAGS, normalize_assignments
from ...data.options.atc_flags import IGNORED_FLAGS, UNSUPPORTED_FLAGS
from ...data.options.flag_aliases import AIS_BENCH_NAMES, replace_hyphens
from ...data.options.job import Job
from ...data.options.llm import LlmJob
from ...data.options.model_directory import get_model_name
from ...data.options.shapes import split_shape_entries
from ...data.options.tune import TuneJob
from .remote_request import map_job_paths

_JOB_TYPES = {"run": Job, "llm": LlmJob, "tune": TuneJob}
"""By the value of the key `command`."""
_VENDOR_KEYS = (*AIS_BENCH_NAMES, *IGNORED_FLAGS, *UNSUPPORTED_FLAGS)
_EXTRA_KEYS = {"run": ("card", *_VENDOR_KEYS), "tune": _VENDOR_KEYS}
_COMMAND_KEYS = {
    command: ("name", "command", *job_type.model_fields, *_EXTRA_KEYS.get(command, ()))
    for command, job_type in _JOB_TYPES.items()
}


class JobEntry(NamedTuple):
    name: str
    job: Job | LlmJob
    table_index: int  # of its [[job]] table
    label: str  # its name without the chip
    card: str  # the name of a card that it shares with other jobs, or ""
    command: str = "run"


def _create_error(location: object, problem: str) -> InvalidInputError:
    return InvalidInputError(ErrorCode.BAD_JOBS_FILE, f"{location}: {problem}")


def _check_keys(
    location: str, table: dict[str, Any], valid_keys: tuple[str, ...], command: str = "run"
) -> None:
    for key in table:
        if key not in valid_keys:
            suggestions = get_close_matches(key, valid_keys, 1)
            advice = (
                f"Did you mean {suggestions[0]!r}?"
                if suggestions
                else f"`npuflow {command} --help` lists the keys of a job."
            )
            raise _create_error(location, f"{key!r} is not a key. {advice}")


def _format_name_part(key: str, value: Any, base_directory: Path) -> str:
    """Return the part of a job's name for the list item `value`."""
    if key == "model":
        return get_model_name(base_directory / str(value))
    if key in ASSIGNMENT_FLAGS and isinstance(value, dict):
        return ",".join(normalize_assignments(value))
    if key == "input_shape":
        dims = [
            entry.rpartition(":")[2].replace(" ", "").replace(",", "x")
            for entry in split_shape_entries(str(value))
        ]
        return "_".join(dims[:1] if len(set(dims)) == 1 else dims)
    return value if isinstance(value, str) else f"{key}={str(value).lower()}"


def _parse_job(location: str, command: str, flags: dict[str, Any], base_directory: Path) -> Job | LlmJob:
    try:
        job = _JOB_TYPES[command].model_validate(flags)
        return map_job_paths(job, lambda path: base_directory / path.expanduser())
    except ValidationError as error:
        problems = (
            f"{''.join(f'{key}: ' for key in detail['loc'][:1])}{detail['msg']}." for detail in error.errors()
        )
        raise _create_error(location, " ".join(problems)) from error
    except InvalidInputError as error:
        raise _create_error(location, error.message) from error


def _apply_defaults(
    location: str, defaults: dict[str, Any], table: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Return the job's command and its other keys. A default that only other commands have is omitted."""
    command = (defaults | table).get("command", "run")
    if not isinstance(command, str) or command not in _JOB_TYPES:
        raise _create_error(location, f"command is {command!r}. Use one of: {', '.join(_JOB_TYPES)}.")
    foreign_keys = set().union(*_COMMAND_KEYS.values()).difference(_COMMAND_KEYS[command])
    table = {key: value for key, value in defaults.items() if key not in foreign_keys} | table
    _check_keys(location, table, _COMMAND_KEYS[command], command)
    table.pop("command", None)
    return command, table


def _expand_job_table(
    path: Path, index: int, defaults: dict[str, Any], table: dict[str, Any]
) -> Iterator[JobEntry]:
    location = f"{path}, job {index + 1}"
    command, table = _apply_defaults(location, defaults, table)
    name, card = table.pop("name", ""), table.pop("card", "")
    if not (isinstance(name, str) and isinstance(card, str)):
        raise _create_error(location, "name and card must be quoted strings.")
    if isinstance(table.get("rank_models"), list):
        table["rank_models"] = ",".join(map(str, table["rank_models"]))
    if "model" not in table and "rank_models" not in table:
        raise _create_error(location, 'it has no model. Add one, as in model = "resnet50.onnx".')
    if isinstance(table.get("input"), list):
        table["input"] = ",".join(map(str, table["input"]))
    for key in table.keys() & ASSIGNMENT_FLAGS:
        # A list of strings repeats the flag. Only a list of tables expands to several jobs.
        if isinstance(table[key], list) and not any(isinstance(item, dict) for item in table[key]):
            table[key] = tuple(table[key])
    axes = {key: values for key, values in table.items() if isinstance(values, list)}
    if empty_keys := [key for key, values in axes.items() if not values]:
        raise _create_error(location, f"{empty_keys[0]} is an empty list. Give it a value, or remove it.")
    if axes and "output" in table:
        raise _create_error(
            location, "its lists expand to several jobs, which cannot share one output. Remove output."
        )
    model = table["model"] if "model" in table else str(table["rank_models"]).partition(",")[0]
    stem = name or ("" if "model" in axes else _format_name_part("model", model, path.parent))
    for values in product(*axes.values()):
        selection = dict(zip(axes, values, strict=True))
        name_parts = {"name": stem} | {
            key: _format_name_part(key, value, path.parent) for key, value in selection.items()
        }
        full_name = "-".join(filter(None, name_parts.values()))
        label = "-".join(part for key, part in name_parts.items() if part and key != "soc_version")
        job = _parse_job(location, command, table | selection, path.absolute().parent)
        yield JobEntry(full_name, job, index, label, card, command)


def read_jobs(path: Path) -> list[JobEntry]:
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InvalidInputError(
            ErrorCode.MISSING_FILE, f"The jobs file {path}: {error.strerror}. Check the path."
        ) from error
    except ValueError as error:
        raise _create_error(path, f"this is not TOML ({error}). Correct it.") from error
    _check_keys(str(path), content, ("defaults", "job"))
    defaults, tables = content.get("defaults", {}), content.get("job")
    if not (
        tables and isinstance(tables, list) and all(isinstance(table, dict) for table in (defaults, *tables))
    ):
        raise _create_error(path, "it needs one or more [[job]] tables, and may have one [defaults] table.")
    entries = [
        entry
        for index, table in enumerate(tables)
        for entry in _expand_job_table(path, index, replace_hyphens(defaults), replace_hyphens(table))
    ]
    for key, values in (
        ("name", [entry.name for entry in entries]),
        ("output", [entry.job.output for entry in entries]),
    ):
        if duplicates := [value for value, count in Counter(values).items() if value and count > 1]:
            raise _create_error(path, f"two jobs have the {key} {str(duplicates[0])!r}. Make them differ.")
    return entries
