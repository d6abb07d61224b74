"""A model's `config.json` from the Hugging Face Hub. No other file is fetched, and no code."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vrambench.errors import InputError
from vrambench.files.atomic import replacing
from vrambench.files.locations import cache_dir
from vrambench.files.optional import needing
from vrambench.files.schema import parse_json
from vrambench.files.text import decode

CONFIG_MAX_BYTES = 10_000_000
DEADLINE_SECONDS = 6.0
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/[A-Za-z0-9][\w.-]{0,95}", re.ASCII)


class HubError(InputError):
    """The message says why the Hub gave no config."""


def is_hub_id(name: str) -> bool:
    """Whether a name has the form `owner/model`."""
    return bool(_HUB_ID.fullmatch(name)) and ".." not in name and "--" not in name


def downloaded_file(hub_id: str, file_name: str) -> Path | None:
    """A file of a model that transformers has already downloaded to this machine."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("HF_HOME") or cache_home / "huggingface")
    folder = Path(os.environ.get("HF_HUB_CACHE") or home / "hub") / f"models--{hub_id.replace('/', '--')}"
    return snapshot_file(folder, file_name)


def snapshot_file(folder: Path, file_name: str) -> Path | None:
    """A file of the main revision in a `models--owner--name` folder."""
    with suppress(OSError, ValueError):
        path = folder / "snapshots" / (folder / "refs" / "main").read_text().strip() / file_name
        return path if path.is_file() else None
    return None


def hub_config(hub_id: str) -> tuple[object, str]:
    """The parsed config, and where it came from."""
    cached = cache_dir() / "models" / f"{hub_id.replace('/', '--')}.json"
    for path in filter(None, (downloaded_file(hub_id, "config.json"), cached)):
        with suppress(OSError, InputError):  # A damaged copy is fetched again.
            return parse_json(decode(path.read_bytes(), str(path)), str(path)), str(path)
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise HubError("HF_HUB_OFFLINE is set, so the Hub was not asked")
    data = _within_deadline(_request(hub_id))
    try:
        document = parse_json(decode(data, hub_id), hub_id)
    except InputError:
        raise HubError("the Hub's answer is not JSON") from None
    with suppress(InputError), replacing(cached) as stream:  # A read-only home only loses the cache.
        stream.write(data)
    return document, "its config.json on the Hub"


def _request(hub_id: str) -> Callable[[], bytes]:
    """`hf_hub_download` would retry for half a minute when there is no network."""
    with needing("asking the Hub"):
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

    url = hf_hub_url(hub_id, "config.json", endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)

    def fetch() -> bytes:
        response = get_session().get(url, headers=build_hf_headers(), timeout=DEADLINE_SECONDS)
        if response.status_code in (401, 403, 404):
            raise HubError("the Hub has no such model, or it is gated or private and needs HF_TOKEN")
        if response.status_code != 200:
            raise HubError(f"the Hub answered with status {response.status_code}")
        if len(response.content) > CONFIG_MAX_BYTES:
            raise HubError("the Hub's answer is too large for a config.json")
        return bytes(response.content)

    return fetch


def _within_deadline(fetch: Callable[[], bytes]) -> bytes:
    """A socket's timeout does not cover looking up the host, which can hang on a compute node."""
    from queue import Empty, Queue
    from threading import Thread

    results: Queue[bytes | HubError] = Queue()

    def work() -> None:
        try:
            results.put(fetch())
        except HubError as error:
            results.put(error)
        except Exception as error:  # The client is httpx or requests, by the version of huggingface_hub.
            results.put(HubError(f"the Hub cannot be reached ({type(error).__name__})"))

    try:
        Thread(target=work, daemon=True).start()
    except RuntimeError:  # This Python has no threads.
        work()
    try:
        result = results.get(timeout=DEADLINE_SECONDS)
    except Empty:
        raise HubError(f"the Hub did not answer within {DEADLINE_SECONDS:g} s") from None
    if isinstance(result, HubError):
        raise result
    return result
