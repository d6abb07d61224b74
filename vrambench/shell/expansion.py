"""From a word as written to the arguments that it stands for."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from vrambench.shell import arithmetic, patterns, variables
from vrambench.shell.branching import blurred
from vrambench.shell.fields import Origin, Piece, expand_braces, split_fields
from vrambench.shell.holes import has_hole, only_holes, placeholder_variable
from vrambench.shell.result import Unknown, UnknownKind
from vrambench.shell.state import Shell
from vrambench.shell.syntax import Arithmetic, Parameter, Part, RawWord, Substitution, Text
from vrambench.shell.words import unescape

_REFERENCE = re.compile(r"([A-Za-z_]\w*|[0-9]{1,9}|[@*#])(?:\[(.+)\])?", re.ASCII)
_Item = TypeVar("_Item")


class _Found(NamedTuple):
    """A parameter's values, none if it is unset; `spread` is `@` or `*` where it names a whole list."""

    values: list[str]
    spread: str = ""


def expand_fields(shell: Shell, word: RawWord) -> list[str]:
    """As an argument. Wildcards stay as they are, since no folder is looked at."""
    shell.budget.line = word.line
    first = word.parts[0] if len(word.parts) == 1 else None
    if isinstance(first, Text) and (first.quoted or ("{" not in first.text and first.text[0] != "~")):
        shell.budget.spend(characters=len(first.text))
        return [first.text]
    fields = []
    for parts in expand_braces(shell.budget, word.parts):
        fields += split_fields(shell.budget, _pieces(shell, parts), variables.separators(shell))
    return fields


def expand_text(shell: Shell, word: RawWord) -> str:
    """As the value of an assignment: one string."""
    return "".join(text for text, _ in _pieces(shell, word.parts))


def expand_pattern(shell: Shell, word: RawWord) -> str:
    pieces = _pieces(shell, word.parts)
    shell.budget.spend(sum(len(text) for text, _ in pieces) // 8)
    return "".join(patterns.escape(text) if origin is Origin.QUOTED else text for text, origin in pieces)


def _pieces(shell: Shell, parts: tuple[Part, ...]) -> list[Piece]:
    pieces: list[Piece] = []
    for index, part in enumerate(parts):
        if not isinstance(part, Text):
            with shell.budget.deeper():
                added = _expanded(shell, part)
        elif index == 0 and not part.quoted and part.text[:2] in ("~", "~/"):
            added = [(variables.value_or_hole(shell, "HOME") + part.text[1:], Origin.QUOTED)]
        else:
            added = [(part.text, Origin.QUOTED if part.quoted else Origin.LITERAL)]
        shell.budget.spend(1 + len(added) // 4, characters=sum(len(text) for text, _ in added))
        pieces += added
    return pieces


def _expanded(shell: Shell, part: Part) -> list[Piece]:
    if isinstance(part, Parameter):
        return _parameter(shell, part)
    if isinstance(part, Substitution):
        with shell.within(substitution=shell.substitution or part.source, testing=False):
            text = shell.subshell(lambda: shell.run(part.body), capture=True).rstrip("\n")
    elif isinstance(part, Arithmetic):
        text = str(arithmetic.calculate(shell, expand_text(shell, part.expression)))
    else:
        assert not isinstance(part, Text)
        name = placeholder_variable(part.source)
        unknown = Unknown(UnknownKind.PLACEHOLDER, name, part.source, shell.line)
        return [(shell.env[name] if name and name in shell.env else shell.holes.make(unknown), Origin.QUOTED)]
    return [(text, Origin.QUOTED if part.quoted else Origin.EXPANDED)]


def _parameter(shell: Shell, part: Parameter) -> list[Piece]:
    if part.prefix == "!":
        return _indirect(shell, part)
    found = _find(shell, part)
    if part.operator.endswith(("-", "=", "+", "?")):
        return _default(shell, part, found)
    if not found.values and (found.spread or part.subscript):
        variables.assume_unset(shell, part.name)
    elif not found.spread and not part.subscript and not any(found.values):
        found = _Found([variables.value_or_hole(shell, part.name)])
    if part.prefix == "#":
        unsure = filter(only_holes, found.values) if found.spread else found.values
        length = str(len(found.values if found.spread else "".join(found.values)))
        found = _Found([variables.lookup(shell, part.name).doubt or shell.holes.derived(unsure) or length])
    elif part.operator == ":":
        found = _slice(shell, part, found)
    elif part.operator:
        pattern = expand_pattern(shell, part.operands[0])
        replacement = "".join(expand_text(shell, word) for word in part.operands[1:])
        changed = [_transform(shell, v, part.operator, pattern, replacement) for v in found.values]
        found = _Found(changed, found.spread)
    return _spread(shell, found, part.quoted)


def _find(shell: Shell, part: Parameter) -> _Found:
    if part.name in ("@", "*"):
        return _Found(list(shell.state.arguments), part.name)
    if part.subscript is None:
        value = variables.value_of(shell, part.name)
    elif part.subscript.source in ("@", "*"):
        shell.env_unread.discard(part.name)
        if variables.resolve(shell, part.name) not in shell.state.variables and not part.operator:
            shell.notes.gather("These arrays are never set, and are taken as empty: {}.", part.name)
        return _Found(list(variables.lookup(shell, part.name).elements.values()), part.subscript.source)
    else:
        key = arithmetic.element_key(shell, part.name, expand_text(shell, part.subscript))
        value = arithmetic.element(shell, part.name, key)
        if value is None and part.name not in shell.state.variables and not part.operator:
            value = variables.value_or_hole(shell, part.name)
    return _Found([] if value is None else [value])


def _spread(shell: Shell, found: _Found, quoted: bool) -> list[Piece]:
    origin = Origin.QUOTED if quoted else Origin.EXPANDED
    joint = variables.separators(shell)[:1] if found.spread == "*" else " "
    shell.budget.spend(len(found.values) // 4)
    if not found.spread or (quoted and found.spread == "*"):
        return [(joint.join(found.values), origin)]
    return [piece for value in found.values for piece in ((joint, Origin.BOUNDARY), (value, origin))][1:]


def _default(shell: Shell, part: Parameter, found: _Found) -> list[Piece]:
    """`${x:-y}`, `${x:=y}`, `${x:+y}` and `${x:?}`, with or without the colon."""
    action, operand = part.operator[-1], part.operands[0]
    if action == "?" and not found.spread and not part.subscript:
        found = _Found([variables.insist(shell, part.name)])
    seen = variables.settle(shell, " ".join(found.values))
    present = bool(seen) if part.operator[0] == ":" else bool(found.values)
    if not present:
        variables.assume_unset(shell, part.name)
        if shell.testing and (action == "+" or not operand.parts):
            shell.found_empty.append(part.name)
    if action == "?" or (present and action != "+"):
        return _spread(shell, found, part.quoted)
    if action == "+" and not present:
        return _spread(shell, _Found([], found.spread), part.quoted)
    if action == "=":
        value = expand_text(shell, operand)
        if part.subscript:
            key = arithmetic.element_key(shell, part.name, expand_text(shell, part.subscript))
            arithmetic.set_element(shell, part.name, key, value)
        else:
            variables.assign(shell, part.name, value)
        return _spread(shell, _find(shell, part), part.quoted)
    pieces = _pieces(shell, operand.parts)
    if action == "+" and only_holes(seen):
        hole = shell.holes.derived([seen])
        pieces = [
            (re.sub(r"\S+", lambda word: blurred(word[0], hole), text), origin) for text, origin in pieces
        ]
    if part.quoted and not operand.parts:
        return [("", Origin.QUOTED)]
    return [(text, Origin.EXPANDED if origin is Origin.LITERAL else origin) for text, origin in pieces]


def _slice(shell: Shell, part: Parameter, found: _Found) -> _Found:
    bounds = [arithmetic.calculate(shell, expand_text(shell, word)) for word in part.operands]
    if holes := shell.holes.derived([*map(str, bounds), *([] if found.spread else found.values)]):
        return _Found([holes])
    offset, length = int(bounds[0]), int(bounds[1]) if len(bounds) > 1 else None
    if not found.spread:
        return _Found([str(_sliced("".join(found.values), offset, length))])
    values = [shell.budget.name, *found.values] if part.name in ("@", "*") else found.values
    return _Found(list(_sliced(values, offset, length)), found.spread)


def _indirect(shell: Shell, part: Parameter) -> list[Piece]:
    """`${!name}`, the keys `${!name[@]}`, and the names `${!prefix@}`."""
    if part.subscript and part.subscript.source in ("@", "*"):
        keys = list(variables.lookup(shell, part.name).elements)
        return _spread(shell, _Found(keys, part.subscript.source), part.quoted)
    if part.operator in ("@", "*") and not part.operands[0].parts:
        shell.budget.spend(len(shell.state.variables) // 16)
        names = sorted(n for n, v in shell.state.variables.items() if n.startswith(part.name) and v.elements)
        return _spread(shell, _Found(names, part.operator), part.quoted)
    name = "".join(_find(shell, part).values) or variables.value_or_hole(shell, part.name)
    reference = _REFERENCE.fullmatch(name)
    if not reference:
        return _spread(shell, _Found([shell.holes.derived([name])]), part.quoted)
    subscript = RawWord((Text(reference[2], True),), reference[2], shell.line) if reference[2] else None
    return _parameter(shell, part._replace(name=reference[1], prefix="", subscript=subscript))


def _transform(shell: Shell, value: str, operator: str, pattern: str, replacement: str) -> str:
    shell.budget.spend(characters=len(value))
    if has_hole(pattern):
        return shell.holes.derived([value, pattern])
    if operator[0] in "#%":
        result = patterns.trim(shell.budget, value, operator, pattern)
        result = value if result is None else result
        # The last part of a path is the same whatever comes before it.
        if operator == "##" and pattern.startswith("*") and not pattern.endswith(("*", "?", "]")):
            return result
    elif operator[0] == "/":
        result = patterns.substitute(shell.budget, value, operator, pattern, replacement)
    elif operator == "@":
        result = _at(shell, value, pattern)
    else:
        result = _case(shell, value, operator, pattern)
    return shell.holes.derived([value]) if has_hole(value) and not has_hole(result) else result


def _sliced(items: Sequence[_Item], offset: int, length: int | None) -> Sequence[_Item]:
    start = offset if offset >= 0 else len(items) + offset
    if start < 0:
        return items[:0]
    return items[start : None if length is None else length if length < 0 else start + length]


def _case(shell: Shell, value: str, operator: str, pattern: str) -> str:
    change = str.upper if operator[0] == "^" else str.lower
    head, tail = (value, "") if len(operator) == 2 else (value[:1], value[1:])
    if not pattern:
        return change(head) + tail
    shell.budget.spend(len(head))
    return "".join(change(c) if patterns.matches(shell.budget, pattern, c) else c for c in head) + tail


def _at(shell: Shell, value: str, letter: str) -> str:
    if letter == "Q":
        quoted = shlex.quote(value)
        return quoted if quoted != value else f"'{value}'"
    if letter == "E":
        return unescape(value, shell.budget)
    if letter in ("U", "u", "L"):
        return _case(shell, value, {"U": "^^", "u": "^", "L": ",,"}[letter], "")
    return shell.unknown_output(f"${{…@{letter}}}")
