import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import regenerate
from benchmarks.markdown import block_names, table, with_blocks
from vrambench.files.locations import bundled

PAGE = "Before\n<!-- generated: a -->\nold\n<!-- end -->\nBetween\n<!-- generated: b-2 -->\n<!-- end -->\n"


@given(st.text("ab|\\1 \n"), st.text("ab|\\1 \n"))
def test_a_block_is_replaced_whatever_it_held_and_nothing_else_is(first, second):
    once = with_blocks(PAGE, {"a": second})
    assert once == PAGE.replace("old", second) == with_blocks(with_blocks(PAGE, {"a": first}), {"a": second})
    assert block_names(once) == ["a", "b-2"]


def test_a_table_has_a_rule_under_each_column():
    assert table("A | B", [(1, "x")]) == "| A | B |\n|---|---|\n| 1 | x |"


@pytest.fixture
def root(tmp_path, monkeypatch):
    shutil.copytree(bundled("protocols"), tmp_path / "protocols")
    monkeypatch.setattr(regenerate, "ROOT", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(bundled("pyproject.toml").parent))
    return tmp_path


def test_steps_run_in_their_own_order_and_the_release_only_when_named(monkeypatch):
    ran, names = [], list(regenerate.STEPS)
    for name in names:
        monkeypatch.setitem(regenerate.STEPS, name, lambda *_, name=name: ran.append(name) or [])
    assert regenerate.main(["accuracy", "leaderboard", "constants", "release"]) == regenerate.main([]) == 0
    assert ran == ["release", "constants", "leaderboard", "accuracy", *names[1:]]
    with pytest.raises(SystemExit, match="2"):
        regenerate.main(["constant"])


def test_a_check_names_what_is_stale_and_writes_nothing(root, capsys):
    design = root / "protocols/decision/protocol.json"
    design.write_text("{}")
    assert regenerate.main(["protocols", "--check"]) == 1
    assert "protocols/decision/protocol.json" in capsys.readouterr().out
    assert design.read_text() == "{}"
    assert regenerate.main(["protocols"]) == 0
    assert '"decision"' in design.read_text()


@pytest.mark.slow
def test_a_seal_that_holds_the_same_is_kept(root):
    seal = root / "protocols/h100-trainer/seal.json"
    assert regenerate.main(["seal"]) == 0
    dated = seal.read_bytes()
    assert regenerate.main(["seal"]) == regenerate.main(["seal", "--check"]) == 0
    assert seal.read_bytes() == dated
