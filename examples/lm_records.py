"""A JSONL file of conversations, or of prompt and answer pairs. An error gives its line."""

import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROLES = "system", "user", "assistant", "tool"
MOST_REPORTED = 10
EXPECTED = 'expected an object with "messages", or with a "prompt" and an "answer"'


def read(path: Path) -> dict[int, dict]:
    """Each `{"messages": [...]}` or `{"prompt": ..., "answer": ...}`, by its line's number."""
    raw = path.read_bytes()
    encoding = "utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_lines(raw[: error.start].decode(encoding)))
        raise ValueError(f"{path}, line {number}: not valid {encoding.upper()}.") from None
    # Joined files have a byte order mark at each join.
    lines = {i: line.removeprefix("\ufeff").strip() for i, line in enumerate(_lines(text), 1)}
    if not any(lines.values()):
        raise ValueError(f"{path} has no conversations, and no prompt and answer pairs.")
    return for_each_line(path, {i: x for i, x in lines.items() if x}, lambda _, x: _parse(x))


def for_each_line(path: Path, lines: dict[int, Any], function: Callable) -> dict[int, Any]:
    """`function(number, line)` for each line. One error names the first lines that it refuses."""
    results, problems = {}, []
    for number, line in lines.items():
        try:
            results[number] = function(number, line)
        except ValueError as error:
            problems.append(f"{path}, line {number}: {error}.")
        if len(problems) == MOST_REPORTED:
            problems.append("Later lines were not checked.")
            break
    if problems:
        raise ValueError("\n".join(problems))
    return results


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)  # `splitlines` also splits inside JSON strings.


def _parse(line: str) -> dict:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg}: column {error.colno}"
        raise ValueError(f"not JSON ({problem}); each line must be one whole object") from None
    if not isinstance(record, dict):
        raise ValueError(EXPECTED)
    json.dumps(record, ensure_ascii=False).encode()  # JSON can spell half of a surrogate pair.
    given = _filled(record)
    if "messages" in given and not {"prompt", "answer"} <= given.keys():
        return _conversation(given)
    if not record.keys() & {"prompt", "answer"}:
        raise ValueError(f"{EXPECTED}; the keys are {list(record)}")
    return pair(record)


def pair(record: dict) -> dict[str, str]:
    is_completion = record.get("answer") is None and "completion" in record  # As TRL names it.
    answer = "completion" if is_completion else "answer"
    return {"prompt": _text(record, "prompt"), "answer": _text(record, answer)}


def _filled(fields: dict) -> dict:
    """An exported table has null for what a row lacks, and templates ask only if a key is there."""
    return {key: value for key, value in fields.items() if value is not None}


def _conversation(record: dict) -> dict:
    messages = [_message(x) for x in _objects(record["messages"], "messages")]
    if not any(map(is_answer, messages)):
        raise ValueError("there is no assistant turn to learn from")
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(record, "system")})
    if messages[0]["role"] == "assistant":
        raise ValueError("the assistant speaks first, with no prompt to follow")
    tools = _objects(_decoded(record.get("tools") or [], "tools"), "tools")
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def is_answer(message: dict) -> bool:
    """Whether the model learns to write it."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _message(fields: dict) -> dict:
    """As chat templates expect it, which is not quite as OpenAI's API has it."""
    if _text(fields, "role") not in ROLES:  # A template may drop such a message.
        raise ValueError(f"the role {fields['role']!r} is not one of {', '.join(ROLES)}")
    message = _filled(fields)
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'"weight" must be 0 or 1, got {json.dumps(message["weight"])}')
    if calls := _objects(message.pop("tool_calls", []), "tool_calls"):
        message = {"content": ""} | message | {"tool_calls": calls}
    for function in _objects([call.get("function", call) for call in calls], "function"):
        if "arguments" in function:  # A template would quote a string again.
            function["arguments"] = _decoded(function["arguments"], "arguments")
    if isinstance(message.get("content"), list):
        parts = _objects(message["content"], "content")
        message["content"] = "".join(_text(part, "text") for part in parts)
    return message | {"content": _text(fields | message, "content")}


def _decoded(value: Any, key: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f'"{key}" is a string that is not JSON ({error.msg})') from None


def _objects(value: Any, key: str) -> list[dict]:
    if not isinstance(value, list) or not all(isinstance(x, dict) for x in value):
        raise ValueError(f'"{key}" must be a list of objects, got {json.dumps(value)[:40]}')
    return value


def _text(record: dict, key: str) -> str:
    if key not in record:
        raise ValueError(f'"{key}" is missing; the keys are {list(record)}')
    if not isinstance(record[key], str):
        raise ValueError(f'"{key}" must be a string, got {json.dumps(record[key])[:40]}')
    return record[key]
