"""The evaluator against Python itself, on code written here, and its limits."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vrambench.config.python import UnknownValue, call_settings, evaluate_python, unknown_in
from vrambench.config.settings import Source
from vrambench.errors import InputError
from vrambench.shell import Word


def program(text, *flags, **file):
    return evaluate_python(text, Source(name="t.py", arguments=tuple(Word(f, 0) for f in flags), **file))


def value(text, *flags, **file):
    return program(text, *flags, **file).variables["x"]


def run(text):
    variables = {"__name__": "__main__"}
    exec(text, variables)
    return variables["x"]


@pytest.mark.parametrize(
    "text",
    [
        "a, (b, *c) = 1, [2, 3, 4]\nx = a + b * c[-1] ** 2 // 3, c[:1]",
        "n = 1.5\nx = f'Qwen2.5-{n}B {n:.2f} {n!r}', '%dk' % 4, '{}-{k}'.format(1, k=2)",
        "d = {'a': 1}\ne = {**d, 'b': 2} | {'c': 3}\ne.update(a=5)\ndel e['b']\nx = e, d.get('z', 7)",
        "x = [n * m for n in range(4) if n % 2 for m in (1, 2)], {k: 1 for k in 'ab'}",
        "def f(a, b=2, *c, d=4, **e):\n    return a + b + d + len(c) + len(e)\nx = f(1), f(1, 1, 1, z=0)",
        "x = 0\ndef f():\n    global x\n    x += 2\nif __name__ == '__main__':\n    f()",
        "x = 0\nfor n in [1, 2, 3, 4]:\n    if n == 2: continue\n    if n == 4: break\n    x += n",
        "x = 1\nwhile x < 100:\n    x *= 2",
        "try:\n    raise ValueError\nexcept ValueError:\n    x = 1\nelse:\n    x = 2",
        "match 'b':\n    case 'a': x = 1\n    case 'b' | 'c': x = 2\n    case _: x = 3",
        "import math, os\nx = math.ceil(7 / 2), os.path.join('a', 'b'), max(1, 2), None or 3",
        "from dataclasses import dataclass, field, asdict, replace\n@dataclass\nclass A:\n    n: int = 1\n"
        "    m: list = field(default_factory=lambda: [1])\n    def __post_init__(self): self.n *= 2\n"
        "    @property\n    def twice(self): return 2 * self.n\nx = A(3).twice, asdict(A())",
        "class A:\n    k = 1\n    def __init__(self, n): self.n = n\nclass B(A):\n"
        "    def __init__(self): super().__init__(self.k + 1)\nx = B().n, getattr(B(), 'other', 5)",
        "from functools import partial\nimport copy\na = {'k': [1]}\nb = copy.deepcopy(a)\nb['k'].append(2)\n"
        "x = a, partial(lambda p, q: p - q, 5)(q=1)",
    ],
)
def test_it_computes_what_python_does(text):
    assert value(text) == run(text)


ATOMS = st.sampled_from(["0", "1", "7", "-3", "2.5", "'a'", "''", "None", "True", "[1, 2]", "u"])
OPERATORS = st.sampled_from(["+", "-", "*", "//", "%", "/", "<", "==", "and", "or", "in", "if u else"])
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, OPERATORS, inner)
        | st.builds("{}({})".format, st.sampled_from(["not ", "len", "int", "bool", "abs", "str"]), inner)
    ).map("({})".format),
    max_leaves=6,
)
STATEMENTS = st.recursive(
    st.sampled_from(["x['a'] = 1", "x['a'] += 1", "x['b'] = x['a']", "x = dict(x)", "x.pop('b', 0)", "pass"]),
    lambda inner: st.builds(
        lambda head, body, other: f"{head}:\n " + body.replace("\n", "\n ") + f"\n{other}",
        st.sampled_from(["if u", "if not u", "if x['a']", "for _ in range(u)", "for _ in range(2)"]),
        inner,
        inner,
    ),
    max_leaves=5,
)


@settings(max_examples=100)
@given(EXPRESSIONS)
def test_a_known_value_is_right_whatever_the_unknown_is(expression):
    found = value(f"x = {expression}")
    for u in (0, 2):
        try:
            right = run(f"u = {u}\nx = {expression}")
        except (TypeError, ValueError, ArithmeticError):
            continue
        assert unknown_in(found) or found == right


@settings(max_examples=100)
@given(STATEMENTS)
def test_a_known_item_is_right_on_either_side_of_a_test(block):
    text = f"x = {{'a': 0}}\n{block}"
    found = value(text)
    for u in (0, 1, 3):
        right = run(f"u = {u}\n{text}")
        assert right.keys() <= found.keys()
        assert all(isinstance(item, UnknownValue) or right.get(key) == item for key, item in found.items())


PIECES = [
    *"x=()[]{}:,.*1f!%@\n\t",
    "**",
    "'a'",
    "if",
    "else",
    "for",
    "in",
    "def",
    "class",
    "lambda",
    "import",
]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map(" ".join))
def test_any_text_is_read_or_refused(text):
    try:
        assert program(text).name == "t.py"
    except InputError as error:
        assert "t.py" in str(error)


@pytest.mark.parametrize(
    "text",
    [
        "x = 9 ** 9 ** 9",
        "x = 1 << 10 ** 9",
        "x = 'a' * 10 ** 12",
        "x = [0] * 10 ** 12",
        "x = f'{1:>9999999999}'",
        "x = '%9999999999d' % 1",
        "x = '{0.__class__}'.format(1)",
        "x = list(range(10 ** 12))",
        "x = [1]\nfor _ in range(80): x = [x, x]\nx = str(x)",
        "x = 'ab'\nfor _ in range(80): x += x",
        "x = 0\nwhile True: x += 1",
        "def f(n): return f(n) + f(n) + f(n)\nx = f(1)",
        "x = 0\nfor a in range(150):\n for b in range(150):\n  for c in range(150): x += 1",
        "x = ().__class__.__bases__",
        "x = eval('1')",
    ],
)
def test_what_is_huge_or_endless_is_unknown(text):
    assert unknown_in(value(text))


def test_a_runaway_setup_is_refused(monkeypatch):
    monkeypatch.setattr("vrambench.shell.limits.MAX_STEPS", 5000)
    loops = "".join(f"{' ' * n}for a{n} in range(8):\n" for n in range(20))
    with pytest.raises(InputError, match=r"t\.py, line \d+: the code is too long"):
        program(loops + " " * 20 + "GRPOConfig()")


def test_nothing_is_run(tmp_path):
    mark = tmp_path / "mark"
    (tmp_path / "helper.py").write_text(f"open({str(mark)!r}, 'w').write('x')\nN = 3")
    text = f"import os, helper\nos.system('touch {mark}')\nexec('os.mkdir(\"{mark}\")')\nx = helper.N"
    assert value(text, folder=tmp_path) == 3
    assert not mark.exists()


def test_a_library_s_calls_are_recorded_with_their_lines():
    text = "import trl as t\nc = t.GRPOConfig(\n a=1,\n b=f(),\n **{'c': {'d': 2}})\nc.a = 3"
    found = {each.key: each for each in call_settings(program(text).find("trl.GRPOConfig")[0])}
    assert [(each.value, each.place) for each in (found["a"], found["c.d"])] == [
        (3, "t.py, line 6"),
        (2, "t.py, line 5"),
    ]
    assert "`f()` (t.py, line 4)" in found["b"].unknown and "b=VALUE" in found["b"].unknown


PARSER = """import argparse
p = argparse.ArgumentParser()
p.add_argument('-n', '--num-samples', type=int, default='4')
p.add_argument('--lora', action='store_true')
p.add_argument('--fast', action=argparse.BooleanOptionalAction, default=True)
g = p.add_argument_group('more')
g.add_argument('--targets', nargs='+', dest='names')
g.add_argument('--rate', type=float)
p.set_defaults(rate=0.5)
x = vars(p.parse_args({}))
"""
FLAGS = ["-n 2", "--num-samples=8", "--num 3", "--lora", "--no-fast", "--targets q v", "--rate 1e-3"]


@settings(max_examples=30)
@given(st.lists(st.sampled_from(FLAGS), max_size=4))
def test_flags_are_taken_as_argparse_takes_them(flags):
    words = " ".join(flags).split()
    assert value(PARSER.format(""), *words) == run(PARSER.format(words))


def test_a_flag_that_the_script_lacks_is_refused():
    with pytest.raises(InputError, match=r"takes no --batch; its flags are -n, --num-samples"):
        program(PARSER.format(""), "--batch", "2")
    assert value(PARSER.format("").replace("x =", "add_more(p)\nx ="), "--batch", "2")["batch"] == 2


def test_the_environment_is_the_given_one():
    text = "import os\nx = int(os.environ.get('A', 1)), os.getenv('B'), os.environ['C']"
    first, second, third = value(text, environment={"A": "5"})
    assert (first, second) == (5, None)
    assert "--env C=VALUE" in third.describe("key")


@pytest.mark.parametrize(
    "text",
    [
        "    a = 2\n    x = a * 2",
        ">>> a = 2\n>>> a\n2\n>>> x = (a *\n...      2)",
        "In [1]: a = 2\n\nIn [2]: x = (a\n   ...: * 2)",
        "%%time\n!pip install x \\\n  y\nif True:\n    %pip list\n    x = (9\n% 5)",
        "Here is my code:\nx = max(4, 1)\nIt runs out of memory.",
        'x = 4\nprint(f"{d["key"]}")',
    ],
)
def test_a_pasted_cell_is_read(text):
    assert evaluate_python(text, Source(name="the text")).variables["x"] == 4


def test_a_cell_that_is_no_python_leaves_its_variables_unknown():
    def notebook(*cells):
        return json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]})

    assert isinstance(value(notebook("x = 1", "x = (")), UnknownValue)
    with pytest.raises(InputError, match="cell 2, line 2: not valid Python"):
        program(notebook("x = 1", "\nGRPOConfig(a=="))
