"""Where `kvrelay bench restore` draws its result."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from typer.testing import CliRunner

from kvrelay.cli.app import app


def test_only_a_plot_that_the_user_named_is_replaced(tmp_path, monkeypatch):
    @asynccontextmanager
    async def no_workers(*_):
        yield SimpleNamespace(prompt=[0])

    async def no_points(*_):
        return []

    monkeypatch.setattr("kvrelay.bench.pair.running_pair", no_workers)
    monkeypatch.setattr("kvrelay.bench.restore.sweep", no_points)
    monkeypatch.setattr("kvrelay.bench.restore.plot_restores", lambda points, title, path: path.write_text("plot"))
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "restore.png").write_text("mine")
    assert "Drew restore-2.png" in CliRunner().invoke(app, ["bench", "restore"], catch_exceptions=False).stderr
    assert (mine.read_text(), (tmp_path / "restore-2.png").read_text()) == ("mine", "plot")
    CliRunner().invoke(app, ["bench", "restore", "--plot=restore.png"])
    assert mine.read_text() == "plot"
