"""An answer in OpenAI's shapes: as chunks, which are sent as a stream or put together as one completion."""

import json
import secrets
import time
from collections.abc import Iterable
from typing import Any

from nodeagent.protocol.calls import Call
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Piece
from training.chat import answering, jobs, names, teacher

Json = dict[str, Any]
DONE = "data: [DONE]\n\n"
CODES = {
    names.NoSuchModel: "model_not_found",
    answering.TooLong: "context_length_exceeded",
    jobs.NoMachine: "no_machine",
    teacher.Away: "teacher_unavailable",
}


class Completion:
    def __init__(self, model: str = "") -> None:
        self.head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self.usage: Json = {}
        self.begun: set[int] = set()

    def choices(self, piece: Piece) -> list[Json]:
        """Each is that of one chunk."""
        parts = {"reasoning_content": piece.reasoning, "content": piece.content}
        deltas: list[Json] = [] if piece.index in self.begun else [{"role": "assistant", "content": ""}]
        deltas += [{name: text} for name, text in parts.items() if text]
        deltas += [{"tool_calls": [tool_call(index, call)]} for index, call in enumerate(piece.calls or [])]
        self.begun.add(piece.index)
        found = [choice(piece.index, delta) for delta in deltas or [{}] * bool(piece.logprobs)]
        if piece.logprobs:
            found[-1]["logprobs"] = {
                "content": [each.model_dump() for each in piece.logprobs],
                "refusal": None,
            }
        if not piece.finish:
            return found
        tokens = self.usage.get("completion_tokens", 0) + piece.tokens
        self.usage = {
            "prompt_tokens": piece.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": piece.prompt_tokens + tokens,
            "prompt_tokens_details": self.usage.get("prompt_tokens_details")
            or {"cached_tokens": piece.cached_tokens},
        }
        finish = "tool_calls" if piece.calls and piece.finish == "stop" else piece.finish
        return [*found, choice(piece.index, {}, finish) | {"confidence": piece.confidence}]

    def chunk(self, choices: list[Json], **more: Any) -> str:
        return event(self.head | {"object": "chat.completion.chunk", "choices": choices, **more})

    def whole(self, choices: list[Json]) -> Json:
        return self.head | {"object": "chat.completion", "choices": joined(choices), "usage": self.usage}


def joined(choices: Iterable[Json]) -> list[Json]:
    """A completion's choices, from those of its chunks."""
    whole: dict[int, Json] = {}
    calls: dict[int, dict[int, Json]] = {}
    for each in choices:
        index, delta = each.get("index", 0), each.get("delta") or {}
        empty = {"role": "assistant", "content": "", "refusal": None}
        own = whole.setdefault(
            index, {"index": index, "message": empty, "logprobs": None, "finish_reason": None}
        )
        for name in ("content", "reasoning_content", "refusal"):
            if delta.get(name):
                own["message"][name] = (own["message"].get(name) or "") + delta[name]
        for part in delta.get("tool_calls") or []:
            unnamed = {"id": part.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
            call = calls.setdefault(index, {}).setdefault(part.get("index", 0), unnamed)
            for name in call["function"]:
                call["function"][name] += (part.get("function") or {}).get(name) or ""
        if each.get("logprobs"):
            own["logprobs"] = own["logprobs"] or {"content": [], "refusal": None}
            own["logprobs"]["content"] += each["logprobs"].get("content") or []
        own |= {name: each[name] for name in ("finish_reason", "confidence") if each.get(name) is not None}
    for index, made in calls.items():
        message = whole[index]["message"]
        message |= {"content": message["content"] or None, "tool_calls": list(made.values())}
    return [whole[index] for index in sorted(whole)]


def choice(index: int, delta: Json, finish: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish}


def tool_call(index: int, call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    # Mistral's template takes back only ids of nine letters and digits.
    return {"index": index, "id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def event(document: Json) -> str:
    return f"data: {json.dumps(document)}\n\n"


def comment(sentence: str) -> str:
    """OpenAI's clients skip it."""
    return f": {' '.join(sentence.split())}\n\n"


def error(refusal: Refusal) -> Json:
    if isinstance(refusal, teacher.Rejected) and isinstance(refusal.document, dict):
        return refusal.document
    details = {
        "message": str(refusal),
        "type": "server_error" if refusal.status >= 500 else "invalid_request_error",
        "param": getattr(refusal, "param", None),
        "code": CODES.get(type(refusal))
        or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(refusal.status),
    }
    return {"error": details}
