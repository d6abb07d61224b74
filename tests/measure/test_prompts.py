"""Preparing prompts."""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.errors import InputError
from vrambench.measure.prompts import Prompts, synthetic_chat, write_prompts


def prepared(data, rows=3, max_tokens=10):
    prompts = Prompts(str(data), rows, max_tokens, None)
    write_prompts(prompts, print)
    return [chat[-1]["content"] for chat in pq.read_table(prompts.path)["prompt"].to_pylist()]


@given(st.integers(0, 99), st.integers(40, 3000), st.integers(0, 35))
def test_a_synthetic_prompt_fills_the_cap_whatever_the_template_takes(seed, length, template):
    def tokens(chat):
        return template + len(chat[0]["content"].split())

    assert tokens(synthetic_chat(seed, length, tokens)) == length


def test_synthetic_prompts_differ():
    assert len(set(prepared("synthetic", rows=50))) == 50


@pytest.mark.parametrize(
    "columns",
    [
        {"Question ": ["one", None, "far " * 20, "two"]},
        {"prompt": [[{"role": "user", "content": text}] for text in ("one", "two")], "question": ["x", "y"]},
    ],
)
def test_a_users_file_is_filtered_and_repeated(tmp_path, columns):
    pq.write_table(pa.table(columns), tmp_path / "mine.parquet")
    assert prepared(tmp_path / "mine.parquet") == ["one", "two", "one"]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"text": ["a"]}, "no column of prompts. It has text"),
        ({"prompt": [5]}, "row 1: a prompt must be text"),
        ({"prompt": ["far " * 20]}, "no prompt that fits in 10 tokens"),
        (None, "cannot be read as Parquet"),
    ],
)
def test_a_bad_file_is_named(tmp_path, columns, words):
    (path := tmp_path / "mine.parquet").write_text("prompt\nhello\n")
    if columns:
        pq.write_table(pa.table(columns), path)
    with pytest.raises(InputError, match=f"mine.parquet.*{words}"):
        prepared(path)


def parquet(**columns):
    pq.write_table(pa.table(columns), stream := io.BytesIO())
    return stream.getvalue()


REPOSITORIES = {
    "openai/gsm8k": {
        "main/test-0.parquet": b"",
        "main/train-0.parquet": parquet(question=["1 + 1?", "2 + 2?"]),
    },
    "deepmind/code_contests": {
        "data/train-0.parquet": parquet(description=["a " * 50, "b " * 400, "c " * 700]),
        "data/train-1.parquet": parquet(description=["d " * 400]),
        "data/train-2.parquet": b"never needed",
    },
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, body = self.path.partition("?")[0], None
        for repository, files in REPOSITORIES.items():
            if path.startswith(f"/api/datasets/{repository}/tree/"):
                listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
                body = json.dumps(listed).encode()
            elif path.startswith(f"/datasets/{repository}/resolve/"):
                body = files[path.split("/", 6)[6]]
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", f'"{abs(hash(path))}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


FETCH = """
import pyarrow.parquet as pq
from vrambench.errors import VrambenchError
from vrambench.measure.prompts import Prompts, write_prompts
for name in ("gsm8k", "code_standard", "code_heavy_tail", "math"):
    prompts = Prompts(name, 1 if "heavy" in name else 2, 1024, None)
    try:
        write_prompts(prompts, len)
        print(*(chat[0]["content"][0] for chat in pq.read_table(prompts.path)["prompt"].to_pylist()))
    except VrambenchError as error:
        print(error)
from vrambench.measure.prompts import hub_fault
asked = [("openai/gsm8k", "dataset"), ("no/such", "dataset"), ("no/such", "model")]
print(*(bool(hub_fault(*it)) for it in asked))
"""


def test_workloads_come_from_the_hub_through_its_real_client(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        clean = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        lines = subprocess.check_output([sys.executable, "-c", FETCH], env=clean | hub | quiet, text=True)
        server.shutdown()
    # As `datasets` leaves the cache: by commit alone. Our own cache is emptied, so the Hub's must serve.
    shutil.rmtree(tmp_path / "hub/datasets--openai--gsm8k/refs")
    offline = clean | hub | quiet | {"HF_HUB_OFFLINE": "1", "VRAMBENCH_HOME": str(tmp_path / "another")}
    again = subprocess.check_output([sys.executable, "-c", FETCH], env=offline, text=True)
    assert again.splitlines()[:3] == lines.splitlines()[:3]
    *found, missing, faults = lines.splitlines()
    assert faults == "False True True"
    assert found == ["1 2", "b d", "c"]
    assert "MATH-lighteval cannot be fetched" in missing
    assert "--data synthetic" in missing
