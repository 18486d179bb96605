"""What a data file's records mean. Each field is used, refused, or named as ignored.

Whatever form it came in, a record becomes `{"text": ...}`, `{"prompt": ..., "answer": ...}`, or
`{"messages": [...]}` with any `"tools"` and `"chat_template_kwargs"`.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from . import formats
from .formats import Json, Place

Record = dict[str, Json]
Note = Callable[[str], None]

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "function_call"),
    "tool": ("tool", "function", "observation"),
}
CONVERSATIONS = "messages", "conversations", "conversation"
ANSWERS = "answer", "completion", "response", "output"
REASONINGS = "reasoning_content", "reasoning", "thinking"
# Where one of these is false or 0, a record or a turn is not learnt.
SWITCHES = "weight", "loss_weight", "loss_scale", "loss", "train", "training", "label", "kto_tag"
# Without these, a record would teach something else.
UNSUPPORTED = {
    "it chooses the tokens to learn": ("loss_mask", "mask", "masked", "train_detail"),
    "the model reads only text": ("image", "images", "audio", "audios", "video", "videos"),
    'only "content" is learnt': ("refusal",),
}
# Easy to miss in an editor, but other tokens than the plain ones.
LOOKALIKES = {
    "a no-break space": re.compile("[\u00a0\u202f]"),
    "a curly quote or apostrophe": re.compile("[‘’“”]"),
    "a control character": re.compile(r"[\x00-\x08\x0e-\x1f]"),
    "a space at both ends of a text": re.compile(r"\A .*\S \Z", re.DOTALL),
}
EXPECTED = (
    'expected an object with "messages", "conversations", "text", a "prompt" and an "answer", '
    'or an "instruction" and an "output"'
)


class Notes:
    """Warnings, each given once, with its first place and the number of others."""

    def __init__(self, path: Path) -> None:
        self.path, self.places = path, dict[str, dict[Place, None]]()

    def at(self, place: Place) -> Note:
        return lambda text: self.places.setdefault(text, {}).update({place: None})

    def print(self) -> None:
        for text, (first, *others) in self.places.items():
            more = f" and {len(others):,} more" if others else ""
            print(f"warning: {formats.where(self.path, first)}{more}: {text}.", file=sys.stderr)


def read(path: Path, plain_text: bool = False) -> dict[Place, Record]:
    """The records to learn from, each by its place in the file."""
    notes, values = Notes(path), formats.read(path, plain_text)
    parsed = formats.for_each(path, values, lambda place, x: _record(x, notes.at(place)))
    notes.print()
    if not any(parsed.values()):
        raise ValueError(f"{path} has no record to learn from.")
    return {place: record for place, record in parsed.items() if record}


def is_answer(message: Record) -> bool:
    """Whether the model learns to write it."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _record(value: Json, note: Note) -> Record | None:
    """Each step takes the fields that it uses out of `fields`, so what is left was ignored."""
    if not isinstance(value, dict):
        raise ValueError(EXPECTED)
    fields = _filled(formats.composed(value))
    if switch := _switched_off(fields, is_text="text" in fields and "prompt" not in fields):
        note(f'left out, as "{switch}" asks')
        return None
    record = _content(fields, value)
    for key in fields:
        note(f'"{key}" is ignored')
    if "text" in record and not record["text"].strip():
        note("left out, as its text is empty")
        return None
    for text in _strings(record):
        for name in (name for name, pattern in LOOKALIKES.items() if pattern.search(text)):
            note(f"{name} is learnt as it stands")
    return record


def _content(fields: Record, given: Record) -> Record:
    _refuse_unsupported(fields)
    for key in "function_call", "tool_calls":
        if fields.get(key) and fields[key] not in ("auto", "none"):  # Those are a request's option.
            raise ValueError(f'"{key}" belongs in the assistant\'s message that makes the call')
    conversation = next((key for key in CONVERSATIONS if key in fields), None)
    if conversation and not {"prompt", "answer"} <= fields.keys():
        return _conversation(fields, _continued(fields, conversation))
    if "instruction" in fields:
        return _instruction(fields)
    if "prompt" in fields:
        return _prompted(fields, given)
    for key in "prompt", "instruction", *CONVERSATIONS, "text":
        if key in given and "text" not in fields:
            raise ValueError(f'"{key}" is null')
    if "text" not in fields:
        raise ValueError(f"{EXPECTED}; the keys are {list(given)}")
    if key := next((x for x in (*ANSWERS, "system", "tools") if fields.get(x)), None):
        raise ValueError(f'"text" is learnt whole, with no "{key}"; did you mean "prompt"')
    return {"text": _take_text(fields, "text")}


def _continued(fields: Record, key: str) -> list[Record]:
    """A conversation, and any answer that stands after it."""
    messages = _messages(fields.pop(key), key)
    if messages and messages[-1]["role"] != "assistant":
        return messages + _reply(fields) if fields.keys() & ANSWERS else messages
    # An "answer" here is commonly a reference to grade by.
    if "completion" in fields and messages and _reply(fields) != messages[-1:]:
        raise ValueError(f'"{key}" already ends with an answer, and "completion" is another')
    return messages


def _prompted(fields: Record, given: Record) -> Record:
    """A pair of texts is taken as it stands, unless it has parts that need a chat template."""
    if not (answers := [fields[key] for key in ANSWERS if key in fields]):
        if {"chosen", "rejected"} <= fields.keys():
            raise ValueError('this is a preference pair; to learn "chosen", name it "completion"')
        _text(given, next((key for key in ANSWERS if key in given), "answer"))
    if fields.get("input"):
        raise ValueError('"input" has no place beside "prompt"; did you mean "instruction"')
    framing = "system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs"
    if isinstance(fields["prompt"], list):  # As in TRL, only the completion is learnt.
        prompt = _messages(fields.pop("prompt"), "prompt")
        if prompt and prompt[-1]["role"] == "assistant":
            raise ValueError('"prompt" ends with the assistant\'s turn; move that to the answer')
        prompt = [x | {"weight": 0} if is_answer(x) else x for x in prompt]
    elif isinstance(answers[0], list) or any(map(fields.get, framing)):
        prompt = [*_history(fields), {"role": "user", "content": _take_text(fields, "prompt")}]
    else:
        return {"prompt": _take_text(fields, "prompt"), "answer": _take_text(fields, *ANSWERS)}
    return _conversation(fields, prompt + _reply(fields))


def _instruction(fields: Record) -> Record:
    """Alpaca's form. A model with no chat template learns it as the `"pair"`."""
    if fields.get("prompt") and "output" not in fields:  # With one, it is the formatted record.
        raise ValueError('there is both an "instruction" and a "prompt"')
    if not fields.keys() & ANSWERS:
        raise ValueError('"output" is missing')
    parts = {"Instruction": _take_text(fields, "instruction").strip()}
    parts["Input"] = _take_text(fields, "input", "context").strip()
    if not (question := "\n\n".join(filter(None, parts.values()))):
        raise ValueError('"instruction" is empty')
    answer = _take_text(fields, *ANSWERS)
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    record = _conversation(fields, _history(fields) + turns)
    if record == {"messages": turns}:
        prompt = "".join(f"### {name}:\n{text}\n\n" for name, text in parts.items() if text)
        record["pair"] = {"prompt": f"{prompt}### Response:\n", "answer": answer}
    return record


def _history(fields: Record) -> list[Record]:
    history = fields.pop("history", [])
    if not isinstance(history, list) or any(type(x) is not list or len(x) != 2 for x in history):
        raise ValueError('"history" must be a list of [question, answer] pairs')
    turns = (zip(("user", "assistant"), x, strict=True) for x in history)
    return [_message({"role": role, "content": text}) for x in turns for role, text in x]


def _reply(fields: Record) -> list[Record]:
    key, answer = _take(fields, *ANSWERS)
    if isinstance(answer, list):
        return _messages(answer, key)
    return [{"role": "assistant", "content": _text({key: answer}, key)}]


def _conversation(fields: Record, messages: list[Record]) -> Record:
    if not any(map(is_answer, messages)):
        raise ValueError("there is no assistant turn to learn from")
    if system := _take_text(fields, "system", "system_prompt"):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise ValueError('"system" differs from the conversation\'s own system message')
    if messages[0]["role"] == "assistant":
        raise ValueError("the assistant speaks first, with no prompt to follow")
    key, tools = _take(fields, "tools", "functions")
    tools = _objects(_decoded(tools or [], key), key)
    if key == "functions":
        tools = [{"type": "function", "function": x} for x in tools]
    options = _decoded(fields.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise ValueError('"chat_template_kwargs" must be an object')
    record = {"messages": messages, "tools": tools, "chat_template_kwargs": _filled(options)}
    return {key: value for key, value in record.items() if value}


def _messages(value: Json, key: str) -> list[Record]:
    return [_message(x) for x in _objects(value, key)]


def _message(given: Record) -> Record:
    """As chat templates expect it, which is not quite as OpenAI's API or ShareGPT has it."""
    fields = _filled(given)
    _refuse_unsupported(fields)
    speaker = _take_text(fields, "role", "from") or _text(given, "role")
    if not (role := next((x for x, names in ROLES.items() if speaker in names), None)):
        raise ValueError(f"the role {speaker!r} is not one of {', '.join(ROLES)}")
    message: Record = {"role": role}
    if role == "assistant" and _switched_off(fields):
        message["weight"] = 0
    elif role != "assistant":  # Only a switch that is on is ignored here.
        fields = {key: x for key, x in fields.items() if key not in SWITCHES or x}
    if reasoning := _take_text(fields, *REASONINGS):
        message["reasoning_content"] = reasoning

    key = "value" if "from" in given and "content" not in fields else "content"
    content = fields.pop(key, None)
    calls = _objects(fields.pop("tool_calls", []), "tool_calls")
    if speaker == "function_call":
        fields["function_call"], content = content, None
    if old := _decoded(fields.pop("function_call", None), "function_call"):
        calls += [
            {"type": "function", "function": x} for x in (old if type(old) is list else [old])
        ]
    for function in _objects([call.get("function", call) for call in calls], "function"):
        if "arguments" in function:  # A template would quote a string again.
            function["arguments"] = _decoded(function["arguments"], "arguments")
    if calls:
        message["tool_calls"], content = calls, content or ""
    if isinstance(content, list):
        content = "".join(map(_part, _objects(content, key)))
    return fields | message | {"content": _text(given | _filled({key: content}), key)}


def _part(part: Record) -> str:
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise ValueError(f"a part of the content is {_shown(part['type'])}, and not text")
    return _text(part, "text")


def _switched_off(fields: Record, is_text: bool = False) -> str | None:
    """Takes out the switches, and gives the name of one that is off."""
    off = None
    for key in [key for key in SWITCHES if key in fields]:
        if key == "label" and not isinstance(fields[key], bool):  # A class, or KTO's switch?
            if not is_text and str(fields[key]).lower() in ("0", "0.0", "-1", "false", "no"):
                raise ValueError(
                    f'"label" is {_shown(fields[key])}: make it false to leave this out, '
                    "or rename it if it is a class"
                )
        elif key == "loss" and not isinstance(fields[key], bool):  # A model's score of the record.
            continue
        elif (value := fields.pop(key)) not in (0, 1):
            raise ValueError(f'"{key}" must be 0 or 1, or false or true, got {_shown(value)}')
        elif not value:
            off = key
    return off


def _refuse_unsupported(fields: Record) -> None:
    for reason, keys in UNSUPPORTED.items():
        if key := next(filter(fields.get, keys), None):
            raise ValueError(f'"{key}" is not supported: {reason}')


def _filled(fields: Record) -> Record:
    """An exported table has null for what a row lacks, and templates ask only if a key is there."""
    return {key: value for key, value in fields.items() if value is not None}


def _take(fields: Record, *synonyms: str) -> tuple[str, Json]:
    """Takes out a field that has several names."""
    found = [(key, fields.pop(key)) for key in synonyms if key in fields]
    first, *others = (
        [x for x in found if x[1] not in ("", [])] or found[:1] or [(synonyms[0], None)]
    )
    if other := next((key for key, value in others if value != first[1]), None):
        raise ValueError(f'"{first[0]}" and "{other}" differ; keep one')
    return first


def _take_text(fields: Record, *synonyms: str) -> str:
    key, value = _take(fields, *synonyms)
    return "" if value is None else _text({key: value}, key)


def _text(fields: Record, key: str) -> str:
    if key not in fields:
        raise ValueError(f'"{key}" is missing; the keys are {list(fields)}')
    if not isinstance(text := fields[key], str):
        raise ValueError(f'"{key}" must be a string, got {_shown(text)}')
    return text


def _decoded(value: Json, key: str) -> Json:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f'"{key}" is a string that is not JSON ({error.msg})') from None


def _objects(value: Json, key: str) -> list[Record]:
    if not isinstance(value, list) or not all(isinstance(x, dict) for x in value):
        raise ValueError(f'"{key}" must be a list of objects, got {_shown(value)}')
    return value


def _strings(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for x in value.values() if isinstance(value, dict) else value:
            yield from _strings(x)


def _shown(value: Json) -> str:
    return json.dumps(value)[:40]
