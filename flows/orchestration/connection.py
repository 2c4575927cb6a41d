"""Selects the Prefect API for a flow call, and configures Prefect to use it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit
from uuid import UUID

from ...data.errors import ErrorCode, InvalidInputError
from ..server.lifecycle import acquire_lease
from ..server.login import create_login_url
from ..server.state import HostDirectory, ServerInfo, get_host_directory
from .client import configure_private_client, import_engine, load_settings

REQUEST_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Connection:
    api_url: str
    ui_url: str
    _server_info: ServerInfo | None = field(default=None, repr=False)

    @property
    def is_private(self) -> bool:
        return self._server_info is not None

    def get_flow_run_url(self, flow_run_id: UUID | str) -> str:
        """Return the URL of the run's page. It contains no credential."""
        return f"{self.ui_url}/runs/flow-run/{flow_run_id}"

    def create_browser_url(self, flow_run_id: UUID | str | None = None) -> str:
        """Return a link to the run, or to all runs. For a private server it has a single-use login token."""
        page_url = self.get_flow_run_url(flow_run_id) if flow_run_id else f"{self.ui_url}/runs"
        return create_login_url(self._server_info, urlsplit(page_url).path) if self._server_info else page_url


def create_host_directory() -> HostDirectory:
    host = get_host_directory()
    try:
        host.create_directories()
    except OSError as error:
        raise InvalidInputError(
            ErrorCode.HOME_NOT_WRITABLE,
            f"Cannot write to {host.path}: {error.strerror}. Set NPUFLOW_HOME to another directory.",
        ) from error
    return host


@contextmanager
def connect_api(
    log_message: Callable[[str], None], on_lost: Callable[[], None] | None = None
) -> Iterator[Connection]:
    """Run the flows called in this block on the user's Prefect API, or else on the private server.

    Import Prefect, and modules that define flows, inside the block: an earlier import creates ~/.prefect
    and sends analytics. With the private server, the process ignores proxies until the block ends, and
    another thread calls `on_lost` if the server stops permanently.
    """
    host = create_host_directory()
    try:
        settings = load_settings(host)
    except ValueError as error:
        raise InvalidInputError(
            ErrorCode.PREFECT_SETTINGS_INVALID,
            f"Correct your Prefect settings, or pass --direct to run without Prefect. {error}",
        ) from error
    api_url, stored_info = settings.api.url, host.select_state_directory().read_info()
    # An enclosing block, in this process or its parent, may have set the private server's URL.
    if api_url and not (stored_info and api_url == stored_info.api_url):
        _check_configured_api(api_url)
        yield Connection(api_url, (settings.ui_url or api_url).rstrip("/"))
        return
    with acquire_lease(host, log_message, import_engine, on_lost) as info:
        connection = Connection(info.api_url, f"{info.origin}/v2", info)
        with configure_private_client(host, info, connection.ui_url):
            yield connection


def _check_configured_api(api_url: str) -> None:
    import httpx
    from prefect.client.orchestration import get_client
    from prefect.settings import temporary_settings

    try:
        with (
            temporary_settings({"client.max_retries": 0, "api.request_timeout": REQUEST_TIMEOUT_SECONDS}),
            get_client(sync_client=True) as client,
        ):
            # Unlike the health check, this request needs valid credentials.
            client.hello()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        status = isinstance(error, httpx.HTTPStatusError) and error.response.status_code
        cause = f"returns HTTP status {status}" if status else "does not respond"
        redacted_url = re.sub(r"//[^/]*@", "//", api_url)
        raise InvalidInputError(
            ErrorCode.PREFECT_API_UNREACHABLE,
            f"The configured Prefect API, {redacted_url}, {cause}. Start it or correct your Prefect "
            "settings, unset PREFECT_API_URL to use npuflow's private server, or pass --direct to run "
            "without Prefect.",
        ) from error
