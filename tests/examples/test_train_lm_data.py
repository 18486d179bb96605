"""The language-model example's data: reading it, which tokens have labels, and packing."""

import codecs
import json
import re

import lm.data
import lm.records
import numpy as np
import pytest
import train_lm
from lm.data import IGNORE
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from .language_models import RECORDS, TEMPLATE, chat, encode, shown, tiny_model, write_records

LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def test_only_answers_and_their_ends_have_labels():
    records = [{"prompt": "ab", "answer": "c"}, {"prompt": "", "answer": "a"}]
    records += [chat("q", "x", "r", "", "unanswered")]
    assert shown(records) == ["ab[c$]", "$[a$]", "u:q$\na:[x$]\nu:r$\na:[$]"]


def test_a_turn_follows_its_own_prompt_when_the_template_rewrites_earlier_turns():
    """Qwen3's keeps the reasoning of the last turn only."""
    template = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    assert shown([chat("q", "hm|x", "r", "so|y")], tiny_model(template)) == [
        "u:q$\na:[hm|x$]",
        "u:q$\na:x$\nu:r$\na:[so|y$]",
    ]


def test_a_turn_always_ends_with_a_special_token():
    pretrained = tiny_model(TEMPLATE.replace("<|endoftext|>", "<end>"))
    assert shown([chat("q", "x")], pretrained) == ["u:q<end>\na:[x<end>\n$]"]
    pretrained.tokenizer.add_tokens(["<end>"], special_tokens=True)
    assert shown([chat("q", "x")], pretrained) == ["u:q<end>\na:[x<end>]"]


def test_tools_reach_the_template():
    call = {"role": "assistant", "content": "", "tool_calls": ["f"]}
    record = {"messages": [{"role": "user", "content": "q"}, call], "tools": [{"name": "f"}]}
    template = "{{ tools[0].name }}|" + TEMPLATE.replace("m.content", "m.tool_calls or m.content")
    assert shown([record], tiny_model(template)) == ["f|u:q$\na:[['f']$]"]
    with pytest.raises(ValueError, match=r"line 1: .*no place for tools"):
        encode([record])


def test_records_as_other_tools_save_them(tmp_path):
    user, reply = chat("ab", "c")["messages"]
    system, tools = {"role": "system", "content": "s"}, [{"name": "f"}]
    parts = [{"type": "text", "text": x} for x in "ab"]

    def calling(arguments, content):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [user, {"role": "assistant", "content": content, "tool_calls": [call]}]

    saved_and_meant = [
        ({"prompt": "a", "completion": "b", "messages": None}, {"prompt": "a", "answer": "b"}),
        (chat("ab", "c") | {"prompt": None, "answer": None, "tools": None}, chat("ab", "c")),
        ({"messages": [user | {"name": None}, reply | {"tool_calls": []}]}, chat("ab", "c")),
        (chat(parts, "c"), chat("ab", "c")),
        (chat("ab", "c") | {"system": "s"}, {"messages": [system, user, reply]}),
        (
            {"messages": calling('{"x": 1}', None), "tools": json.dumps(tools)},
            {"messages": calling({"x": 1}, ""), "tools": tools},
        ),
    ]
    saved, meant = zip(*saved_and_meant, strict=True)
    assert tuple(lm.records.read(write_records(tmp_path / "data.jsonl", saved)).values()) == meant


def test_a_turn_of_weight_0_is_not_learnt():
    record = chat("q", "x", "r", "y")
    record["messages"][1]["weight"] = 0
    assert shown([record]) == ["u:q$\na:x$\nu:r$\na:[y$]"]


def test_pairs_become_padded_rows():
    records = [{"prompt": "!#", "answer": "$"}, {"prompt": "", "answer": "!"}]
    tokens, labels = lm.data.to_rows(encode(records, limit=3), padding=256)
    assert tokens.tolist() == [[0, 2, 3], [256, 0, 256]]
    assert labels.tolist() == [[IGNORE, 3, 256], [0, 256, IGNORE]]


def test_answers_past_the_length_are_reported_by_their_line(capsys):
    records = [{"prompt": "ab", "answer": "c"}, chat("q", "x", "r", "y")]
    assert shown(records, limit=8) == ["ab[c$]", "u:q$\na:[x$]"]
    assert "data, line 2: 1 of 2 answers end past --length" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"line 1: 3 tokens.*is 2.\n.*line 2: 8 tokens.*is 2"):
        encode(records, limit=2)


@pytest.mark.parametrize(
    ("template", "content", "message"),
    [
        (None, "x", "the model has no chat template"),
        ("{{ raise_exception('No.') }}", "x", "the chat template refuses it: No"),
        ("{{ messages | length }}" + TEMPLATE, "x", "the chat template changes the prompt"),
        (TEMPLATE, "a <|endoftext|>", r"a message holds '<\|endoftext\|>'"),
    ],
)
def test_a_conversation_that_does_not_suit_the_model(template, content, message):
    with pytest.raises(ValueError, match=f"line 2: {message}"):
        encode([RECORDS[0], chat("q", content)], tiny_model(template))


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        ("{{ m.content if m.role == 'user' }}", {}, "drops or changes the text of message 3"),
        ("{{ m.content[:2] }}", {}, "the text of message 3: the model would learn 'en'"),
        ("{{ m.content }}", {"reasoning_content": "hm"}, "the reasoning of message 3"),
        ("{{ m.content.split('</think>')[-1] }}", {"content": "<think>x</think>x"}, "reasoning"),
        ("{{ m.content }}{# tools #}", {"tool_calls": [{"name": "f"}]}, "the tool calls of"),
        ("{{ m.content if m.role != 'system' }}", {"system": "z"}, r"drops message 1 \(system"),
    ],
)
def test_a_template_that_drops_part_of_a_conversation_is_refused(content, fields, message):
    user, reply = chat("q", "end")["messages"]
    system = {"role": "system", "content": fields.get("system", "")}
    pretrained = tiny_model(TEMPLATE.replace("{{ m.content }}", content))
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        encode([{"messages": [system, user, reply | fields]}], pretrained)


def test_a_message_that_names_a_tool_does_not_hide_that_the_template_drops_it():
    pretrained, search = tiny_model("{# tool #}" + TEMPLATE), [{"name": "search"}]
    record = chat("Please search.", "I will search.")
    with pytest.raises(ValueError, match='drops "tools"'):
        encode([record | {"tools": search}], pretrained)
    record["messages"][1]["tool_calls"] = search
    with pytest.raises(ValueError, match="drops the tool calls of message 2"):
        encode([record], pretrained)


def test_reasoning_is_learnt_and_a_field_that_the_template_skips_is_named(capsys):
    record = chat("q", " x ") | {"chat_template_kwargs": {"mood": "!", "colour": "red"}}
    record["messages"][1] |= {"reasoning_content": "hm", "name": "n", "id": 3}
    content = "{{ m.name }}{{ m.reasoning_content }}{{ m.content | trim }}"
    pretrained = tiny_model("{{ mood }}" + TEMPLATE.replace("{{ m.content }}", content))
    assert shown([record], pretrained) == ["!u:q$\na:[nhmx$]"]
    assert re.findall(r'line 1: .*?"(\w+)".* ignored', capsys.readouterr().err) == ["colour", "id"]


def sentencepiece(style, single):
    """Llama 2's tokenizer in small, as older files or as newer ones describe it."""
    merges = [("▁", "h"), ("e", "r"), ("▁h", "er"), ("▁", '"')]
    pieces = ["<s>", "</s>", *'▁\n{}":=bdehinor4', *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges))
    if style == "older":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(
        single, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


@pytest.mark.parametrize("style", ["older", "newer"])
@pytest.mark.parametrize("single", ["<s> $A", "<s> $A </s>"])
def test_sentencepiece_adds_nothing_between_a_prompt_and_its_answer(style, single):
    tokenizer = sentencepiece(style, single)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer)

    def encode_pair(prompt, answer):
        records = {1: {"prompt": prompt, "answer": answer}}
        return lm.data.encode_records("data", records, wrapped, [1], 99)

    pairs = [('{"bird": "', 'heron"}'), ("4 =", " 4"), ("he", "ron"), ("bird: ", "heron")]
    for prompt, answer in pairs:
        [(tokens, labels)] = encode_pair(prompt, answer)
        learnt = [tokenizer.id_to_token(x) for x in labels if x != IGNORE]
        assert "".join(learnt).replace("▁", " ") == f"{answer}</s>"
        before = [0, *tokenizer.encode(prompt, add_special_tokens=False).ids]
        assert tokens[: len(tokens) + 1 - len(learnt)] == before
    with pytest.raises(ValueError, match="can't spell the answer, only 'hen'"):
        encode_pair("bird", "henß")


def test_each_token_of_a_text_is_learnt_once():
    texts = [{"text": "abcdefg"}, {"text": "h<|endoftext|>"}]
    assert shown(texts, limit=3) == ["$[abc]", "c[def]", "f[g$]", "$[h$]"]


def test_packing_keeps_each_sequence_whole_and_wastes_little():
    lengths = np.random.default_rng(0).integers(1, 65, 200)
    sequences = [lm.data.Sequence([i] * n, [i] * n) for i, n in enumerate(lengths)]
    rows = lm.data.to_rows(sequences, 64)
    fewest = max(lengths.sum() / 64, (lengths > 32).sum())  # No packing can do better.
    assert len(rows.tokens) < 1.05 * fewest
    found = {}
    for tokens, labels, segments in zip(*rows, strict=True):
        assert (labels == np.where(segments < 0, IGNORE, tokens)).all()
        for segment in range(segments.max() + 1):
            [number] = set(tokens[segments == segment])
            found[number] = (segments == segment).sum()
    assert found == dict(enumerate(lengths))


@pytest.mark.parametrize(
    ("encoding", "separator"), [("utf-8-sig", "\r\n"), ("utf-8", "\n \n\n"), ("utf-16", "\r")]
)
def test_files_as_editors_save_them(tmp_path, encoding, separator):
    path = tmp_path / "data.jsonl"
    path.write_bytes((separator.join(LINES) + separator).encode(encoding))
    assert list(lm.records.read(path).values()) == RECORDS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "answer": "b"', "not JSON"),
        (b'["a", "b"]', "expected an object"),
        (b'{"prompt": "a", "reply": "b"}', '"answer" is missing'),
        (b'{"prompt": "a", "answer": 4}', '"answer" must be a string, got 4'),
        (b'{"prompt": "\xe9", "answer": "b"}', "not valid UTF-8"),
        (b'{"prompt": "\\ud800", "answer": "b"}', ".*surrogates"),
        (b'{"dialogue": []}', 'expected an object with "messages".*dialogue'),
        (b'{"messages": "Hi"}', '"messages" must be a list'),
        (b'{"messages": [{"role": "user", "content": [{"image": 1}]}]}', '"text" is missing'),
        (b'{"messages": [{"role": "assistant", "weight": 0.5}]}', '"weight" must be 0 or 1'),
        (b'{"messages": [{"role": "assistant", "tool_calls": "f"}]}', '"tool_calls" must be'),
        (
            b'{"messages": [{"role": "assistant", "tool_calls": [{"arguments": "{"}]}]}',
            '"arguments" is',
        ),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "there is no assistant turn"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "the assistant speaks first"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot'"),
        (b'{"messages": [{"role": "user", "content": null}]}', '"content" must be a string'),
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line, message):
    path = tmp_path / "data.jsonl"
    path.write_bytes(codecs.BOM_UTF8 + LINES[0].encode() + b"\r\n\r\n" + line)
    with pytest.raises(SystemExit, match=f"error: .*data.jsonl, line 3: {message}"):
        train_lm.main([f"--data={path}"])
