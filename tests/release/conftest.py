import json
import shutil
import socket
from pathlib import Path
from threading import Thread

import pytest

from tests.release.loopback_hub import Hub
from vrambench.release import scrub
from vrambench.release.manifest import release_bytes

SAMPLE = Path(__file__).parents[1] / "samples" / "release" / "v1"


@pytest.fixture(autouse=True)
def builder(monkeypatch):
    """Whoever runs the tests, the builder is a stranger to the evidence until a test says otherwise."""

    def become(user, host, home):
        monkeypatch.setenv("LOGNAME", user)
        monkeypatch.setenv("HOME", home)
        monkeypatch.setattr("platform.node", lambda: host)
        scrub.own_names.cache_clear()

    become("builder9", "laptop9", "/nowhere/builder9")
    yield become
    scrub.own_names.cache_clear()


@pytest.fixture
def release(tmp_path):
    """A copy of the small release, to damage."""
    return shutil.copytree(SAMPLE, tmp_path / "release")


@pytest.fixture
def restate():
    """Change release.json as a forger would, with its own hash made anew."""

    def change(folder, edit):
        document = json.loads((folder / "release.json").read_text())
        edit(document)
        (folder / "release.json").write_bytes(release_bytes(document))

    return change


@pytest.fixture(autouse=True)
def own_servers(monkeypatch):
    """A test that looks up any other address fails before it can connect."""
    allowed, resolve = set(), socket.getaddrinfo

    def guarded(host, port, *arguments, **options):
        if (host, port) not in allowed:
            pytest.fail(f"{host}:{port} is not this test's server")
        return resolve(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    return allowed


@pytest.fixture
def hub(monkeypatch, own_servers):
    with Hub() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        # The client reads the variable on import, into both of these.
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        own_servers.add(server.server_address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


@pytest.fixture
def build(cli, tmp_path):
    """`release build` on the small release, into a folder of the test's own."""

    def run(*arguments, output="out", data=SAMPLE):
        return cli("release", "build", "--output", tmp_path / output, "--data", data, "--json", *arguments)

    return run
