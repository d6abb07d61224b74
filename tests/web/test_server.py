"""`vrambench web` as a server on loopback, and as an export."""

import http.client
import json
from urllib.parse import urlsplit

import pytest

from benchmarks.browser import ROOT, served
from vrambench.web import site
from vrambench.web.calls.request import MAX_REQUEST_BYTES
from vrambench.web.server import PageServer
from vrambench.web.workers import Worker

JSON = {"Content-Type": "application/json"}
C2 = json.dumps({"want": "forecast", "flags": {"config": "c2"}})


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "env.sh").write_text("N=4")
    (folder / "temporary").mkdir()
    with served(folder, VRAMBENCH_HOME=str(folder), TMPDIR=str(folder / "temporary")) as url:
        yield urlsplit(url).port
    assert not list((folder / "temporary").iterdir())


def fetch(port, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.mark.parametrize("host", ["127.0.0.1:{}", "localhost:{}", "localhost:9000"])
def test_it_answers_its_own_page_also_through_a_tunnel(port, host):
    host = host.format(port)
    status, text = fetch(port, "/call/quick", C2, JSON | {"Host": host, "Origin": f"http://{host}"})
    assert (status, json.loads(text)["forecast"]["json"]["state"]) == (200, "within_margin")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "localhost.site.example", "Origin": "http://localhost.site.example"},
        {"Origin": "https://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_it_refuses_another_host_or_origin(port, headers):
    assert fetch(port, "/", headers=headers)[0] == fetch(port, "/call/quick", C2, JSON | headers)[0] == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        (JSON | {"Content-Length": str(MAX_REQUEST_BYTES + 1)}, 413),
        (JSON | {"Content-Length": "-1"}, 411),
        (JSON | {"Transfer-Encoding": "chunked"}, 411),
    ],
)
def test_a_request_is_bounded_before_it_is_read(port, headers, status):
    assert fetch(port, "/call/quick", "", headers)[0] == status


@pytest.mark.parametrize(
    "path", ["/env.sh", "/../server.py", "/%2e%2e/server.py", "/static/main.js", "/call/quick"]
)
def test_it_serves_only_the_pages_files(port, path):
    assert fetch(port, path)[0] == 404


def test_a_script_cannot_read_the_servers_working_folder(port, make_request):
    script = "source env.sh\npython -m verl.trainer.main_ppo trainer.n_gpus_per_node=${N:-2}"
    request = make_request("forecast", {"job.sh": script}, flags={"model": "Qwen/Qwen2.5-1.5B"})
    answer = json.loads(fetch(port, "/call/quick", json.dumps(request), JSON)[1])
    assert "env.sh" in json.dumps(answer) and '"gpus": 4' not in json.dumps(answer)


def test_it_binds_to_loopback_and_moves_from_a_port_in_use_unless_it_was_named(port, cli, monkeypatch):
    monkeypatch.setattr("vrambench.web.server.DEFAULT_PORT", port)
    with PageServer() as server:
        assert server.server_address[0] == "127.0.0.1" and server.server_address[1] != port
    result = cli("web", "--port", port, "--no-open")
    assert result.code == 2 and f"port {port} cannot be used" in result.err


def test_a_worker_that_overruns_is_replaced(monkeypatch):
    worker = Worker(limit_s=0)
    try:
        assert b"was stopped" in worker.call(C2.encode())
        monkeypatch.setattr(worker, "_limit_s", 60)
        assert b"within_margin" in worker.call(C2.encode())
    finally:
        worker.close()


def test_an_export_names_the_pyodide_that_is_tested_and_has_no_path_of_this_machine(cli, tmp_path):
    files = cli("web", "--export", tmp_path, "--json").json["files"]
    assert sorted(path.name for path in tmp_path.iterdir()) == files
    tested = json.loads((ROOT / "package.json").read_text())["devDependencies"]["pyodide"]
    assert f"/pyodide/v{tested}/" in json.loads((tmp_path / "catalog.json").read_text())["pyodide"]
    assert not any(f"{ROOT}/".encode() in (tmp_path / name).read_bytes() for name in files)
    assert site.export(tmp_path) == files


def test_an_export_loses_nothing_and_says_what_is_wrong(cli, tmp_path):
    assert "has no pyodide.mjs" in cli("web", "--export", tmp_path / "out", "--pyodide", tmp_path).err
    assert not (tmp_path / "out").exists()
    (tmp_path / "index.html").write_text("mine")
    assert "another index.html" in cli("web", "--export", tmp_path).err
    assert (tmp_path / "index.html").read_text() == "mine"
    assert cli("web", "--pyodide", tmp_path).code == 2
