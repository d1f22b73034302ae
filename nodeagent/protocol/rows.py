"""Normalised rows, as datasets and exams store them and as the engine reads them: one JSON object a line."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NotRequired, TypedDict

from nodeagent.protocol.habits import THINK, THOUGHT


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning_content: NotRequired[str]  # what an assistant thought first, if the file kept that apart
    # Each is {"type": "function", "function": {"name": str, "arguments": dict}}, with an "id" if it had one.
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[int]  # 0 on an assistant turn that is context only


class Example(TypedDict, total=False):
    """Has exactly one of `messages`, `text` and `input_ids`."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    text: str
    input_ids: list[int]
    rejected: Message  # a worse answer than its last turn, to the same prompt
    good: bool  # how its last turn was rated
    # Both are 16 hex digits. `key` stands for what the user asked, whatever its case and spacing;
    # `group` is the same, unless a group column was chosen.
    key: str
    group: str
    line: int  # where it starts in the uploaded file
    id: str | int  # what that file called it, if anything
    corrected: bool  # a person has edited it on the hub
    by: str  # the model that gave its answer, unless the file did
    request: str  # the hash of the request that it was made of
    unexamined: bool  # it was not drawn at random, so it may be trained on and never examined on


BOOKKEEPING = ("key", "group", "line", "id", "corrected", "by", "request", "unexamined")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def waits(messages: list[Message]) -> bool:
    """For a teacher's answer."""
    return not any(map(is_trained, messages))


def as_context(turns: list[Message]) -> list[Message]:
    """None of these is trained."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def with_system(messages: list[Message], system: str) -> list[Message]:
    """A round's system prompt takes the place of a row's own."""
    if not system:
        return messages
    rest = messages[1:] if messages and messages[0]["role"] == "system" else messages
    return [{"role": "system", "content": system}, *rest]


def content_of(example: Example) -> dict[str, object]:
    """A row without the hub's bookkeeping."""
    return {name: value for name, value in example.items() if name not in BOOKKEEPING}


def as_downloaded(example: Example, with_line: bool = False) -> dict[str, object]:
    known: dict[str, Any] = dict(example)
    return {name: known[name] for name in ("id", "line")[: 1 + with_line] if name in known} | content_of(
        example
    )


def dump_line(row: object) -> bytes:
    return json.dumps(row, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def load_lines(lines: Iterable[bytes]) -> Iterator[Any]:
    return map(json.loads, lines)


class ExamRow(TypedDict, total=False):
    """A prompt (`messages`) with every answer that counts as right, or raw `text` or `input_ids`."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    references: list[Message]
    rejected: Message  # a worse answer than the one reference
    rejected_after: Example  # the prompt of that answer, if it has another
    text: str
    input_ids: list[int]
    key: str
    group: str
    by: str
    # These three are stored beside an exam's file.
    line: int
    id: str | int
    corrected: bool


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning with which an answer opens, and the rest. A model whose prompt had opened the block has
    written only its end, and one that was cut off only its start."""
    if text.lstrip().startswith(THINK):
        reasoning, _, rest = text.partition(THOUGHT)
        if rest.lstrip().startswith(THINK):  # an empty block from a template, and then the model's own
            more, _, rest = rest.partition(THOUGHT)
            reasoning += more
        return reasoning.replace(THINK, "").strip(), rest.lstrip()
    reasoning, closed, rest = text.partition(f"\n{THOUGHT}")
    return (reasoning.strip(), rest.lstrip()) if closed and THINK not in reasoning else ("", text)


def apart(message: Message) -> tuple[str, Message]:
    """An assistant's reasoning, wherever the turn holds it, and the turn without it."""
    if message["role"] != "assistant":
        return "", message
    final = message.copy()
    inline, final["content"] = split_reasoning(message["content"])
    return final.pop("reasoning_content", "").strip() or inline, final


def final_text(message: Message) -> str:
    return answer_text(apart(message)[1])


def answer_text(message: Message) -> str:
    """A turn as plain text, with its tool calls written the way most small models write them."""
    calls = [
        {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
        for call in message.get("tool_calls", [])
    ]
    tagged = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    return "\n".join(filter(None, [message["content"], *tagged]))
