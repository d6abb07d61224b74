"""Text to statements: tree-sitter-bash parses the outline, and the labels are exchanged for their words."""

from collections.abc import Sequence
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from vrambench.shell import syntax
from vrambench.shell.cursor import Cursor, ShellSyntaxError
from vrambench.shell.limits import Budget
from vrambench.shell.notes import Notes
from vrambench.shell.outline import Outline
from vrambench.shell.syntax import NOTHING, RawWord, Statement

_PAIRS = {"if": "fi", "do": "done", "case": "esac", "{": "}", "(": ")"}


def parse(text: str, line: int, budget: Budget, notes: Notes) -> Statement:
    """`line` is the number of the text's first line."""
    return _read_statements(Cursor(text, line, budget, notes, _read_statements), False)


@cache
def _language() -> Language:
    return Language(tree_sitter_bash.language())


def _read_statements(cursor: Cursor, to_bracket: bool) -> Statement:
    outline = Outline(cursor)
    outline.read(to_bracket)
    cursor.budget.spend(10)
    root = Parser(_language()).parse(outline.text().encode()).root_node
    if root.has_error:
        raise _syntax_error(outline, root)
    return _block(outline, root.children)


def _syntax_error(outline: Outline, node: Node) -> ShellSyntaxError:
    while not node.is_error and (faulty := [child for child in node.children if child.has_error]):
        node = faulty[0]
    unclosed = next((child for child in reversed(node.children) if child.type in _PAIRS), None)
    if node.is_missing and node.parent and node.type in _PAIRS.values():
        node, cause = node.parent, f"the `{node.type}` that closes this is missing"
    elif unclosed is not None:
        node, cause = (
            unclosed,
            f"this `{unclosed.type}` is incomplete, or lacks its `{_PAIRS[unclosed.type]}`",
        )
    else:
        cause = "a keyword, bracket or operator is missing or out of place"
    lines = [line for start, line in outline.lines_by_start.items() if start <= node.start_byte]
    return outline.cursor.error(cause, lines[-1] if lines else None)


def _block(outline: Outline, nodes: Sequence[Node]) -> Statement:
    statements: list[Statement] = []
    for node in nodes:
        if node.is_named:
            statements.append(_statement(outline, node))
        elif node.type == "&":
            statements[-1] = syntax.Subshell(statements[-1], background=True)
    return statements[0] if len(statements) == 1 else syntax.Block(statements)


def _statement(outline: Outline, node: Node) -> Statement:
    budget = outline.cursor.budget
    budget.line = outline.lines_by_start.get(node.start_byte, budget.line)
    with budget.deeper():
        if node.type in ("list", "pipeline"):
            return _chain(outline, node)
        return _negated(outline, node, _command(outline, node))


def _negated(outline: Outline, first: Node, statement: Statement) -> Statement:
    return syntax.Negation(statement) if first.start_byte in outline.negated_starts else statement


def _chain(outline: Outline, node: Node) -> Statement:
    """Regrouped from the operators, so that the tree's depth and its own grouping do not matter."""
    pipelines: list[tuple[str, list[Node]]] = [("", [])]
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if node.type in ("list", "pipeline"):
            waiting += reversed(node.children)
        elif node.type in ("&&", "||"):
            pipelines.append((node.type, []))
        elif node.is_named:
            pipelines[-1][1].append(node)
    links = []
    for operator, nodes in pipelines:
        stages = [_command(outline, stage) for stage in nodes]
        pipeline = stages[0] if len(stages) == 1 else syntax.Pipeline(stages)
        links.append((operator, _negated(outline, nodes[0], pipeline)))
    return links[0][1] if len(links) == 1 else syntax.Chain(links)


def _command(outline: Outline, node: Node) -> Statement:
    if node.type == "command":
        label = (node.text or b"").decode()
        if not label.startswith("s") or not label[1:].isdigit():
            cause = f"`{label.split()[0]}` is out of place"
            raise outline.cursor.error(cause, outline.lines_by_start.get(node.start_byte))
        return outline.statements[int(label[1:])]
    if node.type == "function_definition":
        name = _words(outline, node.children[0])[0].source
        return syntax.Function(name, _statement(outline, node.children[-1]))
    body = _compound(outline, node)
    redirections = outline.redirections_by_end.get(node.end_byte)
    return syntax.Redirected(body, redirections) if redirections else body


def _compound(outline: Outline, node: Node) -> Statement:
    children = node.children
    match node.type:
        case "if_statement":
            return _if(outline, children)
        case "while_statement":
            condition = _block(outline, children[:-1])
            condition = syntax.Negation(condition) if children[0].type == "until" else condition
            return syntax.While(condition, _block(outline, children[-1].children), NOTHING)
        case "for_statement":
            return _for(_words(outline, children[1]), _block(outline, children[-1].children))
        case "case_statement":
            items = [_case_item(outline, item.children) for item in children if item.type == "case_item"]
            return syntax.Case(_words(outline, children[1])[0], items)
        case "subshell":
            return syntax.Subshell(_block(outline, children))
        case "compound_statement":
            return _block(outline, children)
    raise outline.cursor.error("a keyword or bracket is out of place", outline.cursor.budget.line)


def _words(outline: Outline, node: Node) -> list[RawWord]:
    label = (node.text or b"").decode()
    if not label.startswith("w") or not label[1:].isdigit():
        raise outline.cursor.error("a bracket is out of place", outline.lines_by_start.get(node.start_byte))
    return outline.words[int(label[1:])]


def _if(outline: Outline, children: list[Node]) -> Statement:
    clauses = [[child for child in children if not child.type.endswith("_clause")]]
    clauses += [child.children for child in children if child.type.endswith("_clause")]
    branches = []
    for clause in clauses:
        then = next((index for index, child in enumerate(clause) if child.type == "then"), 0)
        branches.append((_block(outline, clause[:then]), _block(outline, clause[then:])))
    return syntax.If(branches)


def _for(header: list[RawWord], body: Statement) -> Statement:
    if header[0].source:
        return syntax.For(header[0].source, header[1:], body)
    start, condition, step = (
        syntax.Calculation(word) if word.source.strip() else NOTHING for word in header[1:]
    )
    return syntax.Block([start, syntax.While(condition, body, step)])


def _case_item(outline: Outline, children: list[Node]) -> syntax.CaseItem:
    return syntax.CaseItem(_words(outline, children[0]), _block(outline, children[1:]), children[-1].type)
