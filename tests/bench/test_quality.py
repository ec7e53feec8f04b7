import pytest

from kvrelay.bench import quality


def test_a_text_in_another_encoding_is_refused_by_name(tmp_path, monkeypatch, capsys):
    (book := tmp_path / "book.txt").write_text("café au lait", "cp1252")
    monkeypatch.setattr("sys.argv", ["quality", str(book)])
    with pytest.raises(SystemExit, match="2"):
        quality.main()
    assert "FILE is not UTF-8 text" in capsys.readouterr().err
