"""The page in Chromium, served and exported, against the command line."""

import json
import lzma
import shlex
from pathlib import Path

import pytest

from benchmarks import browser as hosts
from benchmarks.browser import PYODIDE, ROOT, open_page, settle
from tests.needs import lacking, need_modules, need_programs
from vrambench.frameworks.base import frameworks
from vrambench.spec.forecast import duration, gib

pytestmark = pytest.mark.slow

UTILIZATION, VERL = '[id="set-rollout.utilization"]', "python -m verl.trainer.main_ppo"
EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def browser():
    need_programs("chromium")
    need_modules("playwright")
    with hosts.chromium() as started:
        yield started


@pytest.fixture(scope="module", params=["served", "static"])
def visit(request, browser, tmp_path_factory):
    """One visit for each way, since Pyodide takes seconds to start."""
    folder, way = tmp_path_factory.mktemp("page"), request.param
    if way == "static" and not PYODIDE.is_dir():
        lacking("Pyodide is not here; `npm ci` brings it")
    errors, requests = [], []

    def prepare(page):
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda dialog: errors.append(dialog.message))
        page.context.on("request", requests.append)

    with (
        hosts.served(VRAMBENCH_HOME=str(folder))
        if way == "served"
        else hosts.exported(folder / "site") as url
    ):
        page = open_page(browser, url, prepare=prepare)
        settle(page)
        first = (
            page.inner_text("#answer"),
            page.text_content("#progress-words"),
            [each.url for each in requests],
        )
        yield page, way, first
        page.context.close()
    assert not errors
    assert all(each.url.startswith(url) for each in requests)
    assert way == "served" or all(each.method == "GET" and "?" not in each.url for each in requests)


@pytest.fixture
def page(visit):
    page = visit[0]
    page.set_viewport_size({"width": 1280, "height": 900})
    page.click("#to-forecast")
    page.select_option("#examples", "0")
    settle(page)
    return page


@pytest.fixture
def agrees(visit, cli, tmp_path, monkeypatch):
    """Run the command that the page shows, and compare the page with its JSON."""
    page, way, _ = visit
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if way == "static":  # where no trainer is installed
        monkeypatch.setattr("vrambench.frameworks.request.installed_version", lambda name: None)

    def check():
        settle(page)
        assert page.is_visible("#answer"), page.inner_text("#problem")
        arguments = shlex.split(page.locator("#copies pre").last.inner_text().replace("\\\n", " "))[1:]
        if text := page.input_value("#text"):
            Path(arguments[1]).write_text(text)
        result = cli(*arguments, "--json")
        assert result.code == 0, result.err
        expected = result.json
        capacity, facts = expected["job"]["device"]["capacity_mib"], page.inner_text("#facts")
        stages = page.eval_on_selector_all(
            ".stage",
            "all => all.map(row => [row.name, row.querySelector('.size').innerText.split(' ').pop()])",
        )
        assert stages == [
            [name, gib(part["peak_mib"], capacity)] for name, part in expected["stages"].items()
        ]
        assert " to ".join(map(gib, expected["interval_mib"])) in facts
        assert page.locator("#verdict .headline.good").count() == (
            expected["safe"] and not expected["unmodelled"]
        )
        assert not expected["safe"] or duration(expected["time"]["step_s"]) in facts
        return expected

    return check


def enter(page, selector, text):
    page.fill(selector, text)
    page.press(selector, "Enter")


def drop(page, files):
    page.evaluate(
        """(files) => {
            const dataTransfer = new DataTransfer();
            for (const [name, bytes] of files)
                dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        [[name, list(data)] for name, data in files.items()],
    )
    page.wait_for_selector(f"#files >> text={next(iter(files))}")


def test_a_first_visit_shows_a_forecast_and_waits_for_no_chart_library(visit):
    _, way, (answer, progress, requested) = visit
    assert "Fits" in answer and "8 x H100-80GB" in answer
    assert way == "served" or progress == "Making the first forecast"
    assert not any("plotly" in url or "benchmark" in url for url in requested)


@pytest.mark.parametrize("example", range(5))
def test_an_example_has_the_command_lines_numbers(example, page, agrees):
    page.select_option("#examples", str(example))
    agrees()


def test_a_model_and_a_card_are_enough_in_every_framework(page, agrees):
    page.click("#from-model")
    enter(page, "#model", "Qwen/Qwen2.5-3B-Instruct")
    for framework in frameworks():
        page.select_option("#framework", framework.name)
        assert agrees()["job"]["framework"] == framework.name


def test_the_answer_follows_the_keyboard_and_each_change_can_be_undone(page, agrees):
    page.select_option("#gpu", "H200")
    page.focus('[id="slide-rollout.utilization"]')
    for _ in range(2):
        page.keyboard.press("ArrowRight")
        settle(page)
    assert page.evaluate("document.activeElement.id") == "slide-rollout.utilization"
    enter(page, "#set-gpus", "16")
    page.get_by_label("Parameter offload").first.press("Space")
    job = agrees()["job"]
    assert (job["device"]["name"], job["gpus"], job["rollout"]["utilization"]) == ("H200", 16, 0.7)
    assert job["trainer"]["param_offload"]
    page.click("#undo")
    assert not agrees()["job"]["trainer"]["param_offload"]
    page.click("#reset")
    assert agrees()["job"]["gpus"] == 8 and page.input_value(UTILIZATION) == "0.6"


def test_a_plan_is_compared_copied_applied_and_undone(page, agrees, cli):
    page.select_option("#examples", "1")
    assert not agrees()["safe"]
    page.wait_for_selector("#plan[aria-busy=false]")
    option = cli("plan", "too_big.sh", "--gpu", "A100-80GB", "--json").json["options"][0]
    page.click("text=Compare them")
    assert gib(option["peak_mib"]) in page.inner_text("tr:has(th:text-is('Peak, GiB'))")
    page.get_by_label("Copy option 1").click()
    page.wait_for_selector("text=Copied")
    assert page.evaluate("navigator.clipboard.readText()").replace("\\", "").split() == option["overrides"]
    page.get_by_label("Apply option 1").click()
    applied = agrees()
    assert applied["safe"] and applied["peak_mib"] == option["peak_mib"]
    page.click("#plan >> text=Undo")
    assert not agrees()["safe"]


def test_a_cell_of_the_map_moves_the_job_there(page, agrees):
    page.select_option("#examples", "2")
    settle(page, searches=True)
    assert page.locator(".cell.present").count() == 1
    cell = page.locator(".cell.good:not(.present)").first
    words = cell.inner_text()
    cell.click()
    expected = agrees()
    assert gib(expected["peak_mib"]) in words and duration(expected["time"]["step_s"]) in words
    assert page.locator("#near a[href^='https://']").count()


def test_a_crash_is_diagnosed_and_a_healthy_log_stands_beside_its_forecast(page, agrees, cli, healthy_log):
    page.fill("#text", (EXAMPLES / "crash.log").read_text())
    agrees()
    expected = cli("diagnose", "pasted.txt", "--json").json
    assert all(each in page.inner_text("#diagnosis") for each in (expected["evidence"], *expected["advice"]))
    drop(page, {"run.log.xz": lzma.compress(healthy_log.encode("utf-16"))})
    page.select_option("#problem select", "A100-40GB")
    expected = agrees()["logged"]["max_memory_allocated_gib"]
    assert f"{expected:.1f}\t19.5" in page.inner_text("#beside")


def test_a_notebook_is_read(page, agrees):
    code = (
        "from trl import GRPOConfig, GRPOTrainer\n"
        "GRPOTrainer('Qwen/Qwen2.5-1.5B', args=GRPOConfig(max_completion_length=640)).train()"
    )
    cells = [{"cell_type": "code", "source": code.splitlines(True), "outputs": [], "metadata": {}}]
    page.set_input_files(
        "#picker",
        {"name": "a.ipynb", "mimeType": "", "buffer": json.dumps({"cells": cells, "nbformat": 4}).encode()},
    )
    page.wait_for_selector("#files >> text=a.ipynb")
    assert agrees()["job"]["lengths"]["max_response"] == 640


def test_what_is_missing_is_asked_for_in_place(page):
    page.fill(
        "#text",
        f"source conf/env.sh\n{VERL} actor_rollout_ref.model.path=$MODEL trainer.n_gpus_per_node=${{N:-2}}",
    )
    enter(page, "#problem [name=MODEL]", "/data/mine")
    page.wait_for_selector("#problem >> text=unknown model")
    shape = {"model_type": "llama", "hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
    shape |= {"intermediate_size": 4096, "vocab_size": 32000, "max_position_embeddings": 4096}
    drop(page, {"config.json": json.dumps(shape).encode(), "env.sh": b"N=4\n"})
    page.wait_for_selector("#job >> text=config.json on 4 x H100-80GB")


def test_bad_input_has_the_command_lines_message_and_is_kept(page, cli, tmp_path, monkeypatch):
    enter(page, "#set-gpus", "many")
    page.wait_for_selector("#problem >> text=whole number")
    assert page.input_value("#set-gpus") == "many" and not page.is_visible("#answer")
    text = "#!/bin/bash\nif then fi ("
    page.fill("#text", text)
    settle(page)
    monkeypatch.chdir(tmp_path)
    Path("pasted.txt").write_text(text)
    assert f"error: {page.inner_text('#problem .headline p')}\n" == cli("predict", "pasted.txt").err
    page.evaluate(
        """() => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(41e6)], "huge.log"));
            document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
        }"""
    )
    page.wait_for_selector("#problem >> text=huge.log is larger than 40 MB")
    assert page.input_value("#text") == text


def test_pasted_text_stays_text(page):
    markup = "<img src=x onerror=alert(1)><i id=injected>"
    log = (EXAMPLES / "crash.log").read_text().replace("/models/", f"/{markup}/").replace("Tried to", markup)
    script = (
        f"{VERL} actor_rollout_ref.model.path=Qwen/Qwen2.5-3B '+actor_rollout_ref.rollout.x=\"{markup}\"'"
    )
    for text in (log, script, f"{VERL} 'actor_rollout_ref.model.path=\"{markup}\"'"):
        page.fill("#text", text)
        settle(page)
        assert "<img src=x" in page.text_content("#results")
        assert page.locator("main img, #injected").count() == 0


def test_a_link_restores_the_job_in_place_of_another(page, agrees):
    enter(page, UTILIZATION, "0.45")
    before = agrees()
    page.click("#share")
    link = page.inner_text("#link pre")
    page.select_option("#examples", "2")
    page.goto(link)
    page.wait_for_selector("#files >> text=shared-job.json")
    assert agrees()["stages"] == before["stages"]
    assert "DATA_DIR" not in page.input_value("#text")
    page.goto(link[:-20])
    page.wait_for_selector("#problem >> text=the link is damaged")


def test_only_the_last_of_many_quick_changes_stays(page, agrees):
    page.select_option("#goal", "cost")
    page.evaluate(
        """async (selector) => {
            for (const value of ["0.9", "x", "0.2", "0.85", "0.35"]) {
                Object.assign(document.querySelector(selector), { value }).dispatchEvent(new Event("change"));
                await new Promise((resolve) => setTimeout(resolve, 5));
            }
        }""",
        UTILIZATION,
    )
    assert agrees()["job"]["rollout"]["utilization"] == 0.35
    page.select_option("#goal", "changes")
    page.wait_for_selector("#plan[aria-busy=false]")
    assert page.input_value(UTILIZATION) == "0.35" and "To use the room" in page.inner_text("#plan")


def test_a_search_that_hangs_holds_up_no_forecast_and_is_never_shown(page, agrees):
    settle(page, searches=True)
    page.evaluate(
        """() => {
            const [post, get] = [Worker.prototype.postMessage, fetch];
            const hold = (text, go) => (text?.includes('"want":"plan"') ? (window.release = go) : go());
            Worker.prototype.postMessage = function (data) {
                hold(data.request, () => post.call(this, data));
            };
            window.fetch = (url, init) =>
                new Promise((resolve) => hold(init?.body, () => resolve(get(url, init))));
            window.restore = () => { [Worker.prototype.postMessage, window.fetch] = [post, get]; };
        }"""
    )
    enter(page, UTILIZATION, "0.95")
    page.wait_for_function("() => Boolean(window.release)")
    enter(page, UTILIZATION, "0.5")
    assert agrees()["safe"]
    page.evaluate("() => { restore(); release(); }")
    page.wait_for_selector("#plan[aria-busy=false]")
    assert "To use the room" in page.inner_text("#plan")


def test_the_benchmark_has_each_leaderboard_and_the_runs_with_their_credit(page):
    page.click("#to-benchmark")
    page.wait_for_selector("#plot .point")
    boards = [json.loads(path.read_text()) for path in ROOT.glob("baselines/**/leaderboard.json")]
    for track, rows in (each for board in boards for each in board["tracks"].items()):
        page.select_option("#track", track)
        methods = page.locator("#board td:nth-child(2)").all_inner_texts()
        assert [name.split(" (")[0] for name in methods] == [row["method"].split(" (")[0] for row in rows]
    page.select_option("[data-filter=source]", "RLVRAMBench")
    page.fill("#search", "phi")
    assert all("Phi" in row for row in page.locator("#runs tbody th").all_inner_texts())
    plotted = int(page.inner_text("#count").split(" and ")[1].split()[0])
    page.wait_for_function(
        "(count) => document.querySelectorAll('#plot .point').length === count", arg=plotted
    )
    assert plotted and "Kobza" in page.inner_text("#credit")


def test_at_a_phones_width_nothing_overflows_and_every_control_has_a_name(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.select_option("#examples", "3")
    settle(page, searches=True)
    for view in ("forecast", "benchmark"):
        page.click(f"#to-{view}")
        page.wait_for_function("() => document.documentElement.scrollWidth <= 360", timeout=20_000)
    unnamed = page.eval_on_selector_all(
        "input:not([hidden]), select, textarea, button",
        "all => all.filter(e => !(e.labels.length || e.ariaLabel || e.matches('button:not(:empty)')))"
        ".map(e => e.outerHTML)",
    )
    assert unnamed == []
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
