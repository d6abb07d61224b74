"""`protocol verify` names what changed."""

import json
import shutil
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.study.conftest import edit_json, ledger_of, snapshot
from tests.study.machine import write_attempt
from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.study.audit import audit_study
from vrambench.study.hashing import file_digest, signed
from vrambench.study.ledger import Collection, Head
from vrambench.study.opening import open_study
from vrambench.study.running import StudyRunOptions, next_requests
from vrambench.study.seal import this_code
from vrambench.study.verifying import check_study

C2 = "est-qwen25-3b-gsm8k-c2"


@pytest.fixture
def findings(protocol):
    """The messages of a study that must fail, by kind."""

    def of(folder, *flags):
        audit = protocol("verify", folder, "--json", *flags, code=1).json
        kinds = {finding["kind"] for finding in audit["findings"]}
        return {
            kind: " ".join(f["message"] for f in audit["findings"] if f["kind"] == kind) for kind in kinds
        }

    return of


def rewrite_ledger(folder, change):
    lines = (folder / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    change(lines)
    (folder / "ledger.jsonl").write_bytes(b"".join(lines))


def line_of(folder, kind, slot_id):
    return next(
        n for n, entry in enumerate(ledger_of(folder)) if entry.get(kind, {}).get("slot_id") == slot_id
    )


def test_an_untouched_study_passes_wherever_it_is_copied(protocol, finished):
    (finished / "runs" / ".DS_Store").write_text("x")
    (finished / "notes.md").write_text("x")
    before = snapshot(finished)
    out = protocol("verify", finished).out
    assert "13 attempts and 1 amendment" in out and "computed again from the raw evidence, and agree" in out
    assert "cannot prove when" in out and "not checked: notes.md" in out
    assert snapshot(finished) == before


def test_a_study_without_a_seal_does_not_pass(findings, protocol, design, tmp_path):
    assert findings(design).keys() == {"unsealed"}
    assert "not a study" in protocol("verify", tmp_path / "absent", code=2).err


def test_an_edited_prediction(findings, protocol, finished):
    path = finished / "sealed/predictions/mine.jsonl"
    path.write_text(path.read_text().replace("above_margin", "within_margin"))
    assert findings(finished) == {
        "edited_prediction": f"The prediction of mine for {C2} was edited after the seal "
        "(sealed/predictions/mine.jsonl)."
    }
    for command in ("run", "status", "collect"):
        assert C2 in protocol(command, finished, code=2).err
    with pytest.raises(InputError, match="altered"):
        open_study(finished)
    path.write_text("".join(line for line in path.read_text().splitlines(keepends=True) if C2 not in line))
    assert f"{C2} was removed" in findings(finished)["edited_prediction"]


def test_an_edited_design(findings, protocol, finished):
    edit_json(finished / "protocol.json", lambda it: it["seeds"].__setitem__(1, 999))
    assert "seeds.1 was 152 and is 999" in findings(finished)["edited_protocol"]
    original = (finished / "sealed/protocol.json").read_bytes()
    (finished / "protocol.json").write_bytes(original.replace(b"\n", b"\r\n"))
    assert "its content is the same" in findings(finished)["edited_protocol"]
    (finished / "protocol.json").write_bytes(original)
    protocol("verify", finished)


def test_an_edited_seal_even_with_a_new_hash(findings, finished):
    seal = check_study(finished).seal
    edit_json(finished / "seal.json", lambda it: it.update(frozen_at_utc="2020-01-01T00:00:00+00:00"))
    assert findings(finished).keys() == {"edited_seal"}
    write_json(finished / "seal.json", signed(replace(seal, frozen_at_utc="2020-01-01T00:00:00+00:00")))
    assert findings(finished).keys() == {"broken_chain", "foreign_run"}


def test_a_dropped_attempt(findings, finished):
    slot = "est-qwen25-3b-gsm8k-c3-s152"
    line = line_of(finished, "attempt", slot)
    rewrite_ledger(finished, lambda lines: lines.pop(line))
    shutil.rmtree(finished / "runs" / slot)
    (message,) = findings(finished).values()
    assert f"Ledger entry {line + 1} was dropped, between the launch of {slot} and" in message


def test_a_dropped_last_attempt(findings, protocol, sealed, machine):
    protocol("run", sealed)
    rewrite_ledger(sealed, lambda lines: lines.__delitem__(slice(-2, None)))
    assert f"runs/{C2}-s153/attempt-1 is not in the ledger" in findings(sealed)["unrecorded_run"]
    shutil.rmtree(sealed / "runs" / f"{C2}-s153")
    assert findings(sealed) == {
        "dropped_entry": "Ledger entries 5 to 6 were dropped from the end; "
        f"the last was attempt 1 of {C2}-s153."
    }
    (sealed / "ledger.jsonl").unlink()
    shutil.rmtree(sealed / "runs")
    assert "entries 1 to 6 were dropped" in findings(sealed)["dropped_entry"]
    (sealed / "head.json").unlink()
    assert "head.json" in findings(sealed)["edited_ledger"]


def test_a_history_rewritten_whole_fails_against_the_published_hash(findings, protocol, sealed, machine):
    published = protocol("run", sealed, "--json").json
    protocol("verify", sealed, "--expect", published["ledger_sha256"])
    rewrite_ledger(sealed, lambda lines: lines.__delitem__(slice(-2, None)))
    shutil.rmtree(sealed / "runs" / f"{C2}-s153")
    write_json(sealed / "head.json", signed(Head(4, ledger_of(sealed)[-1]["sha256"], "")))
    protocol("verify", sealed, "--expect", published["seal_sha256"].upper())
    assert findings(sealed, "--expect", published["ledger_sha256"]).keys() == {"unexpected_hash"}
    assert "64" in protocol("verify", sealed, "--expect", "abc", code=2).err


def test_a_crash_between_the_ledger_and_its_head_is_no_fault(protocol, sealed):
    head = (sealed / "head.json").read_bytes()
    protocol("amend", sealed, "--reason", "x")
    (sealed / "head.json").write_bytes(head)
    assert protocol("verify", sealed, "--json").json["amendments"] == 1


def test_reordered_attempts(findings, finished):
    one, two = (line_of(finished, "attempt", f"{C2}-s{seed}") for seed in (151, 152))

    def swap(lines):
        lines[one], lines[two] = lines[two], lines[one]

    rewrite_ledger(finished, swap)
    (message,) = findings(finished).values()
    assert f"(attempt 1 of {C2}-s151) stands after" in message and f"(attempt 1 of {C2}-s152)" in message


def test_an_edited_amendment(findings, finished):
    rewrite_ledger(finished, lambda lines: lines.__setitem__(0, lines[0].replace(b"slow", b"fast")))
    assert findings(finished) == {"edited_ledger": "ledger.jsonl, line 1 was edited: an amendment."}


def test_a_run_from_before_the_seal(findings, sealed):
    (request,) = next_requests(sealed, StudyRunOptions())
    write_attempt(replace(request, provenance={}), started_s=time.time() - 3600)
    assert f"runs/{C2}-s151/attempt-1 ran before the seal" in findings(sealed).pop("run_before_seal")


def test_a_run_of_another_seal_or_slot(findings, sealed):
    (request,) = next_requests(sealed, StudyRunOptions())
    write_attempt(replace(request, provenance={"seal_sha256": "0" * 64}))
    write_attempt(replace(request, output=request.output.with_name(f"{C2}-s152")))
    message = findings(sealed)["foreign_run"]
    assert "s151/attempt-1 was not run under this seal" in message and "of another slot" in message


def test_changed_evidence(findings, finished):
    run = finished / "runs" / f"{C2}-s152" / "attempt-1"
    (run / "trace.csv").write_text((run / "trace.csv").read_text().replace("40000", "30000"))
    (run / "log.txt").unlink()
    (run / "trace-1.csv").touch()
    shutil.rmtree(finished / "runs" / "est-qwen25-3b-gsm8k-c1-s151" / "attempt-1")
    found = findings(finished)
    assert found.keys() == {"edited_evidence", "missing_file", "added_file", "dropped_run"}
    assert f"runs/{C2}-s152/attempt-1/trace.csv was changed" in found["edited_evidence"]


def test_results_that_do_not_follow_from_the_evidence(findings, finished):
    ledger = check_study(finished).ledger()
    edit_json(
        finished / "results.json", lambda it: it["scores"]["always_approve"].update(correct_three_state=3)
    )
    assert findings(finished) == {"edited_results": "results.json was changed after it was collected."}
    ledger.append(Collection(file_digest(finished / "results.json"), this_code()))
    assert "correct_three_state was 3 and is 1" in findings(finished)["edited_results"]


def test_old_results_are_pointed_out(protocol, finished):
    protocol("amend", finished, "--reason", "later")
    assert "Collect again" in protocol("verify", finished).out


@pytest.fixture
def whole(protocol, sealed, machine, authority):
    """A study with a file of every kind."""
    protocol("timestamp", sealed, "--authority", authority.url, "--ca", authority.root)
    protocol("amend", sealed, "timeout_s=99.5", "--reason", "naïve\tclock")
    protocol("run", sealed, "--limit", 1)
    protocol("collect", sealed)
    protocol("verify", sealed)
    return sealed


def test_one_flipped_byte_anywhere_fails(whole):
    files = snapshot(whole)
    assert {name.rpartition(".")[2] for name in files} == {"json", "jsonl", "csv", "txt", "tsr", "pem"}
    for name, content in files.items():
        # Blanks that JSON would not notice are the hardest case.
        blanks = [at for at, byte in enumerate(content) if byte in b" \n"] or [0]
        masks = st.sampled_from([ord(" ") ^ ord("\t"), ord("\n") ^ ord("\r"), ord(" ") ^ ord("\n")])
        anywhere = st.tuples(st.integers(0, len(content) - 1), st.integers(1, 255))

        @settings(max_examples=80 if name in ("seal.json", "head.json", "ledger.jsonl") else 10)
        @given(anywhere | st.tuples(st.sampled_from(blanks), masks), st.just((name, content)))
        def fails(flip, file):
            (at, mask), (name, content) = flip, file
            (whole / name).write_bytes(content[:at] + bytes([content[at] ^ mask]) + content[at + 1 :])
            assert name in [finding.file for finding in audit_study(whole).findings]

        fails()
        (whole / name).write_bytes(content)
    assert not audit_study(whole).findings


def test_any_missing_file_fails(whole):
    for name, content in snapshot(whole).items():
        (whole / name).unlink()
        assert name in [finding.file for finding in audit_study(whole).findings]
        (whole / name).write_bytes(content)


def test_every_file_is_text_or_a_timestamp(whole):
    for name, content in snapshot(whole).items():
        if name.endswith(".jsonl"):
            assert all(isinstance(json.loads(line), dict) for line in content.splitlines())
        elif not name.endswith(".tsr"):
            assert content.decode()
