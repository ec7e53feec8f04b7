"""Files are read alike however an editor saved them, and a file that is not text is named."""

import pytest

from kvrelay.cli.reading import read_text
from kvrelay.errors import InvalidRequestError

TEXT = "Où est-ce?\n\nsecond\u2028half\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_encoding_and_line_endings_do_not_change_the_text(tmp_path, encoding, newline):
    (file := tmp_path / "saved.txt").write_text(TEXT, encoding, newline=newline)
    assert read_text(file) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [("café au lait".encode("cp1252"), "invalid continuation byte"), (TEXT.encode("utf-16")[:-1], "truncated data")],
)
def test_undecodable_bytes_are_refused_with_the_file_and_the_cause(tmp_path, content, cause):
    (file := tmp_path / "saved.txt").write_bytes(content)
    with pytest.raises(InvalidRequestError, match=rf"saved\.txt is not UTF-8 or UTF-16 text.*{cause}"):
        read_text(file)
