"""The registries of ops and work classes. Tag 0 is the default registry; a node may select another."""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from pkgutil import iter_modules

from ...data.errors import ErrorCode, InvalidInputError
from ...data.process.plugins import ENTRY_POINT_GROUP, find_op_entry_points
from .base import Op
from .user_ops import find_user_line, install_checks
from .work import KernelCall, Work, WorkClass

TAG_LIMIT = 20
DECLARING_FILES: set[str] = set()  # a worker must have the same content in these files
_LIBRARY_PACKAGE = f"{__package__}.library"
_REGISTRIES: dict[tuple[int, str], Op] = {}
_BUILT_IN_OPS: dict[str, Op] = {}
_USER_OPS: dict[tuple[int, str], Op] = {}
_WORK_CLASSES: dict[str, WorkClass] = {}
_CACHE_CLEARERS: list[Callable[[], None]] = []


def cache_until_registration[Key, Value](function: Callable[[Key], Value]) -> Callable[[Key], Value]:
    """Memoize a function whose result depends on `find_op`, until a user registers an op."""
    cached_function = lru_cache(maxsize=4096)(function)
    _CACHE_CLEARERS.append(cached_function.cache_clear)
    return cached_function


def check_tag(tag: int) -> int:
    if not 0 <= tag < TAG_LIMIT:
        message = f"Op registry {tag} does not exist. Use 0 to {TAG_LIMIT - 1}."
        raise InvalidInputError(ErrorCode.BAD_REGISTRY_TAG, message)
    return tag


def register(*ops: Op, tag: int = 0) -> None:
    """Add `ops` to registry `tag`. A user's op replaces the built-in op of its name, in any import order."""
    caller = sys._getframe(1)
    DECLARING_FILES.add(caller.f_code.co_filename)
    for op in ops:
        if caller.f_globals.get("__package__") == _LIBRARY_PACKAGE:
            op.builtin_name = op.name
            _BUILT_IN_OPS[op.name] = op
            _REGISTRIES.setdefault((tag, op.name), op)
            continue
        location = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        install_checks(op, caller.f_globals.get("__name__", ""), location)
        _REGISTRIES[check_tag(tag), op.name] = _USER_OPS[tag, op.name] = op
        for clear_cache in _CACHE_CLEARERS:
            clear_cache()


def register_work_classes(kind: str, describe: Callable[[KernelCall], Work], **passes_by_name: float) -> None:
    """Declare vendor kernels of one `kind`, whose work `describe` computes.

    A built-in op is timed as the class of its own name, or of its `timed_as`.
    """
    for name, passes in passes_by_name.items():
        _WORK_CLASSES[name] = WorkClass(name, kind, describe, float(passes))


@cache
def _load_all_ops() -> None:
    for module in iter_modules(import_module(_LIBRARY_PACKAGE).__path__):
        import_module(f"{_LIBRARY_PACKAGE}.{module.name}")
    _load_entry_points()


@cache
def _load_entry_points() -> None:
    for entry in find_op_entry_points():
        try:
            entry.load()
        except (Exception, SystemExit) as error:
            location = find_user_line(error, [entry.module])
            raise InvalidInputError(
                ErrorCode.BAD_OP_PACKAGE,
                f"The ops in {entry.value} ({ENTRY_POINT_GROUP} entry point {entry.name!r}) cannot be "
                f"loaded: {error!r}{f' at {location}' if location else ''}. "
                "Correct that package, or uninstall it.",
            ) from error


def load_user_ops() -> frozenset[tuple[int, str]]:
    """Return the tag and name of each op that is not built in, without importing the built-in library."""
    _load_entry_points()
    return frozenset(key for key, op in _USER_OPS.items() if _REGISTRIES.get(key) is op)


def find_op(name: str, tag: int = 0) -> Op | None:
    """Return the op `name` of registry `tag`, or else of registry 0."""
    _load_all_ops()
    return _REGISTRIES.get((tag, name)) or _REGISTRIES.get((0, name))


def is_built_in(op: Op) -> bool:
    return _BUILT_IN_OPS.get(op.name) is op


@cache
def load_work_classes() -> dict[str, WorkClass]:
    """Return every work class by its name, and by the name of each built-in op that is timed as it."""
    _load_all_ops()
    op_classes = {op.name: _WORK_CLASSES[op.timed_as] for op in _BUILT_IN_OPS.values() if op.timed_as}
    return _WORK_CLASSES | op_classes
