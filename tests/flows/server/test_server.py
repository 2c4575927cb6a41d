"""Tests with a real server. Each client is a separate process, because Prefect has global state."""

import base64
import json
import os
import shutil
import socket
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as open_websocket

from npuflow.data.errors import InvalidInputError
from npuflow.flows.orchestration.connection import Connection
from npuflow.flows.server import lifecycle, login
from npuflow.flows.server.lifecycle import stop_server
from npuflow.flows.server.state import LEASE_PATH, LOGIN_PATH, ServerInfo, get_host_directory, get_network_id
from support.commands import create_api_client, wait_until
from tools.dump_prefect_schema import migrate_database

STAGES = ["ingest", "lower", "tiling", "link"]

RUN_FLOW = f"""
import json, os, sys
from npuflow.flows.orchestration.connection import connect_api

# Prefect's analytics are sent only from a terminal.
sys.stdout.isatty = lambda: True
messages, environment = [], dict(os.environ)
with connect_api(messages.append) as connection, connect_api(messages.append) as inner:
    from prefect import flow, get_run_logger, task

    @task(
        task_run_name="{{name}}",
        cache_key_fn=lambda _, parameters: parameters["name"],
        persist_result=True,
        result_serializer="json",
    )
    def run_stage(name, before):
        get_run_logger().warning("working on " + name)
        return dict(name=name)

    @task
    def fail_stage():
        raise ValueError("for the run's log only")

    @flow
    def run_stages():
        result = None
        for name in {STAGES}:
            result = run_stage(name, result)
        fail_stage(return_state=True)
        return result

    state, do_not_track = run_stages(return_state=True), os.environ.get("DO_NOT_TRACK")
print(json.dumps(dict(
    messages=messages,
    run=str(state.state_details.flow_run_id),
    api_url=connection.api_url,
    private=[connection.is_private, inner.is_private],
    do_not_track=do_not_track,
    changed=[name for name in ("no_proxy", "DO_NOT_TRACK") if os.environ.get(name) != environment.get(name)],
)))
"""

CONNECT = """
import json
from npuflow.data.errors import InvalidInputError
from npuflow.flows.orchestration.connection import connect_api

try:
    with connect_api(print) as connection:
        print(json.dumps([connection.is_private, connection.api_url]))
except InvalidInputError as error:
    print(json.dumps([error.code, error.message]))
"""

ACQUIRE_LEASE = """
import sys
from npuflow.flows.server.lifecycle import acquire_lease
from npuflow.flows.server.state import get_host_directory

with acquire_lease(get_host_directory(), lambda line: print("started")) as server_info:
    print(server_info.pid, flush=True)
    sys.stdin.read()
"""


class User:
    """A user with a home directory, a working directory and no Prefect settings."""

    def __init__(self, root):
        self.home, self.working_directory, self.npuflow_home = (
            root / "home",
            root / "work",
            root / "昇腾 100% home",
        )
        self.home.mkdir()
        self.working_directory.mkdir()
        self.host = get_host_directory(self.npuflow_home)
        self.state_directory = self.host.select_state_directory()

    def start_script(self, script, **variables):
        excluded_prefixes = ("PREFECT_", "DO_NOT_TRACK", "CI", "GITHUB_ACTIONS", "NO_PROXY")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(excluded_prefixes)
        }
        overrides = {
            "HOME": str(self.home),
            "USERPROFILE": str(self.home),
            "NPUFLOW_HOME": str(self.npuflow_home),
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-c", script],
            cwd=self.working_directory,
            env=inherited | overrides | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_script(self, script, **variables):
        return json.loads(read_output(self.start_script(script, **variables)))

    def acquire_lease(self):
        return lifecycle.acquire_lease(self.host, lambda line: None)

    def create_directories(self):
        self.host.create_directories()
        self.state_directory.path.mkdir(exist_ok=True)

    def stop_server(self, host_name=""):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NPUFLOW_HOST_NAME", host_name)
            patch.setenv("NPUFLOW_HOME", str(self.npuflow_home))
            return stop_server()


def read_output(process):
    """Read both pipes to EOF, which times out if the server has inherited one."""
    output, errors = process.communicate(timeout=200)
    assert (process.returncode, errors) == (0, "")
    return output


@contextmanager
def expect_no_connection():
    """Yield a listening port, and assert that nothing connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    yield user
    user.stop_server()


@pytest.fixture(scope="module")
def existing_user(tmp_path_factory):
    """A new user who has run one flow, with a proxy and with conflicting files in the working directory."""
    user = User(tmp_path_factory.mktemp("existing_user"))
    (user.working_directory / "flows").mkdir()
    for module in ("tasks.py", "flows/__init__.py", "uvicorn.py"):
        (user.working_directory / module).write_text(
            "raise SystemExit('imported from the working directory')"
        )
    (user.working_directory / "prefect.toml").write_text('[server.api]\nbase_path = "/elsewhere"\n')
    (user.working_directory / ".env").write_text("PREFECT_RESULTS_LOCAL_STORAGE_PATH=results\n")
    user.files = set(user.working_directory.rglob("*"))
    try:
        with expect_no_connection() as port:
            user.first_run = user.run_script(
                RUN_FLOW,
                HTTP_PROXY=f"http://127.0.0.1:{port}",
                all_proxy=f"socks5://127.0.0.1:{port}",
                PREFECT_SERVER_UI_ENABLED="false",
            )
        yield user
    finally:
        user.stop_server()


@pytest.fixture
def server_info(existing_user):
    with existing_user.acquire_lease() as server_info:
        yield server_info


def get_task_states(server_info, run):
    with create_api_client(server_info) as client:
        task_runs = client.post("/task_runs/filter", json={"flow_runs": {"id": {"any_": [run]}}}).json()
    return {task["name"].partition("-")[0]: task["state_name"] for task in task_runs}


def test_first_run_logs_one_message_and_writes_only_to_npuflow_home(existing_user):
    assert len(existing_user.first_run["messages"]) == 1
    assert existing_user.first_run["private"] == [True, True]
    assert existing_user.first_run["do_not_track"] == "1"
    assert existing_user.first_run["changed"] == []
    assert list(existing_user.home.iterdir()) == []
    assert set(existing_user.working_directory.rglob("*")) == existing_user.files


def read_schema(database_file):
    """Prefect's migrations write the constraints of a table in an arbitrary order."""
    with closing(sqlite3.connect(database_file)) as database:
        rows = database.execute("select name, sql from sqlite_master where sql is not null")
        schema = {name: sorted(line.strip(", \t") for line in sql.splitlines()) for name, sql in rows}
        return schema, database.execute("select * from alembic_version").fetchall()


def test_initial_database_matches_result_of_prefect_migrations(existing_user, tmp_path):
    expected_schema = read_schema(migrate_database(tmp_path))
    assert read_schema(existing_user.state_directory.path / "prefect.db") == expected_schema


def test_task_records_and_logs_reach_the_server(existing_user, server_info):
    expected = dict.fromkeys(STAGES, "Completed") | {"fail_stage": "Failed"}
    wait_until(lambda: get_task_states(server_info, existing_user.first_run["run"]) == expected)
    with create_api_client(server_info) as client:
        logs = {log["message"] for log in client.post("/logs/filter").json()}
    assert logs >= {f"working on {name}" for name in STAGES}


def test_server_is_private_and_detached(existing_user, server_info):
    process = psutil.Process(server_info.pid)
    listening = [
        connection.laddr
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == [("127.0.0.1", server_info.port)]
    assert (
        server_info.secret
        not in " ".join(process.cmdline()) + existing_user.state_directory.log_file.read_text()
    )
    with create_api_client(server_info) as client:
        settings = client.get("/admin/settings").json()["server"]
    assert not settings["analytics_enabled"]
    assert settings["services"]["scheduler"]["enabled"]
    if os.name == "posix":
        assert os.getsid(server_info.pid) == server_info.pid
        assert stat.S_IMODE(existing_user.state_directory.path.stat().st_mode) == 0o700
        modes = {
            stat.S_IMODE(path.stat().st_mode)
            for path in existing_user.state_directory.path.iterdir()
            if path.is_file()
        }
        assert modes == {0o600}


def test_requests_need_the_secret(server_info):
    with create_api_client(server_info) as client:
        assert client.post("/flows/filter").status_code == 200
        assert client.post("/flows/filter", auth=None).status_code == 401
        assert client.post("/flows/filter", auth=("npuflow", "wrong")).status_code == 401
        assert client.get(f"{server_info.origin}{LEASE_PATH}?challenge=a&signature=b").status_code == 403


def test_concurrent_writes_succeed_without_client_retries(server_info):
    with create_api_client(server_info) as client, ThreadPoolExecutor(12) as pool:
        flow = client.post("/flows/", json={"name": "concurrent"}).json()["id"]
        names = [f"run{index}" for index in range(12)]
        responses = pool.map(
            lambda name: client.post("/flow_runs/", json={"flow_id": flow, "name": name}), names
        )
        assert [response.status_code for response in responses] == [201] * len(names)
        runs = client.post("/flow_runs/filter", json={"flows": {"id": {"any_": [flow]}}}).json()
    assert sorted(run["name"] for run in runs) == sorted(names)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://127.0.0.1:PORT", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://localhost:PORT", "Host": "localhost:PORT"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example:PORT"}, 403),
        ({"Host": "other.example:PORT", "Origin": "http://other.example:PORT"}, 403),
    ],
)
def test_cross_origin_requests_are_rejected(server_info, headers, status):
    headers = {name: value.replace("PORT", str(server_info.port)) for name, value in headers.items()}
    with create_api_client(server_info) as client:
        assert client.get("/admin/version", headers=headers).status_code == status


def test_websockets_check_secret_origin_and_host(server_info):
    def authenticate_websocket(host="127.0.0.1", origin=server_info.origin, token=server_info.secret):
        url = f"ws://{host}:{server_info.port}/api/events/in"
        with (
            socket.create_connection(("127.0.0.1", server_info.port)) as connection,
            open_websocket(url, sock=connection, origin=origin, subprotocols=["prefect"]) as websocket,
        ):
            websocket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(websocket.recv())["type"]

    assert authenticate_websocket() == "auth_success"
    with pytest.raises(ConnectionClosed):
        authenticate_websocket(token="wrong")
    with pytest.raises(InvalidStatus, match="403"):
        authenticate_websocket(origin="https://other.example")
    with pytest.raises(InvalidStatus, match="403"):
        authenticate_websocket(host="other.example", origin=None)


def test_login_token_is_single_use_and_expires(server_info, monkeypatch):
    def redeem_token(link):
        token = httpx.QueryParams(link.partition("#")[2])["token"]
        return httpx.post(server_info.origin + LOGIN_PATH, headers={"npuflow-token": token}, trust_env=False)

    link = login.create_login_url(server_info, "/")
    assert base64.b64decode(redeem_token(link).text).decode() == server_info.secret
    assert redeem_token(link).status_code == 403
    assert (
        redeem_token(
            login.create_login_url(ServerInfo(server_info.pid, server_info.port, "wrong", ""), "/")
        ).status_code
        == 403
    )
    monkeypatch.setattr(login, "TOKEN_LIFETIME_SECONDS", -1)
    assert redeem_token(login.create_login_url(server_info, "/")).status_code == 403


def test_login_url_opens_run_without_password_prompt(existing_user, server_info):
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH")
    run = existing_user.first_run["run"]
    wait_until(lambda: get_task_states(server_info, run))
    connection = Connection(server_info.api_url, f"{server_info.origin}/v2", server_info)
    refused = []
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("response", lambda response: response.status in (401, 403) and refused.append(response.url))
        page.goto(connection.create_browser_url(run))
        page.get_by_role("tab", name="Task Runs").click(timeout=60_000)
        page.get_by_role("link", name="tiling").wait_for()
        assert page.url.startswith(connection.get_flow_run_url(run))
    assert refused == []


@pytest.mark.parametrize("source", ["profile", ".env"])
def test_configured_api_is_used(user, server_info, source):
    lines = f'PREFECT_API_URL="{server_info.api_url}"\nPREFECT_API_AUTH_STRING="{server_info.secret}"\n'
    if source == "profile":
        (user.home / ".prefect").mkdir()
        (user.home / ".prefect/profiles.toml").write_text(f'active = "mine"\n[profiles.mine]\n{lines}')
    else:
        (user.working_directory / ".env").write_text(lines)
    assert user.run_script(CONNECT) == [False, server_info.api_url]
    assert not user.state_directory.log_file.exists()


def test_configured_api_with_invalid_credentials_is_reported(user, server_info):
    code, message = user.run_script(CONNECT, PREFECT_API_URL=server_info.api_url)
    assert code == "prefect_api_unreachable"
    assert "401" in message


def test_unreachable_configured_api_is_reported_without_password(user):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}/api"
        (user.working_directory / "prefect.toml").write_text(f'[api]\nurl = "http://me:hidden@{address}"\n')
        code, message = user.run_script(CONNECT)
    assert code == "prefect_api_unreachable"
    assert f"http://{address}" in message
    assert "--direct" in message
    assert "hidden" not in message


def test_invalid_prefect_settings_are_reported(user):
    (user.working_directory / "prefect.toml").write_text("[api")
    code, message = user.run_script(CONNECT)
    assert code == "prefect_settings_invalid"
    assert "prefect.toml" in message


def list_flow_names(server_info):
    with create_api_client(server_info) as client:
        return {flow["name"] for flow in client.post("/flows/filter").json()}


def read_files(directory):
    return {
        path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in directory.rglob("*")
    }


def test_second_host_has_its_own_server_and_keeps_user_files(existing_user, server_info, monkeypatch):
    user_directory = existing_user.npuflow_home / "server"
    for name in ("server.json", "server.log", "prefect.db", "prefect.db-wal", "ui/v2/index.html"):
        (user_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (user_directory / name).write_text("user data")
    expected_files = read_files(user_directory), user_directory.stat().st_mode
    monkeypatch.setenv("NPUFLOW_HOST_NAME", "../other")
    other_host = get_host_directory(existing_user.npuflow_home)
    other_host.create_directories()
    try:
        with lifecycle.acquire_lease(other_host, lambda line: None) as other_info:
            assert list_flow_names(other_info) == set()
    finally:
        assert existing_user.stop_server("../other")
    assert other_host.path.parent == existing_user.host.path.parent
    assert "run-stages" in list_flow_names(server_info)
    assert (read_files(user_directory), user_directory.stat().st_mode) == expected_files


def test_history_in_directory_layout_of_first_release_is_copied(user, existing_user, server_info):
    legacy_directory = user.npuflow_home / "server"
    legacy_directory.mkdir(parents=True)
    for name in ("life.lock", "control.lock"):
        (legacy_directory / name).touch()
    user.create_directories()
    with (
        closing(sqlite3.connect(existing_user.state_directory.path / "prefect.db")) as source,
        closing(sqlite3.connect(legacy_directory / "prefect.db")) as legacy_database,
    ):
        source.backup(legacy_database)
        # While the connection is open, this change is only in the write-ahead log.
        legacy_database.executescript("update flow set name = 'legacy' where name = 'run-stages'")
        expected_bytes = (legacy_directory / "prefect.db").read_bytes()
        with user.acquire_lease() as new_info:
            assert "legacy" in list_flow_names(new_info)
        assert (legacy_directory / "prefect.db").read_bytes() == expected_bytes


# The following tests stop servers. They come last, so that the tests above share one start.


def test_second_run_reuses_server_and_stop_keeps_history(existing_user, server_info):
    second_run = existing_user.run_script(RUN_FLOW)
    assert (second_run["messages"], second_run["api_url"]) == ([], server_info.api_url)
    assert existing_user.stop_server()
    assert not existing_user.stop_server()
    with closing(sqlite3.connect(existing_user.state_directory.path / "prefect.db")) as database:
        rows = database.execute("select state_name from task_run where flow_run_id = ?", [second_run["run"]])
        assert sorted(state for (state,) in rows) == ["Cached"] * len(STAGES) + ["Failed"]


def test_stop_does_not_import_prefect(user):
    script = (
        "import sys, npuflow.flows.server.lifecycle as s;"
        "print([int(s.stop_server()), int('prefect' in sys.modules)])"
    )
    assert user.run_script(script) == [0, 0]


def test_concurrent_clients_share_one_server_until_last_lease_ends(user):
    user.create_directories()
    clients = [user.start_script(ACQUIRE_LEASE, NPUFLOW_SERVER_IDLE_SECONDS="1") for _ in range(8)]
    lines = [client.stdout.readline().strip() for client in clients]
    assert lines.count("started") == 1
    starter = lines.index("started")
    lines[starter] = clients[starter].stdout.readline().strip()
    assert set(lines) == {str(user.state_directory.read_info().pid)}

    last = clients.pop()
    for client in clients:
        read_output(client)
    assert user.state_directory.is_running(timeout_seconds=3)
    last.kill()
    last.communicate()
    assert not user.state_directory.is_running(timeout_seconds=60)
    assert user.state_directory.read_info() is None


def test_server_killed_during_first_start_is_replaced(user):
    killed_pids = []

    def kill_first_server():
        if not killed_pids:
            killed_pids.append(user.state_directory.read_info().pid)
            wait_until((user.state_directory.path / "prefect.db").exists)
            psutil.Process(killed_pids[0]).kill()
            assert not user.state_directory.is_running(timeout_seconds=60)
            (user.state_directory.path / "prefect.db").write_text("partly migrated")

    user.create_directories()
    with (
        lifecycle.acquire_lease(user.host, lambda line: None, kill_first_server) as server_info,
        create_api_client(server_info) as client,
    ):
        assert server_info.pid != killed_pids[0]
        assert client.post("/flows/", json={"name": "run_stages"}).status_code == 201


@pytest.fixture
def unrelated_process():
    """A process that has reused the PID of a server."""
    with subprocess.Popen(
        [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
    ) as process:
        yield process


def test_stale_pid_and_port_are_not_used(existing_user, unrelated_process):
    existing_user.stop_server()
    with expect_no_connection() as port:
        stale = ServerInfo(unrelated_process.pid, port, "npuflow:old", get_network_id())
        existing_user.state_directory.write_info(stale)
        assert not existing_user.stop_server()
        existing_user.state_directory.write_info(stale)
        with existing_user.acquire_lease() as server_info:
            assert server_info.port != port
    assert unrelated_process.poll() is None


def test_stop_kills_hung_server_but_no_unrelated_process(user, existing_user, unrelated_process, monkeypatch):
    with existing_user.acquire_lease() as server_info:
        psutil.Process(server_info.pid).suspend()
    monkeypatch.setattr(lifecycle, "STOP_TIMEOUT_SECONDS", 1)
    assert existing_user.stop_server()

    user.create_directories()
    with user.state_directory.process_lock, expect_no_connection() as port:
        user.state_directory.write_info(
            ServerInfo(unrelated_process.pid, port, "npuflow:old", get_network_id())
        )
        with pytest.raises(InvalidInputError, match="did not stop"):
            user.stop_server()
    assert unrelated_process.poll() is None


def test_secret_is_not_sent_to_unauthenticated_listener(user, monkeypatch):
    monkeypatch.setattr(lifecycle, "MAX_ATTEMPTS", 1)
    user.create_directories()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        user.state_directory.process_lock,
        ThreadPoolExecutor() as pool,
    ):

        def serve_request():
            with listener.accept()[0] as connection:
                received_request = connection.recv(4096)
                connection.sendall(b"HTTP/1.1 200 OK\r\nnpuflow-signature: guess\r\n\r\n")
                return received_request

        received_request = pool.submit(serve_request)
        user.state_directory.write_info(
            ServerInfo(os.getpid(), listener.getsockname()[1], "npuflow:confidential", get_network_id())
        )
        with pytest.raises(InvalidInputError, match="--direct"), user.acquire_lease():
            pass
    assert b"confidential" not in received_request.result()
    assert b"authorization" not in received_request.result().lower()


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_invalid_idle_timeout_is_rejected(user, monkeypatch, value):
    monkeypatch.setenv("NPUFLOW_SERVER_IDLE_SECONDS", value)
    user.create_directories()
    with (
        pytest.raises(InvalidInputError, match=f"NPUFLOW_SERVER_IDLE_SECONDS is '{value}'"),
        user.acquire_lease(),
    ):
        pass


def test_container_with_same_host_name_starts_its_own_server(user):
    user.create_directories()
    with user.state_directory.process_lock, expect_no_connection() as port:
        other_info = ServerInfo(os.getpid(), port, "npuflow:other", "other-network")
        user.state_directory.write_info(other_info)
        assert not user.stop_server()
        with user.acquire_lease() as server_info:
            assert list_flow_names(server_info) == set()
        assert user.state_directory.read_info() == other_info
    assert user.host.select_state_directory().read_info() == server_info
    assert user.stop_server()
