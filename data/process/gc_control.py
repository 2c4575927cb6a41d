"""Avoids needless work of Python's cyclic garbage collector."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_gc() -> Iterator[None]:
    """Use for work that creates many objects and few cycles. Collection doubles a large plan's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Exempt the modules that the block imports from all later collections, which would free none of them.

    This also exempts every other existing object, so only the command line may use it.
    """
    module_count = len(sys.modules)
    with disable_gc():
        yield
        if len(sys.modules) > module_count:
            gc.freeze()
