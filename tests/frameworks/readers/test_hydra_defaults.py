"""Configurations that inherit from others, against Hydra itself where it is installed."""

import pytest
import yaml
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from tests.frameworks.readers.inputs import FIXED, QWEN, job_of, read, script
from tests.needs import need_modules
from vrambench.config.hydra_defaults import ConfigFile, compose, load
from vrambench.config.settings import flatten, merged
from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.request import parse_overrides

OWN = f"algorithm: {{adv_estimator: grpo}}\nactor_rollout_ref: {{model: {{path: {QWEN}}}}}\n"
LONG = "data: {max_response_length: 4096}\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("head", "files", "overrides", "response"),
    [
        ("defaults: [a, b, _self_]", {"a.yaml": "data: {max_response_length: 1}", "b.yaml": LONG}, (), 4096),
        ("defaults: [a]\ndata: {max_response_length: 99}", {"a.yaml": LONG}, (), 99),
        ("defaults: [_self_, a]\ndata: {max_response_length: 99}", {"a.yaml": LONG}, (), 4096),
        ("defaults: [a]\ndata: {max_response_length: '???'}", {"a.yaml": LONG}, (), 4096),
        ("defaults: [a]", {"a.yaml": "defaults: [ppo_trainer, b]", "b.yaml": LONG}, (), 4096),
        ("defaults: [data: long]", {"data/long.yaml": "max_response_length: 4096"}, (), 4096),
        ("defaults: [size@data: long]", {"size/long.yaml": "max_response_length: 4096"}, (), 4096),
        ("defaults: [size: long]", {"size/long.yaml": f"# @package _global_\n{LONG}"}, (), 4096),
        ("defaults: [optional size: absent, override hydra/job_logging: none]", {}, (), 512),
        ("defaults: [data: null]", {"data/long.yaml": "max_response_length: 4096"}, ("data=long",), 4096),
        (
            "defaults: [ppo_trainer]",
            {"size/long.yaml": f"# @package _global_\n{LONG}"},
            ("+size=long",),
            4096,
        ),
        ("hydra: {searchpath: ['file://common']}\ndefaults: [a]", {"common/a.yaml": LONG}, (), 4096),
        ("hydra: {searchpath: ['pkg://my.conf']}\ndefaults: [a]", {"my/conf/a.yaml": LONG}, (), 4096),
        ("hydra: {searchpath: ['pkg://verl.trainer.config']}\ndefaults: [ppo_trainer]", {}, (), 512),
        ("defaults: [ppo_trainer]", {"ppo_trainer.yaml": LONG}, (), 4096),
    ],
)
def test_parents_are_merged(tmp_path, head, files, overrides, response):
    write(tmp_path, files | {"job.yaml": f"{head}\n{OWN}"})
    reading = read(None, *overrides, source=tmp_path / "job.yaml")
    assert (reading.job.lengths.max_response, reading.unmodelled) == (response, ())


def test_a_missing_parent_is_unmodelled(tmp_path):
    write(tmp_path, {"job.yaml": f"{OWN}defaults: [a]", "a.yaml": "\ndefaults: [size: huge]"})
    (sentence,) = read(source=tmp_path / "job.yaml").unmodelled
    assert "a.yaml, line 2: size/huge" in sentence


@pytest.mark.parametrize(
    ("parent", "message"),
    [
        ("defaults: [job]", "inherits from itself"),
        ("defaults: [ppo_torchtitan_trainer]", "Torchtitan"),
        ("defaults: [ppo_trainer, override model_engine: veomni]", "only FSDP"),
        ("defaults: [3]", "line 1: 3 in defaults"),
        (f"defaults: [{', '.join(['empty'] * 101)}]", "more than 100 files"),
        ("data:\n  max_response_length: long", r"a\.yaml, line 2: .* a whole number"),
    ],
)
def test_a_bad_parent_is_refused(tmp_path, parent, message):
    write(tmp_path, {"job.yaml": f"defaults: [a]\n{OWN}", "a.yaml": parent, "empty.yaml": ""})
    with pytest.raises(InputError, match=message):
        read(source=tmp_path / "job.yaml")


ENTRY = '@hydra.main(config_path="conf", config_name="mine")\ndef main(config): ...'


@pytest.mark.parametrize(
    ("start", "file"),
    [
        ('-m verl.trainer.main_ppo -cp "$(cd "$(dirname "$0")"; pwd)/conf" -cn mine.yaml', "conf/mine.yaml"),
        ("-m verl.trainer.main_ppo --config-dir conf --config-name mine", "conf/mine.yaml"),
        (
            "-m verl.trainer.main_ppo --config-path=$PWD/conf --config-name=ppo_trainer",
            "conf/ppo_trainer.yaml",
        ),
        ("-m verl.trainer.main_ppo --config-path=$PWD/conf", "conf/ppo_trainer.yaml"),
        ("-m own.main", "own/conf/mine.yaml"),
        ("own/main.py --config-name other", "own/conf/other.yaml"),
    ],
)
def test_a_command_finds_its_file(tmp_path, start, file):
    text = script(*FIXED).replace("-m verl.trainer.main_ppo", start)
    write(
        tmp_path,
        {"run.sh": text, "own/main.py": ENTRY, file: "trainer: {nnodes: 3}"},
    )
    assert job_of(source=tmp_path / "run.sh").gpus == 12
    (tmp_path / file).unlink()
    assert "not here" in read(source=tmp_path / "run.sh").unmodelled[0]


def _listed(items):
    return st.lists(st.sampled_from(items), unique_by=str, max_size=3)


_HEADERS = st.sampled_from(["", "# @package _global_\n", "# @package p.q\n"])
_TOP = ["_self_", "base", "base@z", "g/two@_here_", {"g": "one"}, {"g@k.l": "one"}, {"optional h": "absent"}]
_INNER = ["_self_", "two", "two@_here_", {"sub": "leaf"}, {"sub@_global_.r": "leaf"}, "/base@_global_"]


@settings(max_examples=25, deadline=None)
@given(_listed(_TOP), _listed(_INNER), st.tuples(_HEADERS, _HEADERS, _HEADERS), st.sampled_from(["", "+e=x"]))
def test_the_result_is_hydras(tmp_path_factory, top, inner, headers, override):
    need_modules("hydra")
    from hydra import compose as real
    from hydra import initialize_config_dir
    from hydra.errors import ConfigCompositionException
    from omegaconf import OmegaConf

    def text(name, defaults=None):
        return yaml.safe_dump({"who": name, name: 1} | ({"defaults": defaults} if defaults else {}))

    folder = tmp_path_factory.mktemp("hydra")
    replaces = [{"override /g": "two"}] if {"g": "one"} in top else None
    files = {
        "job.yaml": text("job", top if "_self_" in top else [*top, "_self_"]),
        "base.yaml": text("base"),
        "g/one.yaml": headers[0] + text("one", inner),
        "g/two.yaml": headers[1] + text("two"),
        "g/sub/leaf.yaml": headers[2] + text("leaf"),
        "e/x.yaml": "# @package _global_\n" + text("x", replaces),
    }
    write(folder, files)
    overrides = override.split()
    with initialize_config_dir(str(folder), version_base=None):
        try:
            expected = flatten(OmegaConf.to_container(real("job", overrides)), "")
        except ConfigCompositionException:
            reject()
    found = merged(
        compose(
            ConfigFile(load(folder / "job.yaml"), [folder]),
            parse_overrides(overrides),
            framework_named("verl").shipped_files,
        ).settings
    )
    assert {key: each.value for key, each in found.items()} == {each.key: each.value for each in expected}
