import pytest

from tests.report.html.reading import parse
from vrambench.report.html import drawing, forecast


@pytest.fixture
def report(cli, tmp_path, monkeypatch):
    """Run `vrambench report` in an empty folder, and give the page."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = cli("report", *arguments, "--output", "page.html")
        assert result.code == 0, result.err
        return parse((tmp_path / "page.html").read_text(encoding="utf-8"))

    return run


@pytest.fixture
def refused(cli, tmp_path, monkeypatch):
    """Run it on bad input, and give the message."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = cli("report", *arguments)
        assert (result.code, result.out) == (2, "")
        assert not (tmp_path / "report.html").exists()
        return result.err

    return run


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes nearly all of a page's time, so tests of its words and tables leave it out."""
    monkeypatch.setattr(
        forecast, "speed_of", lambda _: None
    )  # and the search for costs, unless it is asked for
    monkeypatch.setattr(drawing, "_svg", lambda *_: b'<svg viewBox="0 0 1 1"/>')
