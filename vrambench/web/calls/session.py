"""From the page's request to the command line's question, with what was read kept for the next one."""

import json
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vrambench.advice.options import joined
from vrambench.api.diagnosis import completed_by_log
from vrambench.api.question import Question, ask
from vrambench.config.settings import Source
from vrambench.errors import InputError, MissingRequirementError, VrambenchError
from vrambench.fitting.profiles import constants_for
from vrambench.frameworks.inputs import JobRequest
from vrambench.frameworks.request import opened
from vrambench.frameworks.sources import read_source
from vrambench.spec import Forecast
from vrambench.web.calls.controls import GPUS, Control, check_moved, controls_of, overrides_of
from vrambench.web.calls.request import FLAGS, PageRequest, whole_number
from vrambench.web.calls.share import as_shared
from vrambench.web.calls.uploads import Uploads

if TYPE_CHECKING:
    from vrambench.logs.run import RunLog

_KEPT = 16
_FAILURES = ("memory_failure", "host_oom", "other_failure")


class Asked(NamedTuple):
    """`arguments` give the same `question` on the command line. `controls` are as before any was moved."""

    request: PageRequest
    arguments: JobRequest
    question: Question
    controls: dict[str, Control]
    notes: tuple[str, ...] = ()
    card_assumed: bool = False

    def forecast(self) -> Forecast:
        """As `predict` makes it."""
        request = self.request
        return self.question.forecast(
            worst_case=request.worst_case, allow_unmodelled=request.allow_unmodelled
        )

    def command(self, name: str, *more: str) -> str:
        """The equivalent command."""
        request, arguments = self.request, self.arguments
        files = [request.source]
        flags = {flag: getattr(arguments, flag) for flag in FLAGS} | {"lengths": request.lengths}
        if request.script and not more:  # Only `diagnose` takes a log beside a script.
            name, files = "diagnose", [request.source, request.script]
        elif request.script:
            files, flags["gpu"] = [request.script], flags["gpu"] or self.question.reading.job.device.name
            flags["lengths"] = request.lengths or (self.question.observed and request.source)
        words = [word for flag, value in flags.items() if value for word in (_flag(flag), str(value))]
        words += (word for pair in arguments.env.items() for word in ("--env", "=".join(pair)))
        words += (_flag(flag) for flag in ("worst_case", "allow_unmodelled") if getattr(request, flag))
        named = [f"./{file}" if file.startswith("-") else file for file in files if file]
        head = shlex.join(["vrambench", name, *named, *words, *more])
        return " \\\n    ".join([head, *map(shlex.quote, arguments.overrides)])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Session:
    """The state of one worker. But for `receive`, its methods are called within `confined`."""

    def __init__(self, folder: Path) -> None:
        self.uploads = Uploads(folder)
        self.constants = constants_for(None)  # the user's own calibration, which no request chooses
        self._opened: dict[str, JobRequest] = {}
        self._asked: dict[str, Asked] = {}
        self._without_card = False

    def receive(self, request: PageRequest) -> None:
        """Take a request's files."""
        names = {file.name for file in request.files}
        for name in {request.source, request.script, request.lengths} - {None, *names}:
            raise InputError(f"{name!s:.200}: no such file.")
        if self.uploads.receive(request.files):
            self._opened, self._asked, self._without_card = {}, {}, False

    def log_of(self, request: PageRequest) -> "RunLog | None":
        """What the source shows of a run, if it is a log."""
        return self._open(request, request.source).run

    def ask(self, request: PageRequest) -> Asked:
        """The job with the controls where the request has them."""
        unmoved = self._unmoved(request)
        try:
            return self._moved(unmoved, request)
        except InputError:
            if GPUS not in request.changes or len(request.changes) == 1:
                raise
        # An option may mean something else at another count, so the others are written for that one.
        return self._moved(
            self._moved(unmoved, replace(request, changes={GPUS: request.changes[GPUS]})), request
        )

    def _moved(self, asked: Asked, request: PageRequest) -> Asked:
        arguments, reading = asked.arguments, asked.question.reading
        if more := overrides_of(reading, asked.controls, request.changes):
            arguments = replace(arguments, overrides=joined((*arguments.overrides, *more)))
        if GPUS in request.changes:
            # A plan sets the count by options, which would win over the flag.
            counts = reading.spelling.get("gpus"), reading.spelling.get("nodes")
            kept = tuple(
                each for each in arguments.overrides if each.partition("=")[0].lstrip("+") not in counts
            )
            arguments = replace(arguments, overrides=kept, gpus=whole_number("--gpus", request.changes[GPUS]))
        if arguments != asked.arguments:
            asked = asked._replace(arguments=arguments, question=self._question(request, arguments))
        check_moved(asked.question.reading.job, asked.controls, request.changes)
        return asked._replace(request=request)

    def _open(self, request: PageRequest, name: str | None) -> JobRequest:
        framework = request.flags.get("framework") or None
        key = json.dumps([name, request.env, framework])
        if key not in self._opened:
            if len(self._opened) > 2:
                self._opened.clear()
            self._opened[key] = opened(JobRequest(name, env=request.env, framework=framework))
        return self._opened[key]

    def _unmoved(self, request: PageRequest) -> Asked:
        job = request.source, request.script, request.lengths, request.env, request.overrides, request.card
        key = json.dumps([*job, request.flags])
        if key not in self._asked:
            if len(self._asked) > _KEPT:
                self._asked.clear()
            try:
                self._asked[key] = self._read(request)
            except InputError:
                if not self._is_crash(request):
                    raise
                self._asked[key] = self._read(request)
        return self._asked[key]

    def _is_crash(self, request: PageRequest) -> bool:
        """A few pasted lines of a crash have none of the marks of a log, and `diagnose` reads them."""
        from vrambench.frameworks.runs import read_run

        file = self._open(request, request.source)
        if file.source is None or file.text is None or file.text.lstrip().startswith("#!"):
            return False
        with suppress(InputError):
            read_source(file.text, Source(environment=request.env))
            return False
        with suppress(VrambenchError):
            run = read_run(file.source)
            if run.diagnosis.outcome in _FAILURES and not run.diagnosis.evidence.startswith("#"):
                key = next(key for key, each in self._opened.items() if each is file)
                self._opened[key] = replace(file, text=None, run=run)
                return True
        return False

    def _read(self, request: PageRequest) -> Asked:
        run, notes = self.log_of(request), list[str]()
        arguments = request.with_flags(self._open(request, (run and request.script) or request.source))
        if run and (request.script or run.diagnosis.outcome in _FAILURES):
            arguments, notes = completed_by_log(arguments, run)
        may_assume = not (run or arguments.gpu or arguments.gpu_memory or arguments.config)
        question = None
        if not (may_assume and self._without_card):
            try:
                question = self._question(request, arguments)
            except MissingRequirementError as error:
                if not (may_assume and "--gpu" in str(error)):
                    raise
        if assumed := question is None:
            self._without_card = bool(request.source)
            arguments = replace(arguments, gpu=request.card)
        question = question or self._question(request, arguments)
        return Asked(request, arguments, question, controls_of(question.reading), tuple(notes), assumed)

    def _question(self, request: PageRequest, arguments: JobRequest) -> Question:
        question = ask(arguments, request.lengths, self.constants)
        return replace(question, reading=as_shared(question.reading))
