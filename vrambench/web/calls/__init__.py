"""The page's one call: a request in, JSON out. It needs the standard library and PyYAML alone."""

import json
import os
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vrambench.errors import InputError, VrambenchError
from vrambench.files.schema import parse_json
from vrambench.files.text import printable
from vrambench.spec import codec
from vrambench.web.calls import answer, share
from vrambench.web.calls.confine import confined
from vrambench.web.calls.request import MAX_REQUEST_BYTES, PageRequest
from vrambench.web.calls.session import Session
from vrambench.web.calls.uploads import UnsentError, roles

Json = dict[str, Any]

TOO_LARGE = f"the request is larger than {MAX_REQUEST_BYTES / 1e6:.0f} MB. Use the command line for this."
_LONGEST_MESSAGE = 4000
# By what the command line's message tells the user to give.
_MISSING = {
    "model": "--model",
    "gpu": "--gpu\\b",
    "gpus": "--gpus|GPU count|\\d GPU",
    "script": "[Gg]ive the (?:launch )?script",
}


class Answerer:
    """`folder` is empty and its own. `measured_runs` gives the rows of the benchmark's table."""

    def __init__(self, folder: str, measured_runs: Callable[[], list[Json]]) -> None:
        self._folder, self._measured_runs = Path(folder).resolve(), measured_runs
        self._session = Session(self._folder)

    def call(self, text: str) -> str:
        """It never raises: a failure is an answer with `error`."""
        result: Json = {}
        try:
            if len(text) > MAX_REQUEST_BYTES:
                raise InputError(TOO_LARGE)
            request = codec.decode(PageRequest, parse_json(text, "the request"), "the request")
            self._session.receive(request)
            runs = self._measured_runs() if request.want == "near" else []
            with confined(self._folder):
                try:
                    result = self._answer(request, runs)
                finally:  # A diagnosis stands even if no job is found.
                    if request.want == "forecast" and (run := self._session.log_of(request)):
                        result["diagnosis"] = answer.diagnosis_of(run)
            return self._text(result)
        except UnsentError:
            return json.dumps({"resend": True})
        except VrambenchError as error:
            return self._text(result | failure(str(error)))
        except OSError as error:
            return self._text(result | failure(f"{error.filename or 'a file'}: {error.strerror}."))
        except Exception as error:  # The worker outlives a bug, and the page says so.
            traceback.print_exc()
            return self._text(failure(f"vrambench has a bug here ({error!r:.200}). Please report it."))

    def _answer(self, request: PageRequest, runs: list[Json]) -> Json:
        if request.want == "roles":
            return roles(request)
        if request.want == "restore":
            return share.restored_from(request.link)
        if request.want == "forecast":
            return answer.answer_of(self._session.ask(request))
        if request.want == "assumptions":
            return answer.assumptions_of(self._session.ask(request))
        if request.want == "share":
            return share.link_of(self._session.ask(request))

        from vrambench.web.calls import maps, near, plans  # which a first answer need not wait for

        if request.want == "map":
            return maps.row_of(self._session, request)
        asked = self._session.ask(request)
        return plans.plan_of(asked) if request.want == "plan" else near.runs_near(asked, runs)

    def _text(self, result: Json) -> str:
        """Files go by the names that the user knows."""
        return json.dumps(result, allow_nan=False).replace(json.dumps(f"{self._folder}{os.sep}")[1:-1], "")


def failure(message: str) -> Json:
    """The command line's message, and what the page can ask for in its place."""
    message = printable(message[:_LONGEST_MESSAGE])
    missing = [name for name, pattern in _MISSING.items() if re.search(pattern, message)]
    return {"error": {"message": message, "missing": missing, "variables": answer.variables_in([message])}}
