"""What `predict` and `plan` show without `--verbose`, and what a notebook shows."""

import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vrambench
from tests.jobs import jobs, level
from vrambench.catalog.study import LEVELS
from vrambench.catalog.workloads import WORKLOADS
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import forecast, forecast_reading
from vrambench.report.assumptions import sift
from vrambench.report.forecast import print_forecast
from vrambench.report.terms import named_terms, stacked
from vrambench.spec import Reading, Stage, StageForecast
from vrambench.spec.forecast import gib

ROOT = Path(__file__).parents[2]
SCRIPT = (ROOT / "examples/train.sh", "--gpu", "H100")


def sifted(job, assumed):
    reading = Reading(job, assumed)
    return sift(forecast_reading(reading), reading, shipped())


def test_the_same_assumption_is_shown_only_where_it_could_change_the_verdict():
    assumed = {"rollout.utilization": "Assumed."}
    assert not [each for each in sifted(level("c0"), assumed).deciding if "Assumed." in each]
    roomier = forecast(level("c3").changed({"rollout.utilization": 0.91}))
    said = f"Assumed. With 0.91: does not fit ({roomier.peak_mib / 1024:.1f} GiB)."
    assert said in sifted(level("c3"), assumed).deciding


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("trainer.param_offload", False),
        ("rollout.enforce_eager", False),
        ("trainer.optimizer", False),
        ("trainer.fused_optimizer", False),
        ("source.0", True),  # it cannot be tried
        ("trainer.critic.model", True),
        ("option.saving", False),
    ],
)
def test_each_kind_of_assumption(path, shown):
    found = sifted(level("c2"), {path: "Assumed."})
    assert any(each.startswith("Assumed.") for each in found.deciding) == shown


def test_a_switch_is_tried_the_other_way():
    (said,) = [
        each for each in sifted(level("c5"), {"trainer.param_offload": "Off."}).deciding if "Off." in each
    ]
    assert said.startswith("Off. The other way: fits (")


def test_an_uncounted_saving_matters_to_a_job_that_does_not_fit():
    assert "A saving." in sifted(level("c5"), {"option.saving": "A saving."}).deciding


def test_the_lengths_are_shown_where_the_verdict_turns_on_them():
    assert any("Prompts average" in each for each in sifted(level("c3"), {}).deciding)
    assert sifted(level("c0"), {}).deciding == []


@settings(max_examples=25)
@given(jobs(), st.data())
def test_any_field_may_be_assumed_and_every_assumption_is_accounted_for(job, data):
    document = job.to_dict()
    paths = [*document, *(f"{a}.{b}" for a, part in document.items() if isinstance(part, dict) for b in part)]
    reading = Reading(job, {path: path for path in data.draw(st.lists(st.sampled_from(paths), max_size=6))})
    result = forecast_reading(reading)
    found = sift(result, reading, shipped())
    assert len(found.versions) + len(found.deciding) + found.hidden == len(result.assumptions)


@pytest.mark.parametrize("command", ["predict", "plan"])
def test_verbose_has_the_rest_and_the_versions_are_always_said(cli, command):
    said = cli("predict", *SCRIPT, "--json").json["assumptions"]
    brief, verbose = cli(command, *SCRIPT).out, cli(command, *SCRIPT, "--verbose").out
    assert all(each in verbose for each in said)
    assert f"--verbose shows {sum(each not in brief for each in said)} more" in brief
    assert "max_num_batched_tokens" not in brief and "--vllm-version" in brief
    assert "MiB" not in brief + verbose


def test_the_few_terms_add_up_to_the_peak(cli):
    shown = cli("predict", *SCRIPT).out.split("GiB:\n")[1].split("\n\n")[0].splitlines()
    peak = cli("predict", *SCRIPT, "--json").json["peak_mib"] / 1024
    assert len(shown) <= 6 and sum(float(line.split()[0]) for line in shown) == pytest.approx(peak, abs=0.3)


def test_a_plugins_terms_are_named_and_grouped(capsys):
    terms = {"vllm_radix_tree": 900.0, "draft_kv_cache": 700.0, "vllm_weights": 500.0, "a_{b}": 300.0}
    result = replace(forecast(level()), stages={Stage.ROLLOUT: StageForecast(2400, terms)})
    assert [(term.name, term.group.title) for term in named_terms(result, Stage.ROLLOUT)] == [
        ("vLLM's radix tree", "overhead"),
        ("draft kv cache", "KV cache"),
        ("vLLM's weights", "engine weights"),
        ("a {b}", "overhead"),
    ]
    assert sum(stacked(result, Stage.ROLLOUT).values()) == 2400
    print_forecast(result)
    assert "0.879 vLLM's radix tree" in capsys.readouterr().out


@given(st.integers(0, 200_000), st.integers(2, 3000))
def test_two_sizes_that_differ_never_read_the_same(mib, more):
    assert gib(mib, mib + more) != gib(mib + more, mib)
    assert float(gib(more)) > 0


class Tags(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.names.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_repr_is_one_line():
    result = forecast(level("c2"))
    assert repr(result) == (
        f"<Forecast within_margin, safe: {result.peak_mib / 1024:.1f} of 40.0 GiB in weight_sync; "
        "Qwen/Qwen2.5-3B-Instruct on 2 x A100-40GB>"
    )
    assert "not safe" in repr(forecast(level("c2").changed({"host_memory_mib": 1024})))


def test_a_notebook_gets_users_text_as_text():
    odd = "<img src=x> & $a$"
    reading = Reading(level("c2").changed({"model.name": odd}), {"model": odd}, (odd,))
    shown = Tags(forecast_reading(reading)._repr_html_())
    assert shown.names <= {"div", "span", "details", "summary", "ul", "li"}
    assert shown.text.count(odd) == 3 and "Not safe" in shown.text and "Fits" not in shown.text


def test_a_notebook_gets_a_plans_overrides():
    plan = vrambench.plan(config="c5", min_gpus=True)
    text = Tags(plan._repr_html_()).text
    assert "\n" not in repr(plan) and len(repr(plan)) < 200
    assert all(each in text for option in plan.options for each in option.overrides)
    assert "Does not fit" in text and "The fewest GPUs" in text


def test_the_notebook_view_needs_no_other_library():
    code = "import sys, vrambench; vrambench.predict(config='c2')._repr_html_(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rich", "jinja2", "markupsafe", "matplotlib", "numpy"} & set(loaded)


def not_installed(package):
    raise PackageNotFoundError(package)


def test_the_readmes_output_is_current(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("importlib.metadata.version", not_installed)  # as after a plain `pip install .`
    readme = (ROOT / "README.md").read_text()
    ((command, shown),) = re.findall(r"^```console\n\$ vrambench (.*?)\n(.*?)^```$", readme, re.DOTALL | re.M)
    now = cli(*command.split()).out
    assert shown == now, f"Paste this into README.md:\n{now}"


def test_the_manuals_levels_and_workloads_are_the_catalogues():
    page = (ROOT / "docs/forecasting.md").read_text()
    for name, each in LEVELS.items():
        assert f"| `{name}` | {each.micro_batch} | {each.utilization:.2f} | {each.param_offload} |" in page
    for name, load in WORKLOADS.items():
        row = (
            load.max_prompt,
            load.max_response,
            load.batch_size,
            load.max_num_seqs,
            load.logprob_micro_batch,
        )
        assert f"| `{name}` | {' | '.join(f'{size:,}' for size in row)} |" in page
