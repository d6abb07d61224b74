"""RFC 3161, against `openssl ts` on loopback."""

import json
import socket
from datetime import UTC, datetime

import pytest

from tests.study.authority import Authority
from tests.study.conftest import ledger_of, snapshot


def stamp(protocol, folder, authority, **more):
    return protocol("timestamp", folder, "--authority", authority.url, "--ca", authority.root, **more)


def test_a_stamped_seal_verifies_offline_and_with_openssl_alone(
    protocol, design, authority, machine, monkeypatch
):
    began = datetime.now(UTC).replace(microsecond=0)
    out = protocol("seal", design, "--timestamp", authority.url, "--ca", authority.root).out
    assert "saw the seal at" in out and "cannot prove" not in out
    seal = json.loads((design / "seal.json").read_text())["sha256"]
    ((_, kind, query),) = authority.queries
    assert kind == "application/timestamp-query" and bytes.fromhex(seal) in query and len(query) < 100
    protocol("run", design)

    monkeypatch.setattr(socket, "socket", None)
    (stamped,) = protocol("verify", design, "--ca", authority.root, "--json").json["timestamps"]
    assert began <= datetime.fromisoformat(stamped["time_utc"]) <= datetime.now(UTC)
    assert (stamped["trust"], stamped["entries"], stamped["before_all_runs"]) == ("given", 0, True)
    assert "which its author chose" in protocol("verify", design).out
    reply = design / ledger_of(design)[0]["stamp"]["reply"]
    assert b"Verification: OK" in authority.openssl(f"ts -verify -digest {seal} -in {reply} -CAfile root.pem")


def test_a_stamp_after_the_runs_covers_them_and_proves_no_priority(protocol, finished, authority):
    entries = len(ledger_of(finished))
    out = stamp(protocol, finished, authority).out
    assert f"ledger entries 1 to {entries}" in out and "none proves that the predictions came first" in out
    assert "and agree" in protocol("verify", finished).out


def test_an_authority_that_the_checker_does_not_trust(protocol, sealed, authority, tmp_path_factory):
    stamp(protocol, sealed, authority)
    other = Authority(tmp_path_factory.mktemp("other"))
    (finding,) = protocol("verify", sealed, "--ca", other.root, "--json", code=1).json["findings"]
    assert finding["kind"] == "bad_timestamp" and "certificate" in finding["message"]


def test_the_systems_roots_are_used_when_none_is_given(protocol, sealed, authority, monkeypatch):
    assert "--ca FILE" in protocol("timestamp", sealed, "--authority", authority.url, code=2).err
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.root))
    assert protocol("timestamp", sealed, "--authority", authority.url, "--json").json["trust"] == "system"


@pytest.mark.parametrize("fault", ["page", "error", "redirect", "replay"])
def test_a_bad_reply_is_refused_and_nothing_is_kept(protocol, sealed, authority, fault):
    seal = json.loads((sealed / "seal.json").read_text())["sha256"]
    earlier = authority.sign(authority.openssl(f"ts -query -digest {seal} -sha256 -cert"))
    answers = {"page": (200, b"<html>"), "error": (503, b""), "redirect": (302, b""), "replay": earlier}
    authority.answer = lambda query: answers[fault]
    before = snapshot(sealed)
    assert authority.url in stamp(protocol, sealed, authority, code=2).err
    assert snapshot(sealed) == before
    assert [path for path, *_ in authority.queries] == ["/tsr"]


def test_a_seal_stands_when_its_timestamp_fails(protocol, design, authority):
    authority.answer = lambda query: (503, b"")
    assert "sealed, without a timestamp" in protocol("seal", design, "--timestamp", authority.url, code=2).err
    protocol("verify", design)


def test_bad_options_are_refused_before_sealing(protocol, design, authority):
    key = authority.folder / "root.key"
    assert "http://" in protocol("seal", design, "--timestamp", "authority", code=2).err
    assert (
        "no PEM certificate"
        in protocol("seal", design, "--timestamp", authority.url, "--ca", key, code=2).err
    )
    assert "no effect" in protocol("seal", design, "--ca", authority.root, code=2).err
    assert not (design / "seal.json").exists() and not authority.queries


def test_a_key_beside_the_certificate_is_not_stored(protocol, sealed, authority, tmp_path):
    both = tmp_path / "both.pem"
    both.write_text((authority.folder / "root.key").read_text() + authority.root.read_text())
    protocol("timestamp", sealed, "--authority", authority.url, "--ca", both)
    assert not any(b"PRIVATE" in content for content in snapshot(sealed).values())


def test_without_openssl_a_stamp_is_said_to_be_unchecked(protocol, sealed, authority, monkeypatch):
    stamp(protocol, sealed, authority)
    monkeypatch.setenv("PATH", "")
    assert "was not checked" in protocol("verify", sealed).out
    assert "need the program openssl" in stamp(protocol, sealed, authority, code=2).err
