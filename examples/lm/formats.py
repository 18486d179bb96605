"""A data file's JSON values, or its plain text. Any other format is refused by name."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias, TypeVar

Json: TypeAlias = "dict[str, Json] | list[Json] | str | float | bool | None"
Place = int | str  # A line's number, or words such as "record 3".
Given, Made = TypeVar("Given"), TypeVar("Made")

MOST_REPORTED = 10
TEXT_SUFFIXES = "", ".txt", ".text", ".md", ".rst"
JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
UNPACK, CONVERT = "unpack it first", "save it as JSON Lines"
SIGNATURES = {
    rb"\x1f\x8b": ("a gzip file", UNPACK),
    rb"\x28\xb5\x2f\xfd": ("a Zstandard file", UNPACK),
    rb"\xfd7zXZ": ("an xz file", UNPACK),
    rb"BZh\d1AY": ("a bzip2 file", UNPACK),
    rb"PK\x03\x04": ("a zip archive, or an Excel or Word file", CONVERT),
    rb"PAR1": ("a Parquet file", CONVERT),
    rb"ARROW1|\xff\xff\xff\xff": ("an Arrow file", CONVERT),
    rb"%PDF-": ("a PDF file", "save its text"),
    rb"{\\rtf": ("an RTF file", "save it as plain text"),
    rb"version https://git-lfs": ("a Git LFS pointer", "run `git lfs pull`"),
}
COLUMNS = (
    "prompt|answer|completion|instruction|input|output|question|response|messages|text|"
    "system|user|assistant|role|content|label"
)


def read(path: Path, plain_text: bool = False) -> dict[Place, Json]:
    """The values of a JSON Lines file or a JSON array. Plain text is one `{"text": ...}`."""
    lines = _lines(path)
    filled = {i: line.strip() for i, line in enumerate(lines, 1) if line.strip()}
    if not filled:
        raise ValueError(f"{path} is empty.")
    start = list(filled.values())[:3]
    if plain_text or _is_prose(path, start):
        if number := next((i for i, line in filled.items() if "\0" in line), None):
            raise ValueError(f"{path}, line {number}: a NUL character, so this is not plain text.")
        return {1: {"text": "\n".join(map(str.rstrip, lines)).strip("\n")}}
    if start[0].startswith("[") or {"[", "{"} & {*start}:
        return _document(path, "\n".join(lines))
    return for_each(path, filled, lambda _, line: _line(line))


def where(path: Path, place: Place) -> str:
    return f"{path}, line {place}" if isinstance(place, int) else f"{path}, {place}"


def for_each(
    path: Path, items: Mapping[Place, Given], function: Callable[[Place, Given], Made]
) -> dict[Place, Made]:
    """`function(place, item)` for each item. One error names the first places that it refuses."""
    results, problems = {}, []
    for place, item in items.items():
        try:
            results[place] = function(place, item)
        except ValueError as error:
            problems.append(f"{where(path, place)}: {error}.")
        except RecursionError:
            problems.append(f"{where(path, place)}: it is nested too deeply.")
        if len(problems) == MOST_REPORTED:
            problems.append("The rest was not checked.")
            break
    if problems:
        raise ValueError("\n".join(problems))
    return results


def composed(value: Json) -> Json:
    """With each accent joined to its letter, as keyboards type it and macOS may not store it."""
    if isinstance(value, dict):
        return {key: composed(x) for key, x in value.items()}
    if isinstance(value, list):
        return [composed(x) for x in value]
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a surrogate pair, which is no text.
        return unicodedata.normalize("NFC", value)
    return value


def _lines(path: Path) -> list[str]:
    raw = path.read_bytes()
    for signature, (name, remedy) in SIGNATURES.items():
        if re.match(signature, raw):
            raise ValueError(f"{path} is {name}; {remedy}.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        number = len(_split(error.object[: error.start].decode(error.encoding)))
        problem = f"not valid {error.encoding.upper()}; save the file as UTF-8"
        raise ValueError(f"{path}, line {number}: {problem}.") from None
    return [line.removeprefix("\ufeff") for line in _split(text)]  # Each joined file has a mark.


def _split(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)  # `splitlines` also splits inside JSON strings.


def _is_prose(path: Path, start: list[str]) -> bool:
    """Whether it is plain text or JSON. Records must never be learnt as if they were prose."""
    suffix = path.suffix.lower()
    if any(re.match(r"""(\[\s*)?{\s*(["'“]|$)""", line) for line in start):
        return False
    if suffix in (".csv", ".tsv") or _is_table(start):
        raise ValueError(f"{path} is a CSV or TSV table; {CONVERT}, or pass --plain-text.")
    if suffix not in TEXT_SUFFIXES + JSON_SUFFIXES:
        raise ValueError(f"{path} is not JSON. To learn it as it stands, pass --plain-text.")
    return suffix in TEXT_SUFFIXES


def _is_table(start: list[str]) -> bool:
    """Excel saves tables as `.txt` too."""
    names = [x.strip(' "') for x in re.split(r"[,;\t|]", start[0])]
    known = sum(bool(re.fullmatch(COLUMNS, x, re.IGNORECASE)) for x in names)
    has_header = known > 1 or (known == 1 < len(names) and " " not in start[0])
    return has_header or (len(start) > 1 and all("\t" in line for line in start))


def _line(line: str) -> Json:
    try:
        return json.loads(line, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise ValueError(f"{_problem(error)}; each line must be one whole object") from None


def _document(path: Path, text: str) -> dict[Place, Json]:
    """Arrays or indented objects, one after another."""
    decoder, values, end = json.JSONDecoder(object_pairs_hook=_object), list[Json](), 0
    try:
        while start := re.compile(r"\S").search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise ValueError(f"{where(path, error.lineno)}: {_problem(error)}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}.") from None
    return {f"record {number}": value for number, value in enumerate(values, 1)}


def _problem(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if after.startswith("```"):
        return "not JSON, but a Markdown fence"
    if after.startswith(("//", "/*", "#")):
        return "not JSON, which has no comments"
    if re.match(r".?,\s*([]}]|$)", before[-1:] + after):
        return f"not JSON (a trailing comma: column {error.colno})"
    return f"not JSON ({error.msg}: column {error.colno})"


def _object(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f'an object has "{max(fields, key=keys.count)}" twice')
    return fields
