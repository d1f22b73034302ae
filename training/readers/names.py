"""Column names: the ones that have a meaning, how they are matched, and how nested ones are reached."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from nodeagent.protocol.unicode import compatible

from .secrets import HIDDEN, has_secret

Record = dict[str, Any]
Place = tuple[str | int, ...]  # the keys and indexes that lead to a value in a record

CONVERSATION = ("messages", "conversations", "conversation", "contents")
PROMPT = ("instruction", "prompt", "question", "q", "query", "user", "input", "inputs", "problem")
ANSWER = (
    *("output", "outputs", "completion", "response", "answer", "a", "assistant"),
    *("target", "targets", "solution"),
)
PASSAGE = ("context", "contexts", "passage")
REASONING = ("reasoning_content", "reasoning", "thinking")
RAW = ("text", "content", "code")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
TOOLS = ("tools", "functions", "tool_config", "toolconfig")
ID = ("id", "uuid", "row_id", "example_id", "custom_id")
MEDIA = ("image", "images", "image_url", "image_path", "audio", "audios", "video", "videos")
REJECTED = ("rejected", "rejected_response", "rejected_answer", "non_preferred_output", "dispreferred")
CHOSEN = ("chosen", "chosen_response", "chosen_answer", "preferred_output", "preferred")
PREFERENCE = (*REJECTED, *CHOSEN[:-1], "response_b", "response_k", "winner")
ENVELOPES = frozenset(("row", "data", "fields", "body", "request", "_source"))  # keys around a whole row
# Beside `text`, these only describe it. Any other column could be its answer.
METADATA = {
    *ID,
    *("line", "idx", "index", "hash", "column_1", "unnamed:_0", "meta", "metadata"),
    *("url", "source", "title", "author", "timestamp", "date", "created", "note", "notes", "comment"),
    *("path", "file", "filename", "file_name", "ext", "size", "repo", "repo_name", "license", "language"),
}
KNOWN = frozenset(
    (*CONVERSATION, *PROMPT, *ANSWER, *RAW, *SYSTEM, *TOOLS, *PREFERENCE, "input_ids", "label", "intent")
)
MOST_COLUMNS = 200
LONGEST_NAME = 200


def plain(name: str) -> str:
    """A name without the letter case and spacing that people vary."""
    return _plain(name[:LONGEST_NAME])


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", compatible(name).casefold().strip("\ufeff \t\n"))


def shown(text: str, length: int = 60) -> str:
    """The user's text, fit for a sentence or a label."""
    if has_secret(text[: length + 500]):
        return HIDDEN
    text = re.sub(r"[\t\n\r]", " ", text[: length + 1])
    text = re.sub(r"[\0-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)
    return text if len(text) <= length else text[: length - 1] + "…"


def listed(names: Iterable[str], most: int = 30) -> str:
    quoted = [f'"{shown(name)}"' for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def dotted(place: Place) -> str:
    return shown(".".join(map(str, place)), LONGEST_NAME) if place else ""


def offered(record: Record) -> list[str]:
    """Its columns, then the values inside them, such as `instances.0.output`."""
    places = [(name,) for name in record] + [
        place
        for name, value in record.items()
        if isinstance(value, dict | list) and plain(name) not in (*CONVERSATION, *TOOLS, "input_ids")
        for place in _leaves(value, (name,))
    ]
    return [dotted(place) for place in places[:MOST_COLUMNS]]


def _leaves(value: Any, place: Place) -> Iterator[Place]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, (*place, name))
    elif not isinstance(value, list):
        yield place
    elif value:
        yield from _leaves(value[0], (*place, 0))


def locate(value: Any, name: str) -> Place:
    """Where the column that someone typed is, or () if it is not there. An exact spelling wins."""
    first, _, rest = name.partition(".")
    for step, remainder in ((name, ""), (first, rest)):
        found: str | int | None = None
        if isinstance(value, dict):
            found = step if step in value else next((key for key in value if plain(key) == plain(step)), None)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            found = int(step)
        if found is not None and not remainder:
            return (found,)
        if found is not None and (inner := locate(value[found], remainder)):
            return (found, *inner)
    return ()


def value_at(record: Record, place: Place) -> Any:
    value: Any = record
    try:
        for step in place:
            value = None if isinstance(value, str) else value[step]
    except (LookupError, TypeError):
        return None
    return value if place else None
