"""Keeping secrets out of what is stored.

An option is a secret if its name or its value looks like one. Of variables, a log shows only the stored ones.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from vrambench.errors import InputError
from vrambench.files.text import read_text
from vrambench.frameworks.launching.variables import MODULE_VARIABLE, STORED_VARIABLES

HIDDEN = "<hidden>"
SHORTEST_SECRET = 8  # shorter values, such as 1 or true, would blank out ordinary text
_SCRIPT_BYTES = 1_000_000
_SECRET_NAME = re.compile(
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|webhook(?:_url)?"
    r"|(?:^|[^a-z]|api|access|private|secret)key(?:[-_]id)?|(?:^|[^a-z])(?:auth|bearer|dsn)"
    r"|[-_](?:pass|pwd|pat))(?:_?\d+)?$",
    re.IGNORECASE,
)
# A tokenizer's special tokens, rates, and options that name a data set's column.
_ORDINARY_NAME = re.compile(
    r"(?:^|[^a-z])(?:(?:eos|bos|eot|pad|unk|sep|cls|mask|stop|end|start|image|video|per|max|first|last|next)"
    r"[-_]token|(?:prompt|response|fn|images?|videos?|audio|messages|tools|thinking|input|output|label|text"
    r"|answer|question|dict|metric|reward|sort|group|index|source|cache|chosen|rejected|template)[-_]key"
    r"|(?:forward|backward)[-_]pass)$",
    re.IGNORECASE,
)
_ORDINARY_VALUE = re.compile(r"\$?[<{\[(].*|\$\w+|-?\d{0,7}|-?\d*\.\d+(?:e-?\d+)?|(?i:true|false|none|null|)")
_RANDOM = re.compile(r"[\w+=-]*(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20}[\w+=-]*")
_ISSUED = re.compile(
    r"(?<![^\W_])"  # not inside a word
    r"(?:hf_[A-Za-z0-9]{30}|sk-[\w-]{0,60}?[A-Za-z0-9]{16}|gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{20}"
    r"|glpat-[\w-]{20}|wandb_v1_\w{20}|xox[abps]-[\w-]{20}|AKIA[A-Z0-9]{16}|AIza[\w-]{30}"
    r"|Bearer [\w.=+/-]{16,})[\w-]*"
)
_ISSUERS = ("hf_", "sk-", "gh", "github_pat", "glpat", "wandb_v1", "xox", "AKIA", "AIza", "Bearer ")
_URL_PASSWORD = re.compile(r"://(?:[^/\s@:]*:[^/\s@]+|[^/\s@:]{20,})@")
# What follows a name in `a=b`, `a="b c"`, `'a': 'b'` and `a: b`.
_VALUE = r"""\\?["']?(?:=|: ?)(?:\\?"([^"\\\n]*)|'([^'\n]*)|([^\s"',;&)}\]\\]{0,2000}))"""
_ASSIGNMENT = re.compile(rf"(?<![\w.-])([\w.-]+)(?={_VALUE})")
_NAME_ENDS = ("key", "token", "secret", "pass", "pwd", "auth", "credential")
_EXPORT = re.compile(r"^(?:\++|[ \t]*(?:export|declare -x)) [^\n]*", re.MULTILINE)
_VARIABLE = re.compile(r"(?:.*env_vars\.)?([A-Z][A-Z0-9_]*)")
# Where and as whom a job ran. Tracebacks are unreadable without them, and a release removes the names.
_PLACES = re.compile(
    r"_|HOME|(?:OLD)?PWD|TMPDIR|SHELL|USER|LOGNAME|HOSTNAME|VIRTUAL_ENV|CONDA_PREFIX|(?:PYTHON)?PATH"
    rf"|VRAMBENCH_\w+|{MODULE_VARIABLE}"
)


def _is_secret(name: str, value: str) -> bool:
    named = _SECRET_NAME.search(name) and not _ORDINARY_NAME.search(name)
    return bool(named) and not _ORDINARY_VALUE.fullmatch(value)


def _assignments(text: str) -> Iterator[tuple[str, str]]:
    for name, *spellings in _ASSIGNMENT.findall(text):
        yield name, "".join(spellings)


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Also those within one word: a dictionary, a URL's query, or the text of `bash -c`."""
    for word in words:
        name, _, value = word.partition("=")
        if not re.search(r"\s", name):
            yield name, value.strip("'\"")
        yield from _assignments(word)
    for each in (words, *(word.split() for word in words)):
        yield from (pair for pair in pairwise(each) if pair[0].startswith("-") and pair[1][:1] != "-")


def _variables_in(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """`NAME=value` before a command, and a cluster's `env_vars.NAME=value`."""
    return ((match[1], value) for name, value in pairs if (match := _VARIABLE.fullmatch(name)))


def secret_values(variables: Mapping[str, str], command: Iterable[str]) -> list[str]:
    """The values of variables and options that look like secrets, longest first."""
    options = list(_options(list(command)))
    values = {value for name, value in (*variables.items(), *options) if _is_secret(name, value)}
    values |= {
        value
        for name, value in (*variables.items(), *_variables_in(options))
        if len(value) < 500 and _RANDOM.fullmatch(value) and name not in STORED_VARIABLES
    }
    return _longest_first(values)


def _longest_first(values: Iterable[str]) -> list[str]:
    """With each line of a value, and as `repr` and JSON print it."""
    forms = {
        form
        for value in values
        for form in (value, json.dumps(value)[1:-1], repr(value)[1:-1], *map(str.strip, value.splitlines()))
    }
    return sorted(
        (form for form in forms if len(form) >= SHORTEST_SECRET), key=lambda form: (-len(form), form)
    )


def hide(text: str, secrets: Iterable[str]) -> str:
    """Text without those values, tokens of known services, passwords in URLs, or what follows `api_key=`."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    if any(prefix in text for prefix in _ISSUERS):
        text = _ISSUED.sub(HIDDEN, text)
    if "@" in text:
        text = _URL_PASSWORD.sub(f"://{HIDDEN}@", text)
    if not _names_a_secret(text):
        return text
    return "\n".join(_after_names(line) if _names_a_secret(line) else line for line in text.split("\n"))


def hide_in_command(command: Sequence[str], variables: Mapping[str, str]) -> tuple[str, ...]:
    """A command as it may be stored: without secrets, or the values of variables that it sets itself."""
    secrets = secret_values(variables, command)
    names = {name for name, _ in _variables_in(_options(command)) if not _is_public(name)}
    return tuple(
        HIDDEN
        if flag.startswith("-") and not word.startswith("-") and _is_secret(flag, word) and "=" not in flag
        else _after_names(hide(word, secrets), names)
        for flag, word in pairwise(("", *command))
    )


def _names_a_secret(text: str) -> bool:
    lowered = text.lower()
    return any(end in lowered for end in _NAME_ENDS)


def _after_names(text: str, variables: Iterable[str] = ()) -> str:
    """Beside its name, a value is hidden however short it is."""
    names, pieces, end = set(variables), [], 0
    for match in _ASSIGNMENT.finditer(text):
        name, group = match[1], match.lastindex or 0
        start, value = match.start(group), match[group]
        prose = name.isalpha() and text.startswith(": ", match.end())  # as in "Missing key: lm_head"
        listed = name.rpartition(".")[2] in names and value and not value.startswith(("$", HIDDEN))
        if start >= end and (listed or (not prose and _is_secret(name, value))):
            pieces += [text[end:start], HIDDEN]
            end = match.end(group)
    return "".join([*pieces, text[end:]])


def _is_public(name: str) -> bool:
    return name in STORED_VARIABLES or bool(_PLACES.fullmatch(name))


def _exports(text: str) -> Iterator[tuple[str, str]]:
    """What a script, or its trace under `set -x`, assigns as plain text."""
    pairs = (pair for line in _EXPORT.findall(text) for pair in _assignments(line))
    return ((name, value) for name, value in _variables_in(pairs) if "$" not in value)


def script_variables(command: Sequence[str]) -> dict[str, str]:
    """What the shell scripts that a command names export, and the secrets in their other lines."""
    found: dict[str, str] = {}
    for word in command:
        if word.endswith((".sh", ".bash", ".sbatch", ".slurm")):
            with suppress(InputError):
                text = read_text(word, _SCRIPT_BYTES, stored=True)
                found |= {name: value for name, value in _assignments(text) if _is_secret(name, value)}
                found |= _exports(text)
    return found


class LogFilter:
    """Hides secrets, and the value of every variable that is not stored, in a job's output.

    `public` is text that is stored anyway, besides the command.
    """

    def __init__(self, variables: Mapping[str, str], command: Sequence[str], public: str = "") -> None:
        every = [*variables.items(), *_variables_in(_options(command))]
        self._secrets = secret_values(variables, command)
        # What is stored anyway, such as a model's name that a variable gave to an option, stays readable.
        stored = [value for name, value in every if _is_public(name)]
        stored += hide_in_command(command, variables)
        self._public = "\n".join([public, *stored])
        self._names: set[str] = set()
        self._values: list[str] = []
        self._learn(every)

    def _learn(self, variables: Iterable[tuple[str, str]]) -> None:
        private = [(name, value) for name, value in variables if not _is_public(name)]
        self._names |= {name for name, _ in private if name.isupper()}
        values = (value for _, value in private if value not in self._public)
        self._values = _longest_first([*self._values, *values])

    def __call__(self, text: str) -> str:
        """Whole lines, so that no value is cut in two."""
        if "export " in text and (traced := [pair for pair in _exports(text) if HIDDEN not in pair[1]]):
            self._learn(pair for pair in traced if f"export {pair[0]}=" in text)
        text = hide(text, self._secrets)
        for value in [value for value in self._values if value in text]:
            # A plain word may also be part of a metric's name, as in `training/global_step`.
            whole = rf"(?<![\w/.]){value}(?![\w/])" if value.isalnum() and len(value) < 16 else None
            text = re.sub(whole, HIDDEN, text) if whole else text.replace(value, HIDDEN)
        if names := [name for name in self._names if name in text]:
            named = re.compile("|".join(map(re.escape, names)))
            text = "\n".join(_after_names(ln, names) if named.search(ln) else ln for ln in text.split("\n"))
        return text
