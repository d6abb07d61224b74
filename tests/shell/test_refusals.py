import itertools
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.refusals import LARGE, RUNAWAY
from vrambench.errors import InputError
from vrambench.shell import evaluate_script, limits, unwrap


@pytest.mark.parametrize("name", RUNAWAY)
def test_a_runaway_script_is_refused(name, monkeypatch):
    # The benchmark runs these at the full budget.
    monkeypatch.setattr(limits, "MAX_STEPS", 20_000)
    with pytest.raises(InputError, match=r"^train\.sh.*(larger than|without bound|too deeply)"):
        evaluate_script(RUNAWAY[name](), "train.sh")


@pytest.mark.parametrize("name", LARGE)
def test_a_large_script_with_little_to_do_is_read(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CPU_SECONDS", 60)
    assert evaluate_script(LARGE[name](), "train.sh").commands[-1].words[-1].text == "a=1"


def test_a_sweep_is_within_the_budget():
    options = " ".join(f"a.k{index}=$n" for index in range(60))
    script = f"for n in {{1..100}}; do python -m x {options}; done"
    assert len(evaluate_script(script, "train.sh").commands) == 100


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("a\nb 'c\nd", "line 2.*closing '"),
        ('a\n\nb "c', 'line 3.*closing "'),
        ("a\nB=(1\n2", r"line 2.*closing \)"),
        ("a\nb $(c\n", r"line 2.*closing \)"),
        ("a\nif b; then\n c\n", "line [23].*fi"),
        ("a\nfor b in c; do\n d\n", "line [23].*done"),
        ("a\nb\nfi", "line 3.*`fi` is out of place"),
        ("a\nb c=(1,2)", r"line 2.*\( that is not quoted"),
        ("a\nb ;; c", "line 2.*`;;` is out of place"),
        ("a\nb &&", "line 2.*ends where a command"),
        ("a\nf() b", "line 2.*needs braces"),
        ("a\nb >", "line 2.*nothing follows >"),
    ],
)
def test_invalid_bash_is_reported_with_its_line(script, message):
    with pytest.raises(InputError, match=message):
        evaluate_script(script, "train.sh")


VOCABULARY = r"""
if then else elif fi for in do done while case esac ; ;; & && || | ( ) { } [ ] [[ ]] (( )) $( $(( ${ ` ' "
\ < > << <<< = += a a= A=( f() f 1 -1 $a $@ $1 ${a ${A[ ${# ${! :- : # % / * @ ! + , .. =~ -z -f -eq é <p>
$? -A -n eval read local declare export unset shift set getopts break return exit printf echo seq expr tr
bash -c srun -m
"""
tokens = st.tuples(st.sampled_from(VOCABULARY.split()), st.sampled_from(["", " ", " ", "\n"])).map("".join)


@settings(max_examples=400)
@given(st.lists(tokens, max_size=14).map("".join))
def test_any_text_gives_commands_or_an_input_error(script):
    with suppress(InputError):
        for command in evaluate_script(script, "train.sh").commands:
            assert unwrap(command).words


def test_one_pause_is_forgiven_and_steady_slowness_is_not(monkeypatch):
    script = "for n in {1..300}; do x=$n; done; run a=$x"
    paused = itertools.chain([0, 0], itertools.repeat(5))
    monkeypatch.setattr(limits.time, "thread_time", paused.__next__)
    assert evaluate_script(script, "train.sh").commands[-1].words[-1].text == "a=300"
    monkeypatch.setattr(limits.time, "thread_time", itertools.count(0, 0.6).__next__)
    with pytest.raises(InputError, match="without bound"):
        evaluate_script(script, "train.sh")
