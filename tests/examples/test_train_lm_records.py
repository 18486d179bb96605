"""The forms that the language-model example's data comes in, and what each field means."""

import gzip
import json

import lm.records
import pytest

from .language_models import RECORDS, TEMPLATE, chat, shown, tiny_model, write_records

PAIR = {"prompt": "q", "answer": "x"}
USER, REPLY, AGAIN, LAST = chat("q", "x", "r", "y")["messages"]
ONE, SYSTEM, SECOND = "u:q$\na:[x$]", "s:z$\nu:q$\na:[x$]", "u:q$\na:x$\nu:r$\na:[y$]"


@pytest.fixture
def read(tmp_path):
    return lambda *records: lm.records.read(write_records(tmp_path / "data.jsonl", records))


def sharegpt(**turns):
    return {"conversations": [{"from": name, "value": text} for name, text in turns.items()]}


@pytest.mark.parametrize(
    ("record", "learnt"),
    [
        ({"text": "q"}, "$[q$]"),
        (PAIR | {"weight": 1, "label": True, "train": True}, "q[x$]"),
        (PAIR | {"system": "z"}, SYSTEM),
        ({"messages": [{"role": "developer", "content": "z"}, USER, REPLY]}, SYSTEM),
        ({"messages": [USER], "completion": "x"}, ONE),
        ({"messages": [USER], "completion": [REPLY]}, ONE),
        ({"messages": [USER, REPLY], "completion": "x"}, ONE),
        ({"messages": [USER, REPLY | {"train": False}, AGAIN, LAST]}, SECOND),
        ({"messages": [USER, REPLY | {"loss": False}, AGAIN, LAST]}, SECOND),
        ({"messages": [USER, REPLY | {"loss_scale": 0}, AGAIN, LAST]}, SECOND),
        ({"prompt": [USER, REPLY, AGAIN], "completion": [LAST]}, SECOND),
        ({"prompt": "q", "completion": [REPLY]}, ONE),
        (sharegpt(system="z", human="q", gpt="x"), SYSTEM),
        ({"instruction": "q", "input": "", "output": "x", "system": "z"}, SYSTEM),
        ({"instruction": "q", "input": "i", "output": "x"}, "u:q\n\ni$\na:[x$]"),
        ({"instruction": "q", "context": "i", "response": "x"}, "u:q\n\ni$\na:[x$]"),
        ({"instruction": "r", "output": "y", "history": [["q", "x"]]}, ONE + "\nu:r$\na:[y$]"),
    ],
)
def test_each_form_is_learnt_as_meant(read, record, learnt, capsys):
    assert shown(read(record).values()) == [learnt]
    assert not capsys.readouterr().err


def test_alpaca_needs_no_chat_template(read):
    records = read({"instruction": "q", "input": "i", "output": "x"}).values()
    expected = "### Instruction:\nq\n\n### Input:\ni\n\n### Response:\n[x$]"
    assert shown(records, tiny_model(None)) == [expected]


def test_older_forms_of_a_call_are_tool_calls(read):
    call, tool = {"name": "f", "arguments": '{"n": 1}'}, {"name": "f"}
    openai = {"messages": [USER, {"role": "assistant", "function_call": call}], "functions": [tool]}
    shared = sharegpt(human="q", function_call=json.dumps(call)) | {"tools": json.dumps([tool])}
    calls = (
        "{% for x in m.tool_calls %}{{ x.function.name }}{{ x.function.arguments.n }}{% endfor %}"
    )
    pretrained = tiny_model("{{ tools | tojson }}" + TEMPLATE.replace("<|", f"{calls}<|"))
    texts = shown(read(openai, shared).values(), pretrained)
    assert [text.split("]", 1)[1] for text in texts] == ["u:q$\na:[f1$]"] * 2


@pytest.mark.parametrize("switch", [{"weight": 0}, {"label": False}, {"train": False}])
@pytest.mark.parametrize("record", [PAIR, chat("q", "x"), {"text": "q"}])
def test_a_record_that_is_switched_off_is_left_out(read, record, switch, capsys):
    assert list(read(record | switch, record)) == [2]
    assert f'line 1: left out, as "{next(iter(switch))}" asks' in capsys.readouterr().err
    with pytest.raises(ValueError, match="no record to learn from"):
        read(record | switch)


def test_each_ignored_field_is_named_once(read, capsys):
    assert len(read(PAIR, PAIR | {"id": 1}, PAIR | {"id": 2}, {"text": "q", "label": 0})) == 4
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith('line 2 and 1 more: "id" is ignored.')
    assert second.endswith('line 4: "label" is ignored.')


@pytest.mark.parametrize("field", [{"loss": 0.0}, {"loss": 2.3}, {"function_call": "auto"}])
def test_a_score_or_an_option_of_a_request_is_only_ignored(read, field, capsys):
    assert read(PAIR | field) == {1: PAIR}
    assert f'"{next(iter(field))}" is ignored' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (PAIR | {"weight": 0.5}, '"weight" must be 0 or 1'),
        (PAIR | {"train": "false"}, '"train" must be 0 or 1'),
        (PAIR | {"label": 0}, '"label" is 0: make it false'),
        (PAIR | {"completion": "y"}, '"answer" and "completion" differ'),
        (PAIR | {"input": "i"}, '"input" has no place'),
        (PAIR | {"images": ["a.png"]}, '"images" is not supported'),
        (PAIR | {"function_call": {"name": "f"}}, '"function_call" belongs in the assistant'),
        (chat("q", "x") | {"tool_calls": [{"name": "f"}]}, '"tool_calls" belongs in the assistant'),
        ({"text": None}, '"text" is null'),
        ({"prompt": "q", "chosen": "x", "rejected": "y"}, "this is a preference pair"),
        ({"prompt": [USER, REPLY], "completion": "y"}, '"prompt" ends with the assistant'),
        ({"prompt": None, "answer": "x"}, '"prompt" is null'),
        ({"messages": [USER, REPLY], "completion": "y"}, '"messages" already ends with an answer'),
        ({"messages": [USER, REPLY | {"masked": True}]}, '"masked" is not supported'),
        (sharegpt(system="z", human="q", gpt="x") | {"system": "w"}, '"system" differs'),
        ({"text": "q", "answer": "x"}, '"text" is learnt whole'),
        ({"instruction": "q"}, '"output" is missing'),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(read, record, message):
    with pytest.raises(ValueError, match=f"line 2: {message}"):
        read(PAIR, record)


@pytest.mark.parametrize("name", ["data.json", "data.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array(tmp_path, name, encoding, indent):
    (path := tmp_path / name).write_text(json.dumps(RECORDS, indent=indent), encoding)
    assert lm.records.read(path) == {f"record {i}": x for i, x in enumerate(RECORDS, 1)}


def test_plain_text_is_one_document(tmp_path):
    (path := tmp_path / "notes.TXT").write_bytes("[1] Cafe\u0301 \r\n\r\n  b\r\n".encode("utf-16"))
    assert lm.records.read(path) == {1: {"text": "[1] Café\n\n  b"}}
    path.write_text("prompt,answer")
    assert lm.records.read(path, plain_text=True) == {1: {"text": "prompt,answer"}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"a,b\n1,2", "is a CSV"),
        ("a.jsonl", b'"prompt";"answer"\nq;x', "is a CSV"),
        ("a.txt", "q\tx\nr\ty".encode("utf-16"), "is a CSV or TSV"),
        ("a.txt", b"user,assistant\nq,x", "is a CSV"),
        ("a.txt", gzip.compress(b"{}", mtime=0), "is a gzip file"),
        ("a", b"PAR1\x15\x04", "is a Parquet file"),
        ("a.yaml", b"- prompt: q", "is not JSON"),
        ("a.txt", b'```json\n{"text": "q"}\n```', "line 1: not JSON, but a Markdown fence"),
        ("a.json", b'[\n{"text": "q"},\n]', r"line \d: not JSON \(a trailing comma"),
        ("a.json", b'[{"text": "q"}, {"text": 1}]', 'record 2: "text" must be a string'),
        ("a.jsonl", b'{"text": "q", "text": "r"}', 'line 1: an object has "text" twice'),
        pytest.param("a.jsonl", b'{"a":' * 9999, "line 1: it is nested too deeply", id="deep"),
        ("a.txt", b"caf\xe9", "line 1: not valid UTF-8"),
        ("a.txt", b" \n", "is empty"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        lm.records.read(tmp_path / name)
