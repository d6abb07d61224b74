import pytest

from vrambench.shell import UnknownKind, evaluate_script


def last(script, **env):
    return evaluate_script(script, "train.sh", env).commands[-1]


def shown(script, **env):
    """The last command's arguments, each with ?VARIABLE for what it lacks."""
    words = last(script, **env).words[1:]
    return " ".join(word.text + "".join(f"?{u.variable}" for u in word.unknown) for word in words)


def notes(script, **env):
    return " ".join(evaluate_script(script, "train.sh", env).notes)


@pytest.mark.parametrize(
    ("script", "kind", "source"),
    [
        ("N=$(nproc)", UnknownKind.SUBSTITUTION, "$(nproc)"),
        ("export N=${N:-`nproc`}", UnknownKind.SUBSTITUTION, "`nproc`"),
        ("N=$(nvidia-smi -L | wc -l)", UnknownKind.SUBSTITUTION, "$(nvidia-smi -L | wc -l)"),
        (":", UnknownKind.UNSET, "$N"),
        ("export N", UnknownKind.UNSET, "$N"),
        ("N=$1", UnknownKind.UNSET, "$1"),
        (": ${N:?set it}", UnknownKind.UNSET, "$N"),
        ("N=<gpu count>", UnknownKind.PLACEHOLDER, "<gpu count>"),
        ('N="<gpus>"', UnknownKind.PLACEHOLDER, "<gpus>"),
        ("if [ -f x ]; then N=1; else N=2; fi", UnknownKind.CONDITION, "[ -f x ]"),
        ("N=1; grep -q a b && N=2", UnknownKind.CONDITION, "grep -q a b"),
        ("read -p 'GPUs? ' N", UnknownKind.SUBSTITUTION, "read -p 'GPUs? ' N"),
    ],
)
def test_an_unknown_names_the_variable_that_settles_it(script, kind, source):
    script += "\nM=$((N * 2)); run a=$N b=$M"
    for word in last(script).words[1:]:
        assert [(u.kind, u.variable, u.source) for u in word.unknown] == [(kind, "N", source)]
        assert "--env N=VALUE" in word.unknown[0].describe()
    assert shown(script, N="4") == "a=4 b=8"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("run p=$HOME/models/Qwen2.5-7B ~/x", "p=/models/Qwen2.5-7B?HOME /x?HOME"),
        ("P=$HOME/m/Q-7B; run $(basename $P) ${P##*/} ${P%%/m*} ${#P}", "Q-7B Q-7B ?HOME ?HOME"),
        ("run n=$(nproc) $((1/0)) $((0.5*2))", "n=?None ?None ?None"),
        ('N=$(nproc); C="run a=$N b=2"; eval $C', "a=?N b=2"),
        ("if [ -f x ]; then N=2; M=1; else N=2; M=3; fi; run $N $M", "2 ?M"),
        ("if [ -f x ]; then N=2; fi; run ${N:-1} ${N:+k=1}", "?N k=?N"),
        ("[ -d /a ] && P=/a/m/Q-7B || P=/b/m/Q-7B; run $P", "/m/Q-7B?P"),
        ("G=$(nproc); if ((G > 4)); then T=2; else T=1; fi; run $T", "?G"),
        ("H=$(hostname); case $H in a*) T=1;; b*) T=2;; *) exit 1;; esac; run $T", "?H"),
        ('A=(a=1); G=$(x); [ $G = 1 ] && A+=(b=2 --f v); A+=(c=3); run "${A[@]}"', "a=1 b=?G --f?G ?G c=3"),
        ('if x; then A=(a=1 b=1); else A=(a=2 b=1); fi; run "${A[@]}"', "a=?None b=1"),
        ('A="a=1"; [ -f x ] && A="$A b=2"; run $A', "a=1 b=?A"),
        ("f() { N=1; [ -f x ] && return; N=2; }; f; run $N", "?N"),
        ("f() { [ -f x ] || return 1; N=2; }; f; run $N", "2"),
        ("f() { [ -f x ] || return 1; }; if f; then N=1; else N=2; fi; run $N", "?N"),
        ("f() { if x; then echo 1; return; fi; echo 2; }; N=$(f); run $N", "?N"),
        ("N=0; for f in *.json; do N=$((N+1)); done; run $N", "?N"),
        ("N=0; while read l; do N=$((N+1)); done < f; run $N", "?N"),
        ("N=0; while true; do ray status && break; N=$((N+1)); sleep 1; done; run $N 1", "?N 1"),
        ("while true; do nvidia-smi; sleep 5; done > gpu.log & run 1", "1"),
        ("f() { : ${1:?}; }; g() { run ${1:-2}; }; f; g", "2"),
        ("A=(a); [ -f x ] && A+=(b=1); A+=(c); run ${#A[@]} ${A[2]}", "?None ?None"),
        ("N=1; M=1; while read l <&3; do M=$N; N=2; done; run $M", "?M"),
        ("N=4; nvidia-smi -i 7 && N=8; run $N", "?N"),
        ("until ray status; do sleep 1; done; run 1", "1"),
        ('IFS=, read -ra G <<< "$CUDA_VISIBLE_DEVICES"; run ${#G[@]}', "?CUDA_VISIBLE_DEVICES"),
        ("H=($(scontrol show hostnames)); run ${H[1]} ${#H[@]}", "?None ?None"),
        ('source env.sh; if [ "$BIG" = 1 ]; then N=8; else N=1; fi; run $N', "?BIG"),
        ('if [ "$BIG" = 1 ]; then N=8; else N=1; fi; run $N', "1"),
        ("cd /x && mkdir y && N=2; run $N", "2"),
        ("run 'a=${data.n}' b=${data.n} c=${a.b:X}", "a=${data.n} b=${data.n} c=${a.b:X}"),
        ("cat > e.sh <<EOF\nN=2\nEOF\n. ./e.sh; run $N", "2"),
        ("#SBATCH -N 2\n#SBATCH --gres=gpu:a100:4\nrun $SLURM_NNODES $SLURM_GPUS_ON_NODE", "2 4"),
    ],
)
def test_known_parts_stay_and_nothing_is_guessed(script, expected):
    assert shown(script) == expected


@pytest.mark.parametrize(
    "guard",
    [
        "[ -f x ] || exit 1",
        "command -v ray >/dev/null || { echo no >&2; exit 1; }",
        "die() { exit 2; }; test -d y || die",
        'if [ -z "$KEY" ]; then T=9; exit 1; fi',
        '[[ -n "${KEY:-}" ]] || exit 1',
        'KEY=${KEY:-}; [ -z "$KEY" ] && exit 1',
        'if [ "$#" -lt 2 ]; then echo usage; exit 1; fi; shift 2',
        'case "$1" in a) ;; *) exit 1;; esac',
        "prepare; if [ $? -ne 0 ]; then exit 1; fi",
    ],
)
def test_a_guard_does_not_end_the_reading(guard):
    script = f"T=2\n{guard}\nrun $T"
    assert shown(script) == "2"
    assert not last(script).conditions
    assert "go on past" in notes(script)


def test_a_variable_that_the_script_insists_on_is_not_taken_as_empty():
    script = '[ -z "$SIZE" ] && exit 1\ncase $SIZE in 7b) T=2;; *) T=1;; esac; run $T'
    assert (shown(script), shown(script, SIZE="7b")) == ("?SIZE", "2")


def test_a_certain_exit_ends_the_reading():
    script = evaluate_script("case $B in vllm) ;; *) exit 3;; esac\nrun", "train.sh", {"B": "other"})
    assert script.commands == ()
    assert script.notes == ("The script stops with status 3 on line 1.",)


@pytest.mark.parametrize(
    "probe",
    [
        "D=${D:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}",
        "D=$(probe && echo npu || echo gpu)",
        "D=$(probe && echo gpu || echo cpu)",
        "if command -v npu-smi &>/dev/null; then D=a; else D=gpu; fi",
        "if nvidia-smi >/dev/null 2>&1; then D=gpu; else D=a; fi",
        "npu-smi info; if [ $? -eq 0 ]; then D=a; else D=gpu; fi",
        "D=gpu; [ -e /dev/davinci0 ] && D=a",
        "detect() { if probe; then echo npu; return; fi; echo gpu; }; D=$(detect)",
        "D=$(python -c \"import x; print('npu' if x.y else 'gpu')\")",
        "D=$(python3 - <<'PY'\ntry:\n  import torch_npu; print('npu')\nexcept Exception: print('gpu')\nPY\n)",
    ],
)
def test_a_device_probe_takes_the_gpu_branch_and_says_so(probe):
    script = probe + "\ncase $D in gpu) T=2;; *) T=4;; esac; run $T"
    assert shown(script) == "2"
    assert "GPU branch" in notes(script)


def test_env_wins_over_a_device_probe():
    assert shown("D=$(probe && echo npu || echo gpu); run $D", D="npu") == "npu"


def test_commands_under_an_undecidable_condition_say_so():
    commands = evaluate_script("if [ -f x ]; then a; else b; fi; c", "train.sh").commands
    assert [[u.source for u in each.conditions] for each in commands] == [["[ -f x ]"], ["[ -f x ]"], []]


def test_assumptions_are_noted():
    assert "env.sh (line 2)" in evaluate_script("\nsource $HOME/env.sh", "train.sh").unread[0]
    assert "other.sh" in notes("bash other.sh")
    assert "unset when the script starts: A, B." in notes('x ${A:-1}; [ -n "$B" ]')
    assert "does not change them: N." in notes("N=8; run $N", N="4")
    assert notes("N=${N:-8}; N=$((N*2)); run $N", N="4") == ""


def test_environment_holds_exported_and_prefix_variables():
    script = "export A=1; B=2; export C; C=3; set -a; D=4; set +a; E=5; export F=6; unset F; G=$H run"
    command = last(script, I="7")
    texts = {name: word.text for name, word in command.environment.items()}
    assert texts == {"A": "1", "C": "3", "D": "4", "G": "", "I": "7"}
    assert command.environment["G"].unknown[0].variable == "H"


def test_words_keep_the_line_on_which_they_were_written():
    command = last('A=(\n a=1\n b=2\n)\nrun \\\n c=3 "${A[@]}"')
    assert (command.line, [word.line for word in command.words]) == (5, [5, 6, 2, 3])


def test_nothing_is_run_and_the_real_environment_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("N", "8")
    (tmp_path / "n").write_text("N=8")
    script = f"cd {tmp_path}; touch a; echo $(touch {tmp_path}/b) > {tmp_path}/c; . {tmp_path}/n; run $N"
    assert shown(script) == "?N"
    assert [path.name for path in tmp_path.iterdir()] == ["n"]
