"""How long the shell reader takes to refuse runaway scripts, to read large ones, and to read a typical one.

Run as `python benchmarks/refusals.py`. Exits with 1 if any takes two seconds or ends the wrong way.
"""

import subprocess
import sys
import time
from collections.abc import Callable

from vrambench.errors import InputError
from vrambench.shell import evaluate_script

LIMIT_SECONDS = 2.0
LARGE_BYTES = 9_000_000


def filled(unit: str, before: str = "", after: str = "") -> Callable[[], str]:
    return lambda: before + unit * (LARGE_BYTES // len(unit)) + after


RUNAWAY: dict[str, Callable[[], str]] = {
    "over 10 MB": lambda: "#" * 10_000_001,
    "9 MB of commands": filled("echo a b c\n"),
    "9 MB of arguments": filled("a.b=1 \\\n", "python -m x "),
    "9 MB of assignments": filled("a=1\n"),
    "9 MB of trace": filled("+ a=1\n"),
    "9 MB of prompts": filled("$ a\n"),
    "9 MB of quotes": filled("''"),
    "9 MB of continuations": filled("\\\n"),
    "9 MB of brackets": filled("("),
    "9 MB of braces": filled("{", "echo "),
    "9 MB to split": filled("a ", "v='", "'; echo $v"),
    "nested substitutions": lambda: "echo " + "$(" * 5000 + ")" * 5000,
    "nested defaults": lambda: "echo " + "${a:-" * 5000 + "}" * 5000,
    "nested branches": lambda: "if a; then " * 500 + "b" + "; fi" * 500,
    "nested subshells": lambda: "( " * 2000 + "a" + " )" * 2000,
    "nested arithmetic": lambda: "echo $((" + "(" * 2000 + "1" + ")" * 2000 + "))",
    "endless loop": lambda: "while true; do a=1; done",
    "long loop": lambda: "for ((i = 0; i < 10**12; i++)); do run $i; done",
    "recursion": lambda: "f() { f; }; f",
    "recursion through a pipe": lambda: "f() { f | f; }; f",
    "recursion through eval": lambda: "a='eval $a'; eval $a",
    "recursion through a variable": lambda: "a=a+1; echo $((a))",
    "doubling calls": lambda: "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(25)) + "f25",
    "doubling paths": lambda: "a && b || " * 30 + "c",
    "doubling string": lambda: "a=xx\n" + "a=$a$a\n" * 60,
    "doubling array": lambda: "a=(x)\n" + 'a+=("${a[@]}")\n' * 60,
    "doubling unknown": lambda: "a=$(x)\n" + "a=$a$a\n" * 60,
    "squaring replacement": lambda: "a=xxxx\n" + "a=${a//x/$a}\n" * 10,
    "wide join": lambda: "a=xx\n" + "a=$a$a\n" * 20 + "echo " + "$a" * 5000,
    "brace product": lambda: "echo " + "{a,b}" * 40,
    "brace range": lambda: "echo {1..999999999999}",
    "seq": lambda: "echo $(seq 999999999999)",
    "long match": lambda: "a=xx\n" + "a=$a$a\n" * 18 + "[[ $a == *x*x*y ]]",
    "counted repeats": lambda: "[[ a =~ ((a{999}){999}){999} ]]",
}
LARGE: dict[str, Callable[[], str]] = {
    "9 MB of comments": filled("# a comment\n", after="run a=1"),
    "backtracking expression": lambda: "[[ " + "a" * 60 + "! =~ ^(a|aa)+$ ]] || run a=1",
    "9 MB of empty lines": filled("\n", after="run a=1"),
    "9 MB here-document": filled("some data\n", "cat > data <<EOF\n", "EOF\nrun a=1"),
    "9 MB of log around a trace": filled("step 1 loss 0.5\n", "+ set -x\n", "+ run a=1"),
}
TYPICAL = (
    "".join(f"V{n}=${{V{n}:-{n}}}\n" for n in range(40))
    + "DEVICE=$(probe && echo npu || echo gpu)\ncase $DEVICE in gpu) N=$((V8 * 2));; *) N=1;; esac\nARGS=(\n"
    + "".join(f"  a.b.k{n}=${{V{n % 40}}}\n" for n in range(80))
    + ')\npython3 -m verl.trainer.main_ppo "${ARGS[@]}" "$@"\n'
)


def timed(text: str) -> tuple[float, bool]:
    """Seconds, and whether the script was refused."""
    start = time.perf_counter()
    try:
        evaluate_script(text, "train.sh")
    except InputError:
        return time.perf_counter() - start, True
    return time.perf_counter() - start, False


def import_seconds() -> float:
    code = (
        "import time, vrambench.frameworks; start = time.perf_counter(); "
        "import vrambench.shell; print(time.perf_counter() - start)"
    )
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main() -> int:
    print(f"{import_seconds() * 1000:7.0f} ms  import")
    print(f"{min(timed(TYPICAL)[0] for _ in range(5)) * 1000:7.0f} ms  a typical script")
    failures = 0
    for name, make in {**RUNAWAY, **LARGE}.items():
        seconds, refused = timed(make())
        wrong = seconds >= LIMIT_SECONDS or refused != (name in RUNAWAY)
        failures += wrong
        verdict = ("refused" if refused else "read") + "  FAILED" * wrong
        print(f"{seconds * 1000:7.0f} ms  {name}: {verdict}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
