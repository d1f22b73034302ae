"""Turns and tools in OpenAI's, ShareGPT's and kindred spellings, as our messages."""

from dataclasses import dataclass
from typing import Any

from nodeagent.protocol.rows import Message, is_trained

from .json_values import Repeated, as_text, parse
from .limits import Limits
from .names import listed, plain
from .records import BadRow, Notes

ROLES: dict[str, Any] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
SPELLINGS = {"from": "role", "value": "content", "text": "content", "parts": "content"}
FIELDS = {"role", "content", "tool_calls", "function_call", "tool_call_id", "name", "weight"}
MEDIA_REASON = "has an image, audio, video or file, and Roundhouse trains on text only"


@dataclass(slots=True)
class Row:
    """What converting one record needs besides the record."""

    line: int
    notes: Notes
    limits: Limits

    def note(self, sentence: str) -> None:
        self.notes.add(sentence, self.line)

    def decoded(self, value: Any, reason: str) -> Any:
        """Tables, and OpenAI's tool calls, hold JSON inside a string."""
        if isinstance(value, BadRow):
            raise value
        try:
            return parse(value, self.limits, self.line) if isinstance(value, str) else value
        except ValueError:
            raise BadRow(reason) from None


def is_turns(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and any(plain(key) in ("role", "from") for key in value[0])
    )


def messages_of(value: Any, row: Row) -> list[Message]:
    turns = row.decoded(value or [], "the conversation is not a JSON list of turns")
    if not isinstance(turns, list):
        raise BadRow("the conversation is not a JSON list of turns")
    return [_message(turn, row) for turn in turns]


def check_trainable(messages: list[Message]) -> None:
    if not messages:
        raise BadRow("no conversation")
    asked = trained = False
    for message in messages:
        blank = not message["content"] or message["content"].isspace()
        if message["role"] == "user":
            if blank:
                raise BadRow("the prompt is empty")
            asked = True
        elif is_trained(message):
            if blank and "tool_calls" not in message:
                raise BadRow("the answer is empty")
            trained = True
    if not asked:
        raise BadRow("no user turn")
    if not trained:
        raise BadRow("no assistant turn to train on")


def _message(turn: Any, row: Row) -> Message:
    if not isinstance(turn, dict):
        raise BadRow('a turn is not an object with a "role" and a "content"')
    if isinstance(turn, Repeated):
        raise BadRow("gives one key twice")
    role, content = turn.get("role"), turn.get("content")
    if len(turn) == 2 and role in ("user", "assistant", "system") and isinstance(content, str):
        return {"role": role, "content": content}  # nearly every turn
    if not turn.keys() <= FIELDS:
        turn = _respelt(turn, row)
    speaker = plain(as_text(turn.get("role")))
    if speaker not in ROLES:
        raise BadRow("a turn's role is missing, or is not system, user, assistant or tool")
    message: Message = {"role": ROLES[speaker], "content": _content(turn.get("content"), row)}
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        calls, message["content"] = message["content"], ""
    if calls:
        if message["role"] != "assistant":
            raise BadRow("a turn that is not the assistant's calls a tool")
        calls = row.decoded(calls, "a tool call is not valid JSON")
        message["tool_calls"] = [_call(call, row) for call in (calls if isinstance(calls, list) else [calls])]
    if turn.get("tool_call_id"):
        message["tool_call_id"] = as_text(turn["tool_call_id"])
    if turn.get("name"):
        message["name"] = as_text(turn["name"])
    if message["role"] == "assistant" and turn.get("weight") not in (None, 1, "1"):
        if turn["weight"] not in (0, "0"):
            raise BadRow("a turn's weight is neither 0 nor 1")
        message["weight"] = 0
    return message


def _respelt(turn: dict[str, Any], row: Row) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in turn.items():
        name = SPELLINGS.get(plain(key), plain(key))
        if name in FIELDS and fields.get(name) is None:
            fields[name] = value
        elif value and name in ("images", "audio"):
            raise BadRow(MEDIA_REASON)
        elif value is not None:
            row.note(f"The field {listed([key])} of a turn is not used.")
    return fields


def _content(content: Any, row: Row) -> str:
    if isinstance(content, list):
        return "".join(map(_part, content))
    if isinstance(content, dict):
        if content.get("type") in ("text", "image", "image_url"):
            return _part(content)
        row.note("A JSON object or list is trained as JSON text.")
    return as_text(content)


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = as_text(part.get("type") or "text") if isinstance(part, dict) else ""
    if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
        return part["text"]
    if any(word in kind for word in ("image", "audio", "video", "file", "document")):
        raise BadRow(MEDIA_REASON)
    raise BadRow("a turn's content has a part that is not text")


def _function(entry: Any, reason: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(reason)
    return function


def _call(call: Any, row: Row) -> dict[str, Any]:
    function = _function(call, "a tool call names no function")
    reason = "a tool call's arguments are not a JSON object"
    arguments = row.decoded(function.get("arguments") or {}, reason)
    if not isinstance(arguments, dict):
        raise BadRow(reason)
    identity = {"id": as_text(call["id"])} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools_of(value: Any, row: Row) -> list[dict[str, Any]]:
    reason = "the tools are not a JSON list of named functions"
    tools = row.decoded(value, reason)
    if not isinstance(tools, list):
        raise BadRow(reason)
    functions = (_function(tool, reason) for tool in tools)
    return [{"type": "function", "function": {k: v for k, v in f.items() if k != "type"}} for f in functions]
