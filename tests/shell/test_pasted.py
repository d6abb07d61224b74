import pytest

from vrambench.shell import UnknownKind, evaluate_script, unwrap

LAUNCH = ["python", "-m", "x", "a.b=1", "a.c=2"]


def texts(script):
    return [[word.text for word in command.words] for command in evaluate_script(script, "paste").commands]


@pytest.mark.parametrize(
    "script",
    [
        "python -m x \\\r\n a.b=1 \\\r\n a.c=2\r\n",
        "\ufeffpython -m x a.b=1 a.c=2 \\",
        "python -m x \\\n\u00a0\u00a0a.b=1\u00a0a.c=2",
        "\x1b[32m+ python\x1b[0m -m x \u200ba.b=1 a.c=2",
        "$ python -m x \\\n> a.b=1 \\\n> a.c=2",
        "(verl) me@node-1:~/verl$ python -m x a.b=1 \\\n a.c=2\nTraceback (most recent call last):",
        "[root@gpu verl]# python -m x a.b=1 a.c=2",
        "+ python -m x a.b=1 a.c=2\n(TaskRunner pid=1) it's running",
        "starting (now\n++ N=1\n+ python -m x a.b=1\n  a.c=2\ndone",
    ],
)
def test_pasted_forms_give_the_command(script):
    assert texts(script) == [LAUNCH]


@pytest.mark.parametrize(
    "gap", [" \\ # it's why\n", " \\  \n", "\\ \n", " \\# why\n", " \\\n # a.d=3 \\\n", " \\\n\n"]
)
def test_a_broken_continuation_is_read_as_meant_and_noted(gap):
    script = f"python -m x a.b=1{gap}  a.c=2"
    assert texts(script) == [LAUNCH]
    (note,) = evaluate_script(script, "paste").notes
    assert "after a backslash (line 1)" in note


def test_a_stray_backslash_does_not_swallow_the_next_command():
    assert texts("a 1 \\\n\nb\nc \\\n# why\nd") == [["a", "1"], ["b"], ["c"], ["d"]]


def test_a_script_shown_with_cat_is_read():
    assert texts("$ cat t.sh\nN=1\npython -m x a.b=$N a.c=2")[-1] == LAUNCH


def test_lines_of_settings_are_one_command():
    (command,) = evaluate_script("N=2\na.b=1\n+a.c='[1, 2]' \\\n  a.d=$N\n\n# why\n++e=3", "paste").commands
    words = [(word.text, word.line) for word in command.words]
    assert words == [("a.b=1", 2), ("+a.c=[1, 2]", 3), ("a.d=2", 4), ("++e=3", 7)]


def test_placeholders_are_not_redirections():
    script = "run <a> k=<path/to/m>/Q l=[<b>,<c>] '<think> x' <in >out"
    (command,) = evaluate_script(script, "paste", {"a": "1"}).commands
    words = [(word.text, len(word.unknown)) for word in command.words[1:]]
    assert words == [("1", 0), ("k=/Q", 1), ("l=[,]", 2), ("<think> x", 0)]


def test_a_published_command(shared):
    script = evaluate_script((shared / "inputs" / "rloo_long_context.sh").read_text(), "rloo.sh")
    (command,) = map(unwrap, script.commands)
    assert [word.line for word in command.words] == [1, 1, 1, *range(2, 43)]
    assert {unknown.kind for word in command.words for unknown in word.unknown} == {UnknownKind.PLACEHOLDER}
    assert command.words[-1].text == "trainer.total_epochs=100"
