"""Where `kvrelay bench restore` draws its result."""

from kvrelay.bench.restore import RateResult
from kvrelay.cli.bench import draw_restores
from kvrelay.results import TokenSources

PNG = b"\x89PNG"
POINT = RateResult(
    bytes_per_s=1e6,
    limited=True,
    tie=False,
    seconds={"kv": 2.0, "recompute": 2.0, "auto": 1.1},
    bound_s=1.0,
    auto_tokens=TokenSources(),
    auto_predicted_s=1.0,
)


def test_only_a_plot_that_the_user_named_is_replaced(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "restore.png").write_text("mine")
    draw_restores([POINT], "title", None)
    assert "Drew restore-2.png" in capsys.readouterr().err
    assert mine.read_text() == "mine" and (tmp_path / "restore-2.png").read_bytes().startswith(PNG)
    draw_restores([POINT], "title", mine)
    assert mine.read_bytes().startswith(PNG)
