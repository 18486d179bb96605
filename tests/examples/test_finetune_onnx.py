import pytest

from examples.finetune_onnx import read_pairs


def test_pairs_as_spreadsheets_save_them(tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text('"a" b\u2028c\tyes \r\n\t\r\n\r\n007\tyes\t\t', "utf-8-sig", newline="")
    assert read_pairs(path) == [('"a" b\u2028c', "yes"), ("007", "yes")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\tb\nc,d", "line 2: expected two texts"),
        (b"a\tb\tc", "line 1: expected two texts"),
        (b"\tb", "line 1: expected two texts"),
        ("a\tb".encode("utf-16"), "can't be read as UTF-8"),
    ],
)
def test_a_bad_file_of_pairs_is_named(tmp_path, content, message):
    (path := tmp_path / "pairs.tsv").write_bytes(content)
    with pytest.raises(SystemExit, match=f"pairs.tsv,? {message}"):
        read_pairs(path)
