import numpy as np
import pytest

from examples.finetune_onnx import batches, main, read_pairs


def test_pairs_as_spreadsheets_save_them(tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text('"a" b\u2028c\tyes \r\n\t\r\n\r\n007\tyes\t\t', "utf-8-sig", newline="")
    assert read_pairs(path) == [('"a" b\u2028c', "yes"), ("007", "yes")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_header_quotes_and_split_accents_are_read_as_meant(tmp_path, encoding):
    (path := tmp_path / "pairs.tsv").write_text(
        'Label\tText\n"cafe\u0301"\t"say ""hi"""\ncafé\u00a0\tb\n', encoding
    )
    assert read_pairs(path) == [('say "hi"', "café"), ("b", "café")]


def test_a_pass_has_every_pair_and_a_batch_none_twice():
    drawn = batches(np.arange(10), 4, 7)
    assert drawn.shape == (7, 4)
    assert set(drawn[:3].flat) == set(drawn[3:6].flat) == set(range(10))
    assert {len(set(batch)) for batch in drawn} == {4}


def test_two_spellings_of_a_class_are_refused(tmp_path):
    (path := tmp_path / "pairs.tsv").write_text("a\tyes\nb\tYes.")
    with pytest.raises(SystemExit, match=r"'yes' and 'Yes\.' look alike"):
        main([str(tmp_path / "tuned.onnx"), "--classify", f"--pairs={path}"])


def test_a_file_is_replaced_only_when_asked(tmp_path, capsys):
    (path := tmp_path / "tuned.onnx").write_text("mine")
    with pytest.raises(SystemExit):
        main([str(path)])
    assert "pass --overwrite" in capsys.readouterr().err
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\tb\nc,d", "line 2: expected two texts"),
        (b"a\tb\tc", "line 1: expected two texts"),
        (b"\tb", "line 1: expected two texts"),
        ("é\tb".encode("cp1252"), "can't be read as UTF-8"),
    ],
)
def test_a_bad_file_of_pairs_is_named(tmp_path, content, message):
    (path := tmp_path / "pairs.tsv").write_bytes(content)
    with pytest.raises(SystemExit, match=f"pairs.tsv,? {message}"):
        read_pairs(path)
