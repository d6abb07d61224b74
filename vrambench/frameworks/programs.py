"""Finds the job in Python or a notebook: a trainer that it builds, options that it holds, or a command."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.config.flags import launcher_settings
from vrambench.config.python import UNPACKED, Call, Program, UnknownValue, evaluate_python, settings_of
from vrambench.config.python.cells import ELIDED
from vrambench.config.python.result import ShellText
from vrambench.config.settings import Setting, Source, setting_from
from vrambench.errors import InputError, first_few
from vrambench.frameworks.base import Match, detect, framework_named, frameworks, hinted
from vrambench.frameworks.foreign import check_is_ours, foreign_calls, foreign_to, refusal
from vrambench.memory.behaviour import FRAMEWORKS

_MAX_CANDIDATES = 200
_PIN = re.compile(r"""[ "']([\w-]{1,40})(?:\[[\w,-]*\])?==(\d{1,4}(?:\.\d{1,4})+[\w.]{0,20})(?![\w.*])""")
_LINE = re.compile(r"line (\d+)(?! of )")
# What hands a mapping or a list of options to a trainer, and so wins over a variable that only holds one.
_TAKES_OPTIONS = re.compile(r"compose|from_dotlist|run_\w*ppo|VERL|\w*Trainer|main\w*")
_SETS_UP = re.compile(r"\w*(?:Config|Arguments|Trainer)|from_pretrained|get_peft_model")


def read_program(text: str, file: Source) -> Source:
    """The job of a script, a notebook or a pasted cell. Raises `InputError` if it has none."""
    program, source = _read(text, file, _job_of)
    if source is None:
        if title := foreign_calls(call.name for call in program.calls):
            raise refusal(file.name, title)
        why = " ".join((*(note for note in program.notes if "stops" in note), *program.unread))
        raise InputError(
            f"{file.name} builds no RL trainer, and holds or starts no job. {why + ' ' if why else ''}"
            "Give the file that builds the trainer, the command that starts it, or the log of a run."
        )
    return _completed(source, program, file)


def read_started(started: Source, name: str, text: str) -> Source | None:
    """The trainer that a Python file builds when a command starts it; None if it is not seen to build one."""
    assert started.command
    known = {key: word.text for key, word in started.command.environment.items() if not word.unknown}
    launch = launcher_settings(started.command, started.name)
    counts = [str(each.value) for each in launch if each.key in ("num_processes", "nproc_per_node")]
    file = replace(
        started,
        name=name,
        entry=started.name,
        environment={**started.environment, **known},
        folder=started.folder if name in started.files else Path(name).parent,
        gpus=started.gpus
        or next((int(count) for count in counts if re.fullmatch("[0-9]{1,6}", count)), None),
    )
    program, source = _read(text, file, _built)
    if source is None:
        return None
    source = _completed(source, program, file)
    settings = (*launch, *source.settings)
    return replace(source, settings=settings, name=started.name, entry=started.entry, command=started.command)


def _read(
    text: str, file: Source, find: Callable[[Program, Source], Source | None]
) -> tuple[Program, Source | None]:
    """An override that is none of the job's options may name a variable or a flag of the script's own."""
    program = evaluate_python(text, file)
    source = find(program, replace(file, files=program.files))
    if source is None or not file.overrides:
        return program, source
    framework = framework_named(source.framework or "")
    options = framework.configure(Source(), framework.current).options.defaults
    others = {each.key for each in file.overrides} - options.keys() - {each.key for each in source.settings}
    if not any(re.search(re.sub("[^A-Za-z0-9]", ".", key), text) for key in others):
        return program, source
    program = evaluate_python(text, file, others)
    source = find(program, replace(file, files=program.files))
    return program, source and replace(source, groups=source.groups | (program.taken & others))


def _job_of(program: Program, file: Source) -> Source | None:
    rest = replace(file, arguments=(), entry="")
    return _built(program, file) or _started(program, rest) or _held(program, rest) or _written(program, rest)


def _built(program: Program, file: Source) -> Source | None:
    """A framework that is built on another is asked before that one. What is not modelled wins over all."""
    if title := foreign_calls(f"{package}." for package in program.imports):
        raise refusal(file.name, title)
    named = [*program.imports, *hinted(" ".join(call.name for call in program.calls))]
    mentioned = [name for name in FRAMEWORKS.names() if name in named]
    mentioned.sort(key=lambda name: not framework_named(name).built_on)
    asked = frameworks(*filter(None, [file.framework]), *mentioned)
    return next(filter(None, (framework.read_python(program, file) for framework in asked)), None)


def _pins(program: Program) -> dict[str, str]:
    """What `pip install` pins to one version throughout."""
    found: dict[str, set[str]] = {}
    for line in (line for each in program.commands for line in each.text.replace("\\\n", " ").split("\n")):
        for name, version in _PIN.findall(line.partition("#")[0]) if " install " in line else ():
            found.setdefault(name.lower(), set()).add(version)
    return {name: min(versions) for name, versions in found.items() if len(versions) == 1}


def _completed(source: Source, program: Program, file: Source) -> Source:
    """An unknown `**mapping` could set anything. Overrides may be what it holds, or only some of that."""
    unpacked = [each for each in source.settings if each.key.endswith(UNPACKED)]
    causes = [each.unknown.rpartition("; give the override")[::2] for each in unpacked]
    if unpacked and not file.overrides:
        other = causes[0][1].partition("=VALUE")[2]
        raise InputError(
            f"{unpacked[0].place}: the options depend on {causes[0][0]}; give those that bear on memory as "
            f"overrides, KEY=VALUE{other}."
        )
    return replace(
        source,
        settings=tuple(each for each in source.settings if not each.key.endswith((UNPACKED, ELIDED))),
        environment={**program.environment, **source.environment},
        files={**program.files, **source.files},
        pins=_pins(program),
    ).extended(
        notes=program.notes,
        unmodelled=(
            *(f"arguments=unknown: only the overrides stand in for {cause}." for cause, _ in causes),
            *(f"script=incomplete: {part}" for part in program.unread),
            *(
                f"arguments=unknown: {call.place} leaves some of {call.function}'s out with `...`; they are "
                "taken at their defaults. Give the whole call, or take the dots out."
                for call in program.calls
                if ELIDED in call.kwargs and _SETS_UP.fullmatch(call.function)
            ),
        ),
    )


def _started(program: Program, file: Source) -> Source | None:
    """Its commands are read as one script, whose lines are then named as they lie in the cells."""
    from vrambench.frameworks.scripts import read_script
    from vrambench.shell import ShellSyntaxError, evaluate_script

    commands = []
    for command in program.commands[-_MAX_CANDIDATES:]:
        try:
            evaluate_script(command.text, file.name)
        except ShellSyntaxError:
            continue  # the shell refuses that one, and the notebook goes on
        except InputError:
            pass
        commands.append(_with_written_script(command, program))
    places = [(each.code, each.line + n) for each in commands for n in range(each.text.count("\n") + 1)]

    def placed(text: str) -> str:
        def place(found: re.Match[str]) -> str:
            code, line = places[min(int(found[2]), len(places)) - 1]
            own = found[1] or not code.startswith(file.name)
            return f"{code if own else code.removeprefix(file.name).lstrip(', ')}, line {line}".lstrip(", ")

        return re.sub(rf"(\0, )?(?<!py, )(?<!ml, ){_LINE.pattern}", place, text).replace("\0", file.name)

    if not commands:
        return None
    try:
        script = "\n".join(each.text for each in commands)
        source = read_script(script, replace(file, name="\0"))
    except InputError as error:
        if "starts no job" in str(error):
            return None
        raise type(error)(placed(str(error))) from None
    return source and _with_places(source, placed)


def _with_written_script(command: ShellText, program: Program) -> ShellText:
    """`!bash run.sh` after `%%writefile run.sh` is that script's text, as a function with those arguments."""
    found = re.fullmatch(r"(?:(?:ba)?sh +|source +|\./)(?:\./)?(\S+)([^\n]*)", command.text)
    if not found or found[1] not in program.files:
        return command
    return ShellText(
        f"written() {{ {program.files[found[1]]}\n}}; written{found[2]}".replace("{ #!", "{ : #!", 1),
        found[1],
        1,
    )


def _with_places(source: Source, placed: Callable[[str], str]) -> Source:
    settings = (
        replace(each, place=placed(each.place), unknown=placed(each.unknown)) for each in source.settings
    )
    return replace(
        source,
        settings=tuple(settings),
        notes=tuple(map(placed, source.notes)),
        unmodelled=tuple(map(placed, source.unmodelled)),
    )


def _written(program: Program, file: Source) -> Source | None:
    """A script or a configuration that a notebook writes, and that none of its cells is seen to start."""
    from vrambench.frameworks.sources import read_source

    for path, text in list(program.files.items())[:20]:
        if path.endswith((".py", ".sh", ".yaml", ".yml", ".json")) and path not in file.name.split(" of "):
            try:
                others = {key: each for key, each in program.files.items() if key != path}
                return read_source(
                    text, replace(file, name=f"{path} of {file.name}", files=others), file.overrides
                )
            except InputError:
                continue
    return None


def _held(program: Program, file: Source) -> Source | None:
    """A framework's options as a dictionary or a list of `key=value`: those handed over, else the most."""
    found: list[tuple[bool, int, int, Source]] = []
    for order, (is_handed, value, place) in enumerate(_candidates(program)):
        source = Source(settings=tuple(_options(value, place)))
        name = detect(source, file.framework) if len(source.settings) > 1 else None
        if name and framework_named(name).detect(source) > Match.POSSIBLE:
            if title := foreign_to(source):
                raise refusal(file.name, title)
            found.append((is_handed, len(source.settings), order, replace(source, framework=name)))
    if not found:
        return None
    is_handed, _, _, source = max(found)
    if framework_named(source.framework or "").detect(source) < Match.SURE:
        if foreign_calls(call.name for call in program.calls):
            return None
        check_is_ours(source, file)
    own = {(each.key, str(each.value)) for each in source.settings}
    rivals = [
        other.settings[0].place
        for handed, size, _, other in found
        if handed == is_handed
        and 2 * size > len(own)
        and {(s.key, str(s.value)) for s in other.settings} - own
    ]
    first = source.settings[0].place
    note = f"The job is taken to be the options at {first}; what the code does with them is not read."
    why = f"jobs={len(rivals) + 1}: there are others ({first_few(rivals)}); those at {first} are read."
    return replace(source, from_code=True).extended(notes=[note], unmodelled=[why] if rivals else [])


def _candidates(program: Program) -> Iterator[tuple[bool, Any, str]]:
    values = [
        (bool(_TAKES_OPTIONS.fullmatch(call.function)), value, call.place)
        for call in program.calls
        for value in (
            call if call.named("compose", "from_dotlist") else None,
            *call.args,
            *call.kwargs.values(),
        )
    ]
    values += [
        (isinstance(value, dict) and isinstance(value.get(UNPACKED), Call), value, program.name)
        for value in program.variables.values()
    ]
    held = [each for each in values if isinstance(each[1], dict | list | tuple | Call) and each[1]]
    held = [
        each for each in held if not isinstance(each[1], Call) or each[1].named("compose", "from_dotlist")
    ]
    return iter(sorted(held, key=lambda each: not each[0])[:_MAX_CANDIDATES])


def _options(value: Any, place: str) -> list[Setting]:
    if isinstance(value, Call):  # Hydra's `compose`, or `OmegaConf.from_dotlist`
        listed = value.arguments(*(("config_name",) if value.named("compose") else ()), "overrides")
        return _options(listed.get("overrides", []), value.place) + settings_of("", value.assigned, place)
    if isinstance(value, dict):
        base = value.get(UNPACKED)
        if isinstance(base, Call) and base.named("compose", "from_dotlist"):
            own = type(value)(value)
            del own[UNPACKED]
            return _options(base, place) + _options(own, place)
        try:
            return [_unprefixed(each) for each in settings_of("", value, place)]
        except InputError:  # data, and no configuration
            return []
    settings: list[Setting] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str):
            settings += filter(None, [setting_from(item, place)])
        elif isinstance(item, UnknownValue):
            setting = setting_from(item.text, item.place) or Setting(UNPACKED, "", item.place)
            settings.append(replace(setting, unknown=item.describe(setting.key)))
    return settings


def _unprefixed(setting: Setting) -> Setting:
    return replace(setting, key=setting.key.lstrip("+"), prefix="+") if setting.key[:1] == "+" else setting
