"""A conversation's tokens, through the model's chat template, checked for what that drops."""

import inspect
import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from .formats import Json
from .records import Note, Record, is_answer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

CHECKED_FIELDS = "role", "content", "weight", "reasoning_content", "tool_calls"


class Turn(NamedTuple):
    """The tokens up to an answer's end token, and where that answer starts."""

    ids: list[int]
    start: int


class Chat:
    def __init__(self, tokenizer: "PreTrainedTokenizerFast", ends: list[int]) -> None:
        self.tokenizer, self.ends = tokenizer, ends
        added = tokenizer.added_tokens_decoder
        self.special = {x.content: i for i, x in added.items() if x.special}
        self.reserved = inspect.signature(tokenizer.apply_chat_template).parameters

    def turns(self, record: Record, note: Note) -> Iterator[Turn]:
        """Each answer, after the prompt that it would follow in use."""
        if not self.tokenizer.chat_template:
            raise ValueError("the model has no chat template, which a conversation needs")
        has_tools = "tools" in record or any("tool_calls" in x for x in record["messages"])
        if has_tools and "tool" not in str(self.tokenizer.chat_template):
            raise ValueError("the model's chat template has no place for tools")
        whole = str(record)
        if token := next((x for x in self.special if x in whole), None):
            raise ValueError(f"a message holds {token!r}, which the model would read as a control")
        for key in record.get("chat_template_kwargs", ()):
            if key in self.reserved:
                raise ValueError(f'"chat_template_kwargs" can\'t set "{key}"')
            if key not in str(self.tokenizer.chat_template):
                note(f'"{key}" in "chat_template_kwargs" is ignored by the chat template')
        messages, checked = record["messages"], 0
        for number in (i for i, message in enumerate(messages) if is_answer(message)):
            prompt = self._render(record, messages[:number], add_generation_prompt=True)
            _check_prompt(prompt, record, range(checked, number))
            yield self._turn(record, number, self._encode(prompt))
            checked = number + 1
        self._check_tools(record | {"messages": messages[:checked]})
        for key in self._unread(record):
            note(f'a message\'s "{key}" is ignored by the chat template')
        if checked < len(messages):
            note("the messages after the last answer are ignored")

    def _turn(self, record: Record, number: int, prompt: list[int]) -> Turn:
        messages = record["messages"]
        ids = self._encode(self._render(record, messages[: number + 1]))
        # The prompt's last token may merge with the answer's first.
        start = next((i for i, x in enumerate(prompt) if ids[i : i + 1] != [x]), len(prompt))
        if start < len(prompt):
            earlier = self._encode(self._render(record, messages[:number]))
            if start < len(earlier) - 1:  # Part of the prompt would count as the answer.
                raise ValueError(
                    f"the chat template changes the prompt once message {number + 1} follows"
                )
        # A base model's template may close a turn with a token that is not among its ends.
        for closing in self.ends, set(self.special.values()):
            if found := [i for i in range(start, len(ids)) if ids[i] in closing]:
                break
        ids = ids[: found[-1] + 1] if found else ids + self.ends[:1]
        learnt = self.tokenizer.backend_tokenizer.decode(ids[start:-1], skip_special_tokens=False)
        _check_answer(learnt, messages[number], number)
        return Turn(ids, start)

    def _check_tools(self, record: Record) -> None:
        """Finding a tool's name in the text proves little: a message may use the same word."""
        if "tools" in record and self._is_same(record, tools=None):
            raise ValueError('the chat template drops "tools"')
        messages = record["messages"]
        for number in (i for i, message in enumerate(messages) if "tool_calls" in message):
            bare = [*messages[:number], _without(messages[number], "tool_calls")]
            if self._is_same(record | {"messages": messages[: number + 1]}, messages=bare):
                raise ValueError(f"the chat template drops the tool calls of message {number + 1}")

    def _unread(self, record: Record) -> Iterator[str]:
        """The messages' other fields, without which the template gives the same text."""
        messages = record["messages"]
        for key in dict.fromkeys(k for x in messages for k in x if k not in CHECKED_FIELDS):
            if self._is_same(record, messages=[_without(x, key) for x in messages]):
                yield key

    def _is_same(self, record: Record, **changes: Json) -> bool:
        """Whether the template gives the same text after those changes to the record."""
        try:
            before, after = (self._render(x, x["messages"]) for x in (record, record | changes))
        except ValueError:  # The template needs what was taken out.
            return False
        return before == after

    def _render(self, record: Record, messages: list[Record], **options: bool) -> str:
        tools, settings = record.get("tools"), record.get("chat_template_kwargs", {})
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, **options, **settings
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {error}") from None

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _check_prompt(prompt: str, record: Record, numbers: range) -> None:
    if not all(spells(prompt, [name]) for name in _names(record.get("tools", ()))):
        raise ValueError('the chat template drops "tools"')
    for number in numbers:
        message = record["messages"][number]
        # Templates drop earlier reasoning on purpose, and may quote a tool's result as JSON.
        text = message["content"].split("</think>")[-1]
        forms = text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1]
        calls = _names(message.get("tool_calls", ()))
        if not spells(prompt, calls) or not any(spells(prompt, [x]) for x in forms):
            raise ValueError(f"the chat template drops message {number + 1} ({message['role']})")


def _check_answer(learnt: str, message: Record, number: int) -> None:
    # The prompt may already hold the opening tag.
    learnt, content = (x.replace("<think>", "") for x in (learnt, message["content"]))
    *reasoning, answer = content.split("</think>")
    checks = {
        "text": [answer],
        "reasoning": [message.get("reasoning_content", ""), *reasoning, answer],
        "tool calls": _names(message.get("tool_calls", ())),
    }
    for name, pieces in checks.items():
        if not spells(learnt, pieces):
            raise ValueError(
                f"the chat template or the tokenizer drops or changes the {name} of message "
                f"{number + 1}: the model would learn {learnt[:60]!r}"
            )


def _without(message: Record, key: str) -> Record:
    return {name: value for name, value in message.items() if name != key}


def _names(tools: Iterable[Json]) -> list[str]:
    """Of tools, or of calls to them, which may or may not be wrapped in a "function"."""
    functions = (x.get("function", x) for x in tools if isinstance(x, dict))
    return [str(x.get("name", "")) for x in functions if isinstance(x, dict)]


def spells(text: str, pieces: Iterable[str]) -> bool:
    """Whether it has the pieces in order. Templates trim and indent, so spaces don't count."""
    rest = "".join(text.split())
    for piece in filter(None, ("".join(x.split()) for x in pieces)):
        _, found, rest = rest.partition(piece)
        if not found:
            return False
    return True
