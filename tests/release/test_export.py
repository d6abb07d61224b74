import pytest
from huggingface_hub import DatasetCard

from tests.needs import need_modules
from tests.release.conftest import SAMPLE
from tests.release.evidence import SECRETS, tree, write_seeds
from vrambench.release.verify import verify_release


@pytest.fixture
def export(cli, tmp_path):
    runs = write_seeds(tmp_path / "runs")
    return lambda *flags: cli("release", "export", runs, runs / "seed-1", "-o", tmp_path / "out", *flags)


def test_datasets_opens_every_config(export, tmp_path, monkeypatch):
    need_modules("datasets")
    import datasets

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    built = export("--json").json
    tables = {
        name: datasets.load_dataset(str(tmp_path / "out"), name, split="train", cache_dir=str(tmp_path / "c"))
        for name in (None, "runs", "configurations", "stage_peaks")
    }
    assert [len(table) for table in tables.values()] == [1483, 1483, 501, built["stage_peaks"]]
    assert tables["runs"].features["observed_peak_mib"].dtype == "float64"
    text = repr([table.to_dict() for table in tables.values()]).encode()
    assert b"~/models/qwen" in text and [secret for secret in SECRETS if secret in text] == []


def test_the_card_has_configs_credit_and_licence(export, tmp_path):
    result = export("--data", SAMPLE, "--repo", "lab/runs", "--credit", "Ada <b>[L](x)")
    assert f"hf upload lab/runs {tmp_path / 'out'} . --repo-type dataset" in result.out
    card = DatasetCard((tmp_path / "out/README.md").read_text(encoding="utf-8"))
    assert card.data.license == "mit"
    assert all((tmp_path / "out" / config["data_files"]).is_file() for config in card.data["configs"])
    for words in ("31 measured runs", "24 runs were measured by Ondřej Kobza", "10.57967/hf/10780"):
        assert words in card.text
    assert r"Ada \<b\>\[L\](x)" in card.text and "Permission is hereby granted" in card.text


def test_evidence_goes_along_only_when_asked_for(export, tmp_path):
    export("--data", SAMPLE)
    without = tree(tmp_path / "out")
    assert verify_release(tmp_path / "out").passed and b"evidence/" not in without["manifest.json"]
    name = export("--data", SAMPLE, "--archive", "--json").json["archive"]["path"]
    files = tree(tmp_path / "out")
    assert verify_release(tmp_path / "out").passed and files.keys() - without.keys() == {name}
    assert all(files[name] == without[name] for name in files if name.endswith(".parquet"))
