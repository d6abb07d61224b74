import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.errors import InputError
from vrambench.release.names import Names, blocks, names_in_document, names_in_file, names_in_text
from vrambench.release.scrub import Scrubber, ScrubOptions


def scrubbed(text, hosts=(), **options):
    names = names_in_text(text.encode()) | Names(hosts=frozenset(host.encode() for host in hosts))
    return Scrubber(names, ScrubOptions(**options)).text(text.encode(), "log.txt").decode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/ada/train.py", line 1', 'File "~/train.py", line 1'),
        ("/Users/ada/x and /tmp/ada_run/y", "~/x and /tmp/<user>_run/y"),
        ("-I/mnt/nfs/home/a.lovelace/inc", "-I~/inc"),
        ("/home1/01234/ada/x /global/homes/a/ada", "~/x ~"),
        ("/home/josé/x by josé.", "~/x by <user>."),
        ("/root/.cache/x, /opt/root/y, WARNING:root:z", "~/.cache/x, /opt/root/y, WARNING:root:z"),
        ("/home/ray/x: ray started", "~/x: ray started"),
        ("/home/ada \x1b[32mada\x1b[0m \\nada adam Canada", "~ \x1b[32m<user>\x1b[0m \\n<user> adam Canada"),
        ("'USER': 'ada', /scratch/ada", "'USER': '<user>', /scratch/<user>"),
        ("/tmp/torchinductor_ada/k", "/tmp/torchinductor_<user>/k"),
        ("wandb: Currently logged in as: lovelace (lab)", "wandb: Currently logged in as: <user> (lab)"),
        ("mail ada.l@uni.edu, acc/mean@k", "mail <user>@<host>, acc/mean@k"),
        ("\x1b[0mnid01:1:2 [0] NCCL INFO nid02", "\x1b[0m<host>:1:2 [0] NCCL INFO <host>"),
        ("srun: error: cn12: task 0: Killed", "srun: error: <host>: task 0: Killed"),
        ("*** JOB 7 ON cn12 CANCELLED AT", "*** JOB 7 ON <host> CANCELLED AT"),
        ("  host      : cn12.site.org\n  rank : 0", "  host      : <host>\n  rank : 0"),
        ("ip=130.1.2.3 10.0.0.7:6379 192.168.1.1", "ip=<host> <host>:6379 <host>"),
        (
            "127.0.0.1 cublas 12.10.1.4.2 110.1.2.3 1790000010.5",
            "127.0.0.1 cublas 12.10.1.4.2 110.1.2.3 1790000010.5",
        ),
    ],
)
def test_names_are_found_and_removed(text, expected):
    assert scrubbed(text) == expected


def test_a_host_takes_its_siblings_and_domain_along():
    text = "gpu-017.site.org gpu-204.site.org gpu-204 gpu-1 me@gpu-017"
    assert scrubbed(text, ["gpu-017.site.org"]) == "<host> <host> <host> gpu-1 <user>@<host>"


def test_wishes_remove_more_or_less():
    text = "/home/phi/x /proj/p42/y phi acme"
    assert scrubbed(text, remove=("/proj/p42/", "acme"), keep=("phi",)) == "~/x ~/y phi <removed>"
    with pytest.raises(InputError, match="no name or path"):
        ScrubOptions(remove=("1",))


def test_a_record_stays_readable_whatever_its_user_is_called():
    record = {
        "seed": 1,
        "model_type": "mistral",
        "hostname": "x",
        "stages": {"mistral_eval": 1, "rollout": 2},
    }
    record["command"] = ["/home/mistral/a", "/home/seed/b", "name=mistral"]
    assert Scrubber(names_in_document(record), ScrubOptions()).document(record, "") == {
        "seed": 1,
        "model_type": "mistral",
        "hostname": "<host>",
        "stages": {"<user>_eval": 1, "rollout": 2},
        "command": ["~/a", "~/b", "name=<user>"],
    }


@pytest.mark.parametrize("own", ["grace", "tower7", "/srv/accounts/g1"])
def test_the_builder_s_own_name_is_neither_leaked_nor_removed_unasked(builder, own):
    builder("grace", "tower7.lab", "/srv/accounts/g1")
    with pytest.raises(InputError, match=f"log.txt shows your .*--scrub {own}"):
        scrubbed(f"at {own}/x")
    assert own not in scrubbed(f"at {own}/x", remove=(own,))
    assert own in scrubbed(f"at {own}/x", keep=(own,))


@given(
    user=st.from_regex(r"zq[a-z0-9]{2,8}", fullmatch=True),
    pieces=st.lists(
        st.sampled_from(["{}", "/home/{}", "/x/{}/y", "{}_1", "ok", "é", "12", "/users/"]), max_size=8
    ),
    gap=st.sampled_from([" ", "\n", "=", ":", "/", "'", "\r"]),
)
def test_no_name_survives_and_a_second_pass_changes_nothing(user, pieces, gap):
    once = scrubbed(f"/home/{user} " + gap.join(pieces).replace("{}", user))
    assert user not in once and scrubbed(once) == once


@given(data=st.binary(max_size=200))
def test_any_bytes_can_be_scrubbed(data):
    assert Scrubber(names_in_text(data), ScrubOptions()).text(data + b" /home/ada/x", "").endswith(b" ~/x")


@pytest.mark.parametrize("gap", [b"\n", b" "])
def test_a_name_is_not_cut_by_the_end_of_a_block(tmp_path, gap):
    log = tmp_path / "log"
    data = (b"x" * 999 + gap) * 1048 + b"y" * 565 + gap + b"/home/lovelace/a \xff lovelace"
    assert data.index(b"lovelace") < 1 << 20 < data.index(b"/a ")
    log.write_bytes(data)
    assert b"".join(blocks(log)) == data
    member = Scrubber(names_in_file(log), ScrubOptions()).file(log, tmp_path / "copy")
    assert member.content.read_bytes().endswith(gap + b"~/a \xff <user>")
