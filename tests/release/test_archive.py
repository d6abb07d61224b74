import io
import os
import tarfile
import tracemalloc

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tests.release.evidence import tree
from vrambench.errors import InputError
from vrambench.release.archive import ArchiveError, Member, read_archive, write_archive
from vrambench.release.manifest import MANIFEST, FileHash, manifest_bytes, parse_manifest, stays_inside

PARTS = st.text("aB9._- é世", min_size=1, max_size=60).filter(lambda part: part.strip("."))
FILES = st.dictionaries(
    st.lists(PARTS, min_size=1, max_size=4).map(lambda parts: "/".join(parts) + ".f"),
    st.binary(max_size=1100) | st.just(bytes(512)),
    max_size=5,
)


def with_manifest(entries):
    return entries | {MANIFEST: FileHash.of(manifest_bytes(entries))}


def packed(path, *members, tail=b""):
    """An archive as any tar program might write it. A member is its header's fields and its content."""
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as tar:
        for fields, content in members:
            header = tarfile.TarInfo()
            for name, value in ({"size": len(content)} | fields).items():
                setattr(header, name, value)
            tar.addfile(header, io.BytesIO(content))
    path.write_bytes(zstandard.compress(plain.getvalue() + tail))
    return path


@given(files=FILES)
def test_what_is_written_is_read_back_by_us_and_by_tarfile(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("archive")
    entries, written = write_archive(folder / "a", {name: Member(data) for name, data in files.items()})
    expected = files | {MANIFEST: manifest_bytes(entries)}
    assert written == FileHash.of(folder / "a")
    assert parse_manifest(expected[MANIFEST], "") == {name: FileHash.of(data) for name, data in files.items()}
    assert read_archive(folder / "a", with_manifest(entries), (folder / "out").joinpath) == written
    assert tree(folder / "out") == expected
    with zstandard.open(folder / "a") as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == expected


def test_the_bytes_do_not_depend_on_the_number_of_workers(tmp_path, monkeypatch):
    members = {"big": Member(b"".join(b"%d," % number * 9 for number in range(300_000)))}
    archives = set()
    for workers in (1, 3):
        monkeypatch.setattr("vrambench.release.archive._WORKERS", workers)
        archives.add(write_archive(tmp_path / "a", members)[1])
    assert len(archives) == 1


def test_a_large_file_is_never_held_in_memory(tmp_path):
    (large := tmp_path / "large").touch()
    os.truncate(large, 64 << 20)
    tracemalloc.start()
    entries, _ = write_archive(tmp_path / "a", {"large": Member(large)})
    read_archive(tmp_path / "a", with_manifest(entries))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 << 20


@pytest.mark.parametrize(
    ("fields", "content", "message"),
    [
        ({"name": "../escaped"}, b"text", "would leave the folder"),
        ({"name": "a/../../escaped"}, b"text", "would leave the folder"),
        ({"name": "{tmp}/escaped"}, b"text", "would leave the folder"),
        ({"name": "..\\escaped"}, b"text", "would leave the folder"),
        ({"name": "file", "type": tarfile.SYMTYPE, "linkname": "../escaped"}, b"", "is a link"),
        ({"name": "file", "type": tarfile.LNKTYPE, "linkname": "../escaped"}, b"", "is a link"),
        ({"name": "file", "type": tarfile.CHRTYPE}, b"", "is a device"),
        ({"name": "file", "type": tarfile.BLKTYPE}, b"", "is a device"),
        ({"name": "file", "type": tarfile.FIFOTYPE}, b"", "is a device or a pipe"),
        ({"name": "file", "type": tarfile.DIRTYPE}, b"", "is not a plain file"),
        ({"name": "file"}, b"text" * 10**6, "has 4,000,000 bytes, and manifest.json states 4"),
        ({"name": "other"}, b"text", "is not in manifest.json"),
        (
            {"name": "file", "pax_headers": {"comment": "x" * (2 << 20)}},
            b"text",
            "header is too large|more bytes than",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_forbidden_member_is_refused_before_any_of_it_is_written(tmp_path, fields, content, message):
    fields = fields | {"name": fields["name"].format(tmp=tmp_path)}
    archive = packed(tmp_path / "a", (fields, content))
    expected = {"file": FileHash.of(b"text")} | (
        {} if stays_inside(fields["name"]) else {fields["name"]: FileHash.of(content)}
    )
    with pytest.raises(ArchiveError, match=message):
        read_archive(archive, expected, (tmp_path / "out").joinpath)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize(
    ("contents", "tail", "message"),
    [
        ([b"texT"], b"", "does not match its SHA-256"),
        ([b"text", b"text"], b"", "occurs twice"),
        ([], b"", "lacks file"),
        ([b"text"], b"hidden", "data follows its last member"),
        ([b"text"], bytes(4 << 20), "more bytes than are stated"),
    ],
    ids=["changed", "twice", "missing", "hidden", "padded"],
)
def test_an_archive_holds_exactly_what_is_stated(tmp_path, contents, tail, message):
    archive = packed(tmp_path / "a", *(({"name": "file"}, data) for data in contents), tail=tail)
    with pytest.raises(ArchiveError, match=message):
        read_archive(archive, {"file": FileHash.of(b"text")})


@given(name=st.text("./\\a:C\0", max_size=7))
def test_a_name_that_is_accepted_leads_below_the_folder(name):
    place = os.path.normpath(f"/top/{name}")
    assert not stays_inside(name) or (place == f"/top/{name}" and "\\" not in name and "\0" not in name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (manifest_bytes({"../up": FileHash.of(b"")}), "not a path inside its folder"),
        (manifest_bytes({"a": FileHash("0" * 64, -1)}), "not a valid manifest file"),
        (b'{"format_version": 2}', "Upgrade"),
        (b"[]", "not a valid manifest file"),
    ],
)
def test_a_bad_manifest_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        parse_manifest(data, "manifest.json")


def test_extract_gives_every_file_or_none(cli, release, tmp_path):
    assert cli("release", "extract", release, "-o", tmp_path / "out").code == 0
    files = tree(tmp_path / "out")
    entries = parse_manifest(files.pop(MANIFEST), "")
    assert files.keys() == entries.keys() and all(FileHash.of(files[k]).matches(entries[k]) for k in files)
    assert "is not empty" in cli("release", "extract", release, "-o", tmp_path / "out").err

    archive = release / "sample.tar.zst"
    archive.write_bytes(archive.read_bytes()[:-900])
    refused = cli("release", "extract", archive, "-o", tmp_path / "again")
    assert refused.code == 2 and "sample.tar.zst" in refused.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "release"]
