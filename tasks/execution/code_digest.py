"""The digest of the code that stages run, which is part of every cache key."""

import os
import re
import sys
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

from ...data.process.plugins import find_op_entry_points
from ...data.storage.store import compute_digest, hash_file

_LAYERS = ("data", "simulator", "tasks")
_ROOT_PACKAGE = (__package__ or "").partition(".")[0]
REGISTRY_MODULE = f"{_ROOT_PACKAGE}.simulator.ops.registry"
# Every other declared dependency is part of the cache key, so a new one is included by default.
ORCHESTRATION_LIBRARIES = frozenset(
    ("cyclopts", "filelock", "httpx", "loky", "prefect", "rich", "starlette", "uvicorn")
)


def _list_package_files(name: str) -> list[str]:
    """The paths are strings: with pathlib, listing and sorting them takes longer than hashing the files."""
    spec = find_spec(name)
    if not spec or not spec.submodule_search_locations:
        return [spec.origin] if spec and spec.origin else []
    return sorted(
        f"{parent}{os.sep}{file_name}"
        for directory in spec.submodule_search_locations
        for parent, _, file_names in os.walk(directory)
        for file_name in file_names
        if file_name.endswith((".py", ".toml", ".json", ".html", ".js"))
    )


def list_op_packages() -> list[str]:
    return sorted({entry.module.partition(".")[0] for entry in find_op_entry_points()})


def _read_metadata(name: str, field: str) -> list[str]:
    """`Distribution.metadata` imports and runs the email parser, which takes several times as long."""
    package = distribution(name)
    text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
    return re.findall(f"\n{field}: (.*)", text.partition("\n\n")[0])


def get_library_versions() -> dict[str, str]:
    """Return the version of each required dependency that can affect a stage."""
    requirements = (text for text in _read_metadata(_ROOT_PACKAGE, "Requires-Dist") if "extra ==" not in text)
    names = {re.split(r"[^\w.-]", text)[0].lower() for text in requirements} - ORCHESTRATION_LIBRARIES
    return {name: _read_metadata(name, "Version")[0] for name in names}


@cache
def _digest_installed_code() -> tuple[frozenset[str], str]:
    packages = [*(f"{_ROOT_PACKAGE}.{layer}" for layer in _LAYERS), *list_op_packages()]
    files = [path for package in packages for path in _list_package_files(package)]
    versions = [sys.version_info[:2], get_library_versions()]
    return frozenset(files), compute_digest([hash_file(path) for path in files], versions)


def get_installed_code_digest() -> str:
    """Return the digest of npuflow's code, installed op packages and library versions, for cache keys."""
    return _digest_installed_code()[1]


def compute_worker_code_digest() -> str:
    """Return the digest that a worker must match. It also covers ops that this program has registered."""
    files, digest = _digest_installed_code()
    # A program may also register ops itself, and has then imported the registry.
    registry = sys.modules.get(REGISTRY_MODULE)
    declaring_files = sorted(map(Path, set(registry.DECLARING_FILES) - files)) if registry else []
    # Ops typed into a notebook have no file, so no worker can match them.
    return compute_digest(
        digest, [hash_file(path) if path.is_file() else uuid4().hex for path in declaring_files]
    )
