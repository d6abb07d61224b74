import json
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.catalog import hub, registry
from vrambench.catalog.model_config import shape_from_config
from vrambench.catalog.models import resolve_model
from vrambench.errors import InputError
from vrambench.spec import ModelShape, codec
from vrambench.spec.families import FAMILIES

SEVEN = "Qwen/Qwen2.5-7B-Instruct"
CONFIG = registry.entries()["Qwen/Qwen3-0.6B"]
PARAMETERS = 596_049_920


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")


def shape(**changes):
    return shape_from_config(CONFIG | changes, "model", "config.json")


def save(folder, document=CONFIG, name="config.json", encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(document), encoding=encoding)
    return folder


def test_the_studys_counts(shared):
    for name, facts in json.loads((shared / "facts" / "study_models.json").read_text()).items():
        facts |= facts["derived_not_published"]
        model, _ = resolve_model(name)
        assert model.parameters == facts["floating_checkpoint_elements"]
        assert model.lora_parameters(64) == facts["all_linear_layer_adapter_elements"]
        assert model.layer_parameters == facts["largest_transformer_layer_elements"]
        assert model.largest_tensor_parameters == facts["largest_weight_tensor_elements"]
        assert model.non_layer_parameters == facts["non_transformer_layer_elements"]


def test_other_models_and_those_in_reports(shared):
    for name, facts in json.loads((shared / "facts" / "other_models.json").read_text())["models"].items():
        assert resolve_model(name) == (shape_from_config(facts, name, name), ())
        assert resolve_model(name)[0].parameters == facts["computed_parameters"]
    reports = (shared / "inputs" / "reports.jsonl").read_text().splitlines()
    assert {json.loads(report)["model_id"] for report in reports} <= registry.entries().keys()


def test_models_of_one_shape_keep_their_own_position_limits():
    names = ("Qwen/QwQ-32B", "Qwen/QwQ-32B-Preview", "Qwen/Qwen2.5-32B")
    assert [resolve_model(name)[0].max_positions for name in names] == [40960, 32768, 131072]


def test_every_bundled_model_has_its_total_and_a_name_of_its_own():
    for group in json.loads(Path(registry.__file__).with_name("models.json").read_text())["models"]:
        for name in group["position_limits"]:
            model, notes = resolve_model(f"/models/{name.partition('/')[2]}")
            assert (model.name, model.decoder_parameters) == (name, group["parameters"])
            assert name in notes[0]
            assert codec.decode(ModelShape, codec.encode(model), name) == model


def test_what_stored_jobs_hash_stays_the_same():
    assert codec.encode(resolve_model("microsoft/Phi-4-mini-instruct")[0], identity=True) == {
        "model_type": "phi3",
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "layers": 32,
        "heads": 24,
        "kv_heads": 8,
        "head_dim": 128,
        "vocab_size": 200064,
        "tied_embeddings": True,
        "max_positions": 131072,
        "fused_projections": True,
    }


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("/models/Qwen2.5-7B-Instruct/", SEVEN),
        ("/hf/hub/models--Qwen--Qwen2.5-7B-Instruct/snapshots/a09a3545", SEVEN),
        ("models--Qwen--Qwen2.5-7B-Instruct/snapshots/…", SEVEN),
        ("$HOME/modelscope/Qwen/Qwen2___5-7B-Instruct", SEVEN),
        ("D:\\models\\Qwen--Qwen2.5-7B-Instruct", SEVEN),
        ("/ckpt/qwen2_5_7b_instruct/global_step_40/actor/huggingface", SEVEN),
        ("/out/Qwen2.5-7B-Instruct-sft-step-200", SEVEN),
        ("/out/multiturn-sft-qwen-2.5-7b-instruct/global_step_372", SEVEN),
        ("/out/Qwen2.5-7B-Instruct-ColdStart-Epoch3", SEVEN),
        ("/m/qwen2_5_1_5b", "Qwen/Qwen2.5-1.5B"),
        ("qwen/Qwen3-4B", "Qwen/Qwen3-4B"),
        ("/m/qwen3_4b", "Qwen/Qwen3-4B"),
        ("/m/qwen3_8b_base", "Qwen/Qwen3-8B-Base"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B-Instruct"),
        ("unsloth/gemma-2-2b-it", "google/gemma-2-2b-it"),
    ],
)
def test_paths_resolve_and_say_so(name, known):
    model, notes = resolve_model(name)
    assert model == resolve_model(known)[0]
    assert known in notes[0]


@pytest.mark.parametrize(
    "name",
    [
        "Qwen/Qwen2.5-15B-Instruct",
        "Qwen/Qwen2.5-8B",
        "Qwen/Qwen3.5-5B",
        "Qwen/Qwen3-17B",
        "Qwen/Qwen3-30B",
        "Qwen/Qwen2.5-7B-Instruct-GGUF",
        "/m/Qwen3-8B-pruned-4B",
        "/m/Qwen3-32B/distilled",
        "microsoft/phi-4-mini",
        "google/gemma-2-2-2b",
    ],
)
def test_a_near_name_is_refused_with_suggestions(name):
    with pytest.raises(InputError, match=r"unknown model.*(Did you mean \w|distilled).*--model"):
        resolve_model(name)


@given(st.text(max_size=40) | st.just("a" * 5000))
def test_any_name_gives_a_shape_or_an_input_error(name):
    with pytest.raises(InputError):
        resolve_model(name + "?")


def test_local_files_win_over_names(tmp_path):
    folder = save(tmp_path / "Qwen2.5-7B-Instruct", encoding="utf-16")
    save(tmp_path / "step" / "actor" / "huggingface")
    save(tmp_path / "lora", {"base_model_name_or_path": str(folder)}, "adapter_config.json")
    for path in (folder, folder / "config.json", tmp_path / "step", tmp_path / "lora"):
        assert resolve_model(str(path))[0].parameters == PARAMETERS


def test_a_model_that_transformers_downloaded(tmp_path):
    folder = tmp_path / "hub" / "models--lab--mine"
    save(folder / "snapshots" / "abc")
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("abc")
    assert resolve_model("lab/mine")[0].parameters == resolve_model(str(folder))[0].parameters == PARAMETERS


@pytest.fixture
def hub_server(monkeypatch):
    """A Hub on the loopback interface. Yields the paths that were asked for."""
    asked, released = [], threading.Event()
    answers = {
        "mine": (200, json.dumps(CONFIG)),
        "portal": (200, "<html>"),
        "gated": (401, ""),
        "busy": (503, ""),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            model = self.path.split("/")[2]
            if model == "silent":
                released.wait(5)
                return
            status, body = answers.get(model, (307, ""))
            self.send_response(status)
            self.send_header("Location", "/lab/mine/resolve/main/config.json")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        released.set()
        server.shutdown()


def test_the_hub_is_asked_once_and_only_for_the_config(hub_server, monkeypatch):
    assert resolve_model("lab/mine")[0].parameters == PARAMETERS
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve_model("lab/mine")[0].parameters == PARAMETERS
    assert hub_server == ["/lab/mine/resolve/main/config.json"]


def test_the_hub_wins_over_a_guess_from_the_name(hub_server):
    assert resolve_model("lab/Qwen2.5-7B-sft")[0].parameters == PARAMETERS


@pytest.mark.parametrize(
    ("model", "reason"),
    [("gated", "HF_TOKEN"), ("busy", "503"), ("portal", "not JSON"), ("silent", "not answer|not be reached")],
)
def test_the_hubs_failures_are_named(hub_server, monkeypatch, model, reason):
    if model == "silent":
        monkeypatch.setattr(hub, "DEADLINE_SECONDS", 0.1)
    with pytest.raises(InputError, match=reason):
        resolve_model(f"lab/{model}")


def test_a_bundled_model_imports_nothing_heavy():
    code = (
        "import sys; from vrambench.catalog import devices, models; models.resolve_model('qwen/Qwen3-4B');"
        "devices.resolve_device('H100'); print(*{'huggingface_hub', 'numpy', 'pynvml'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "novel"}, "approximate"),
        ({"model_type": "novel", "mamba_d_state": 16}, "State-space"),
        ({"vision_config": {}}, "vision tower"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised (hqq)"),
    ],
)
def test_what_is_not_modelled_is_named(changes, words):
    model = shape(**changes)
    assert words in " ".join(model.unmodelled)
    assert model.parameters == pytest.approx(PARAMETERS, rel=0.001)
    assert codec.encode(model, identity=True) == codec.encode(replace(model, unmodelled=()), identity=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_hidden_layers": -2}, "num_hidden_layers is -2"),
        ({"vocab_size": "big"}, "vocab_size is 'big'"),
        ({"tie_word_embeddings": "false"}, "not true or false"),
        ({"num_key_value_heads": 5}, "do not divide"),
        ({"model_type": "bert"}, "only decoders"),
    ],
)
def test_a_bad_config_is_refused(changes, words):
    with pytest.raises(InputError, match=f"config.json.*{words}"):
        shape(**changes)


KEYS = [*registry.entries()["deepseek-ai/DeepSeek-V3"], "text_config", "layer_types", "mlp_only_layers"]
VALUES = st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.lists(st.integers()) | st.just({})


@given(
    st.sampled_from(sorted(registry.entries())),
    st.sampled_from(sorted(FAMILIES)),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
)
def test_any_config_gives_consistent_counts_or_an_input_error(name, model_type, changes):
    try:
        model = shape_from_config(registry.entries()[name] | {"model_type": model_type} | changes, "m", "f")
    except InputError:
        return
    assert 0 < model.layer_parameters <= model.all_layer_parameters <= model.layers * model.layer_parameters
    assert model.largest_tensor_parameters < model.parameters
    assert 0 <= model.lora_parameters(8, ("q_proj",)) <= model.lora_parameters(8)
    assert 0 <= model.kv_elements_per_token(8) <= model.kv_elements_per_token()
    assert hash(model) == hash(replace(model))


def test_experts_latents_and_linear_attention():
    moe, latent, hybrid = (
        resolve_model(name)[0] for name in ("Qwen3-30B-A3B", "DeepSeek-V2-Lite", "Qwen3.5-27B")
    )
    assert moe.active_intermediate_size == 8 * 768
    assert moe.largest_tensor_parameters == 128 * 2 * 768 * 2048
    assert latent.active_intermediate_size == (6 + 2) * 1408
    assert latent.kv_elements_per_token(4) == 27 * (512 + 64)
    assert hybrid.kv_elements_per_token() == 2 * 16 * 4 * 256
    assert hybrid.caches(2)[1] == (48, 0, 0, (2 * 2048 + 6144) * 3 // 2, 24 * 128 * 128)
