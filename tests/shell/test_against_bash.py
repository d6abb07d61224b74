import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.shell import evaluate_script

SCRIPTS = Path(__file__).with_name("agreements.txt").read_text(encoding="utf-8").split("\n\n")[1:]
SETUP = "a=' x  y'; b=Qwen/7B.x; e=; n=3; m=-5; A=(p 'q r' ''); Z=(); set -- s 't u'\n"


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_written_scripts(agree, script):
    agree(script, ["one", "two words", "three"])


def joined(template, *parts):
    return st.tuples(*parts).map(lambda values: template % values)


def one_of(words):
    return st.sampled_from(words.split())


expansions = st.recursive(
    one_of("$a ${b} $e $n $2 ${A[1]} ${#b} ${b:2:3} ${b^^} $((n*2))")
    | joined("${b%s%s}", one_of("# ## % %% / //"), one_of("*. .* [A-Z] ? *e* 7B x")),
    lambda inner: (
        joined("${%s%s%s}", one_of("a e u"), one_of(":- - :+ +"), inner | joined('"%s"', inner))
        | joined("$(echo %s)", inner)
    ),
    max_leaves=4,
)
pieces = (
    joined("%s''", expansions)
    | joined("%s-", expansions)
    | joined('"%s"', expansions)
    | one_of("""k= [1,2] "" {c,d}. "$@" "${A[@]}" "${Z[@]}" ${A[*]} ${a} ${e}""")
    | st.sampled_from(["'a b'", "\\ ."])
)
words = st.lists(pieces, min_size=1, max_size=4).map("".join)


@given(st.lists(words, min_size=1, max_size=12))
def test_generated_words(agree, generated):
    agree(SETUP + "\n".join(f"show {word}" for word in generated))


expressions = st.recursive(
    one_of("n m $n 0 1 7 4096 0x10"),
    lambda inner: (
        joined("%s %s %s", inner, one_of("+ - * < <= == != & | ^ && ||"), inner)
        | joined("(%s %s)", inner, one_of("/3 %4 /m %m <<5 >>1 **2"))
        | joined("%s(%s)", one_of("- ! ~ +"), inner)
        | joined("(%s ? %s : %s)", inner, inner, inner)
    ),
    max_leaves=12,
)


@given(st.lists(expressions, min_size=1, max_size=8))
def test_generated_arithmetic(agree, generated):
    agree(SETUP + "show " + " ".join(f"$(( {expression} ))" for expression in generated))


globs = st.lists(
    one_of("a b . * ? [ab] [!a] [a-b] [[:alpha:]] '*' @(a|ab) *(b) +(ab) []a]"), min_size=1, max_size=3
)
regular = st.lists(one_of("a b . a* [^a]+ b? (a|ab) [[:punct:]] a{2} b{1,2} '.'"), min_size=1, max_size=3)
matching = joined('show "${v%s%s}"', one_of("# ## % %% //"), globs.map("".join)) | st.one_of(
    joined("[[ $v == %s ]]; show $?", globs.map("".join)),
    joined(
        '[[ $v =~ %s%s ]]; show $? "${BASH_REMATCH[0]:-}"', st.sampled_from(["", "^"]), regular.map("".join)
    ),
)


@given(st.text("ab.*", min_size=1, max_size=6), st.lists(matching, min_size=1, max_size=10))
def test_generated_patterns(agree, text, lines):
    agree(f"v='{text}'\n" + "\n".join(lines))


def programs(tests):
    def compound(inner):
        flat = inner.filter(lambda text: "f()" not in text)
        return st.one_of(
            joined("%s%s%s", inner, st.sampled_from(["; ", "\n", " && ", " ||\n"]), inner),
            joined("if %s; then %s; fi", tests, inner),
            joined("if %s\nthen %s\nelif %s; then %s\nelse %s\nfi", tests, inner, tests, inner, inner),
            joined("{ %s && { %s; }; }", tests, inner),
            joined("for i in 1 2; do %s; %s && %s; %s; done", inner, tests, one_of("break continue"), inner),
            joined("case $n in 3|4) %s;; *) %s\nesac", inner, inner),
            joined("( %s )", inner),
            joined("{ f() { local m=1; %s && return 0; %s; }; f; }", tests, flat),
        )

    leaves = st.sampled_from(["n=$((n+1))", "n=3", "m=$n", "b=$b$n", "A+=(k=$n)", "show $n $m", "false"])
    return st.recursive(leaves, compound, max_leaves=10)


@given(programs(st.sampled_from(["true", "! true", "[ $n -gt 3 ]", "[[ $b == *3 ]]", "((n % 2))"])))
def test_generated_control_flow(agree, program):
    agree(f'{SETUP}{program}\nshow $? $n $m $b "${{A[@]}}"')


@given(programs(st.sampled_from(["probe 1", "! probe 2", "[ $n -gt 3 ]"])))
def test_a_value_called_known_is_right_whatever_a_probe_answers(bash, program):
    # `show` is a function that succeeds in bash, and a program of unknown status to the evaluator.
    script = f'{SETUP}{program}\nshow "$n" "$m" "$b" "${{A[3]:-}}" "${{#A[@]}}"'
    ours = evaluate_script(script, "train.sh").commands[-1].words[1:]
    outcomes = "".join(f"(probe() {{ (({bits} & $1)); }}\n{script} end)\n" for bits in range(4))
    calls = [call.split("\0")[:-1] for call in bash(outcomes).stdout.split("\1\0")]
    finals = [call[:-1] for call in calls if call[-1:] == ["end"]]
    assert len(finals) == 4
    for real in finals:
        assert all(word.unknown or word.text == text for word, text in zip(ours, real, strict=True))


characters = st.characters(codec="utf-8", max_codepoint=0xFFFF, exclude_characters="<\r\x1b\ufeff\u200b")


@given(st.lists(st.text(characters), max_size=5))
def test_quoting_round_trips(texts):
    (command,) = evaluate_script(shlex.join(["show", *texts]), "train.sh").commands
    assert [word.text for word in command.words[1:]] == texts


def test_the_trace_of_a_script_reads_as_the_script_does(bash):
    script = """python3() { echo "it's (output"; }
    set -x; N=$(echo 4); ARGS=(a.n=$N 'a.l=["x","y"]' "a.q=it's" $'a.t=1\\n2'); [ $N = 4 ] && [[ $N == 4 ]]
    for i in 1; do case $i in 1) export V=1;; esac; done
    python3 -m verl.trainer.main_ppo "${ARGS[@]}" >&2"""
    commands = evaluate_script(bash(script).stderr, "log").commands
    launch = next(command for command in commands if command.words[0].text == "python3")
    assert [word.text for word in launch.words[3:]] == ["a.n=4", 'a.l=["x","y"]', "a.q=it's", "a.t=1\n2"]
    assert launch.environment["V"].text == "1"
