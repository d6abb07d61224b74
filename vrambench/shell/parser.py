"""Text to statements, by recursive descent over bash's grammar."""

import re

from vrambench.shell import syntax
from vrambench.shell.limits import Budget
from vrambench.shell.result import Notes
from vrambench.shell.syntax import NOTHING, Assignment, Parameter, RawWord, Redirection, Statement, Text
from vrambench.shell.words import BLANKS, PLACEHOLDER, Cursor, read_arithmetic, read_subscript, read_word

_END = r"(?![^\s;&|()<>])"
_TOKEN = re.compile(
    r";;&|;;|;&|&&|\|\||\|&|[;|()\n]|&(?!>)"
    rf"|(?:if|then|elif|else|fi|while|until|do|done|for|select|case|esac|function|[{{}}]|\[\[){_END}"
)
_PREFIX = re.compile(rf"(?:!|time(?: +-p)?){_END}")
_FUNCTION = re.compile(r"([\w:.-]++)[ \t]*+\([ \t]*+\)")
_FUNCTION_NAME = re.compile(r"([\w:.-]++)(?:[ \t]*+\([ \t]*+\))?")
_VARIABLE = re.compile(r"\w+")
_IN = re.compile("in" + _END)
DECLARATIONS = frozenset({"declare", "export", "local", "readonly", "typeset"})
_TARGET = re.compile(r"(?:[A-Za-z_]\w*+)(?=(?:\[[^\n=]{1,200}\])?\+?=)", re.ASCII)
_KEYED_ELEMENT = re.compile(r"\[[^\n=]{1,200}\]\+?=")
_REDIRECTION = re.compile(r"(\d?)(<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())")
_PROCESS = re.compile(r"[<>]\(")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_TEST_END = re.compile(r"\]\](?![^\s;&|)<>])")


def parse(text: str, line: int, budget: Budget, notes: Notes) -> Statement:
    """`line` is the number of the text's first line."""
    return _read_statements(Cursor(text, line, budget, notes, _read_statements), False)


def _read_statements(cursor: Cursor, to_bracket: bool) -> Statement:
    """To the end of the text, or past the `)` that closes a substitution."""
    cursor.budget.spend(10)
    return _block(cursor, cursor.line, ")" if to_bracket else "")[0]


def _next(cursor: Cursor) -> str:
    """The keyword or operator that comes next, else the next character; nothing at the end of the text."""
    cursor.skip_blanks()
    return token[0] if (token := cursor.at(_TOKEN)) else cursor.peek()


def _after_lines(cursor: Cursor) -> str:
    while (token := _next(cursor)) == "\n":
        cursor.skip("\n")
        _here_documents(cursor)
        cursor.skip_empty_lines()
    return token


def _expect(cursor: Cursor, pattern: re.Pattern[str], what: str) -> re.Match[str]:
    _after_lines(cursor)
    if match := cursor.take(pattern):
        return match
    raise cursor.error(f"{what} is missing")


def _block(cursor: Cursor, opened_on: int, *ends: str) -> tuple[Statement, str]:
    """Statements, and which of `ends` closed them."""
    statements: list[Statement] = []
    while (token := _after_lines(cursor)) not in ends:
        if not token:
            raise cursor.error(f"the closing {ends[0]} is missing", opened_on)
        statement, token = _chain(cursor), _next(cursor)
        statements.append(syntax.Subshell(statement, background=True) if token == "&" else statement)
        if token in ("\n", "", *ends):
            continue
        if token == "(":
            raise cursor.error("a ( that is not quoted follows a word")
        if token not in (";", "&"):
            raise cursor.error(
                f"`{token}` is out of place" if cursor.at(_TOKEN) else "a ; or a new line is missing"
            )
        cursor.skip(token)
    cursor.skip(token)
    return statements[0] if len(statements) == 1 else syntax.Block(statements), token


def _chain(cursor: Cursor) -> Statement:
    links = [("", _pipeline(cursor))]
    while (operator := _next(cursor)) in ("&&", "||"):
        cursor.skip(operator)
        links.append((operator, _pipeline(cursor)))
    return links[0][1] if len(links) == 1 else syntax.Chain(links)


def _pipeline(cursor: Cursor) -> Statement:
    negated, stages = False, list[Statement]()
    while True:
        prefixes: list[str] = []
        while (_next if prefixes else _after_lines)(cursor) and (prefix := cursor.take(_PREFIX)):
            prefixes.append(prefix[0])
        negated ^= prefixes.count("!") % 2 == 1 and not stages
        stages.append(NOTHING if prefixes and _next(cursor) in ("\n", "", ";") else _command(cursor))
        if (operator := _next(cursor)) not in ("|", "|&"):
            pipeline = stages[0] if len(stages) == 1 else syntax.Pipeline(stages)
            return syntax.Negation(pipeline) if negated else pipeline
        cursor.skip(operator)


def _command(cursor: Cursor) -> Statement:
    if not _after_lines(cursor):
        raise cursor.error("the text ends where a command should follow")
    line = cursor.line
    body: Statement
    if expression := read_arithmetic(cursor):
        body = syntax.Calculation(expression)
    elif opening := cursor.take(_TOKEN) or cursor.take(_FUNCTION):
        with cursor.budget.deeper():
            if opening.re is _FUNCTION:
                return _function(cursor, opening[1])
            body = _compound(cursor, opening, line)
    else:
        return _simple(cursor)
    redirections = []
    while _next(cursor) and (redirection := _redirection(cursor)):
        redirections.append(redirection)
    return syntax.Redirected(body, redirections) if redirections else body


def _function(cursor: Cursor, name: str) -> Statement:
    if _after_lines(cursor) and not cursor.at(_TOKEN):
        raise cursor.error(f"the body of the function {name} needs braces")
    return syntax.Function(name, _command(cursor))


def _compound(cursor: Cursor, opening: re.Match[str], line: int) -> Statement:
    match keyword := opening[0]:
        case "(":
            return syntax.Subshell(_block(cursor, line, ")")[0])
        case "{":
            return _block(cursor, line, "}")[0]
        case "[[":
            return _conditional(cursor, opening.start())
        case "function":
            return _function(cursor, _expect(cursor, _FUNCTION_NAME, "the function's name")[1])
        case "while" | "until":
            condition = _block(cursor, line, "do")[0]
            condition = syntax.Negation(condition) if keyword == "until" else condition
            return syntax.While(condition, _block(cursor, line, "done")[0], NOTHING)
        case "if":
            branches, clause = [], "if"
            while clause != "fi":
                condition = NOTHING if clause == "else" else _block(cursor, line, "then")[0]
                body, clause = _block(cursor, line, "fi", *(() if clause == "else" else ("elif", "else")))
                branches.append((condition, body))
            return syntax.If(branches)
        case "for" | "select":
            return _for(cursor, line)
        case "case":
            return _case(cursor, line)
    raise cursor.error(f"`{keyword}` is out of place")


def _for(cursor: Cursor, line: int) -> Statement:
    def body() -> Statement:
        if _next(cursor) == ";":
            cursor.skip(";")
        if (opening := _after_lines(cursor)) not in ("do", "{"):
            raise cursor.error("the loop's `do` is missing")
        cursor.skip(opening)
        return _block(cursor, line, "done" if opening == "do" else "}")[0]

    cursor.skip_blanks()
    if cursor.skip("(("):
        header: list[Statement] = []
        for closing in (";", ";", "))"):
            word = read_word(cursor, ";)", quoted=True, pair="()")
            header.append(syntax.Calculation(word) if word.source.strip() else NOTHING)
            cursor.close(closing, line)
        return syntax.Block([header[0], syntax.While(header[1], body(), header[2])])
    name = _expect(cursor, _VARIABLE, "the loop's variable")[0]
    if not (_after_lines(cursor) and cursor.take(_IN)):
        return syntax.For(name, [RawWord((Parameter("@", True),), '"$@"', cursor.line)], body())
    words = []
    while _next(cursor) and (word := read_word(cursor)).source:
        words.append(word)
    return syntax.For(name, words, body())


def _case(cursor: Cursor, line: int) -> Statement:
    cursor.skip_blanks()
    subject, items, ending = read_word(cursor), [], ""
    _expect(cursor, _IN, "the word `in`")
    while ending != "esac" and not (_after_lines(cursor) == "esac" and cursor.skip("esac")):
        cursor.skip("(")
        patterns: list[RawWord] = []
        while not patterns or cursor.skip("|"):
            cursor.skip_blanks()
            patterns.append(read_word(cursor, BLANKS + "\n;|)", pair="()"))
            cursor.skip_blanks()
        if not cursor.skip(")"):
            raise cursor.error("a pattern's ) or the closing esac is missing")
        body, ending = _block(cursor, line, "esac", ";;", ";&", ";;&")
        items.append(syntax.CaseItem(patterns, body, ending))
    return syntax.CaseClause(subject, items)


def _simple(cursor: Cursor) -> Statement:
    start, line = cursor.position, cursor.line
    assignments: list[Assignment] = []
    words: list[RawWord | Assignment] = []
    redirections: list[Redirection] = []
    end, declaring = start, False
    while True:
        if redirection := _redirection(cursor):
            redirections.append(redirection)
        elif (declaring or not words) and (target := cursor.take(_TARGET)):
            (words if declaring else assignments).append(_assignment(cursor, target[0]))
        elif (word := _argument(cursor)).source:
            declaring = declaring or (not words and word.source in DECLARATIONS)
            words.append(word)
        else:
            break
        end = cursor.position
        cursor.skip_blanks()
    if end == start:
        raise cursor.error(f"{cursor.peek()!r} is out of place")
    simple = syntax.Simple(assignments, words, cursor.text[start:end], line)
    return syntax.Redirected(simple, redirections) if redirections else simple


def _conditional(cursor: Cursor, start: int) -> syntax.Conditional:
    line = cursor.line
    words: list[RawWord] = []
    while True:
        cursor.skip_blanks()
        cursor.skip_empty_lines()
        if cursor.take(_TEST_END):
            return syntax.Conditional(words, cursor.since(start), line)
        previous = words[-1].source if words else ""
        if previous in ("=~", "==", "=", "!="):
            word = read_word(cursor, BLANKS + "\n;&)", pair="()")
        elif operator := cursor.take(_TEST_OPERATOR):
            word = RawWord((Text(operator[0], False),), operator[0], line)
        else:
            word = read_word(cursor)
        if not word.source:
            raise cursor.error("the closing ]] is missing", line)
        words.append(word)


def _redirection(cursor: Cursor) -> Redirection | None:
    match = cursor.at(_REDIRECTION)
    if not match or PLACEHOLDER.match(cursor.text, match.end(1)):
        return None
    cursor.position = match.end()
    cursor.skip_blanks()
    redirection = Redirection(match[1], match[2], _argument(cursor))
    if not redirection.target.source:
        raise cursor.error(f"nothing follows {match[2]}")
    if match[2] in ("<<", "<<-"):
        cursor.here_documents.append(redirection)
    return redirection


def _here_documents(cursor: Cursor) -> None:
    """At the start of a line: the texts that the line before has announced."""
    for redirection in cursor.here_documents:
        delimiter = re.sub(r"""['"\\]""", "", redirection.target.source)
        tabs = r"\t*+" if redirection.operator == "<<-" else ""
        cursor.budget.spend(20 + len(delimiter))
        ending = re.compile(f"\n{tabs}{re.escape(delimiter)}[ \t]*+(?=\n|\\Z)")
        start, line = cursor.position, cursor.line
        end = ending.search(cursor.text, start - 1)
        text = cursor.text[start : end.start() + 1 if end else None]
        cursor.position = min(end.end() + 1, len(cursor.text)) if end else len(cursor.text)
        if tabs:
            cursor.budget.spend(text.count("\n"))
            text = re.sub(r"(?m)^\t+", "", text)
        if delimiter == redirection.target.source:
            redirection.target = read_word(cursor.over(text, line), "", quoted=True)
        else:
            redirection.target = RawWord((Text(text, True),), text, line)
    cursor.here_documents.clear()


def _argument(cursor: Cursor) -> RawWord:
    start = cursor.position
    if not cursor.take(_PROCESS):
        return read_word(cursor)
    line = cursor.line
    with cursor.budget.deeper():
        body = cursor.read_statements(cursor, True)
    return RawWord((syntax.Substitution(body, cursor.since(start), True),), cursor.since(start), line)


def _assignment(cursor: Cursor, name: str) -> Assignment:
    subscript = read_subscript(cursor)
    append = cursor.skip("+")
    cursor.close("=", cursor.line)
    if name and cursor.skip("("):
        return Assignment(name, subscript, append, _elements(cursor))
    return Assignment(name, subscript, append, read_word(cursor))


def _elements(cursor: Cursor) -> list[Assignment]:
    line = cursor.line
    elements = []
    while True:
        cursor.skip_blanks()
        if cursor.skip("\n"):
            cursor.skip_empty_lines()
        elif cursor.at(_KEYED_ELEMENT):
            elements.append(_assignment(cursor, ""))
        elif (word := read_word(cursor)).source:
            elements.append(Assignment("", None, False, word))
        else:
            cursor.close(")", line)
            return elements
