"""What `inspect`, `verify` and `simulate` share: each takes a run directory or a vendor file."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from ...data.storage.run_directory import open_run
from ...data.vendor.reader import is_vendor_file
from ...tasks.execution.stored_clusters import StoredCluster, is_cluster_run
from ...tasks.execution.stored_runs import StoredRun
from ...tasks.execution.vendor_runs import VendorRun

PlanPath = Annotated[
    Path,
    Parameter(help="A run directory, or a vendor file: .om, .air, a ge_proto dump or om-to-json output."),
]
SocVersion = Annotated[
    str | None, Parameter(help="The chip for a vendor file. Default: the one that the file names.")
]


def open_plan(path: Path, **options: Any) -> StoredRun | VendorRun:
    if is_vendor_file(path):
        return VendorRun(path, **options)
    manifest = open_run(path)
    return (StoredCluster if is_cluster_run(manifest) else StoredRun)(path, manifest, **options)
