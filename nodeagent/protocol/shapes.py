"""What an answer can be held to: one of some classes, or a JSON schema. The hub and the engine build the same
llguidance rule from it, so the hub can refuse at once what no machine could follow."""

import json
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from nodeagent.protocol.errors import Refusal

MOST_SCHEMA_BYTES = 100_000
ANY_OBJECT = '{"type": "object"}'
# Enough for indented JSON. With no bound, a small model may write blanks until its limit.
LAYOUT = {"whitespace_pattern": r"[ \n\t]{1,20}"}


class Shape(BaseModel):
    """It is false where there is none."""

    choices: list[str] = []
    json_schema: str = ""  # as text, since the order of its properties is the order of the answer's

    def __bool__(self) -> bool:
        return bool(self.choices or self.json_schema)

    def __str__(self) -> str:
        return f"{len(self.choices):,} classes" if self.choices else "a JSON schema"

    @property
    def rule(self) -> str:
        return f"({' | '.join(map(literal, self.choices))})" if self.choices else json_rule(self.json_schema)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: str) -> str:
    return f"%json {json.dumps(json.loads(schema) | {'x-guidance': LAYOUT})}"


def arguments_of(tool: dict[str, Any]) -> str:
    """The schema of a call's arguments, which are an object whatever else the tool says."""
    return json.dumps((tool["function"].get("parameters") or {}) | {"type": "object"}, ensure_ascii=False)


@lru_cache(256)
def objection(schema: str) -> str:
    """Why no answer can be held to this schema, or nothing."""
    from llguidance import LLMatcher

    if len(schema.encode()) > MOST_SCHEMA_BYTES:
        return f"it is over {MOST_SCHEMA_BYTES // 1000} kB"
    error = LLMatcher.validate_grammar(f"start: {json_rule(schema)}")
    return error.partition("\n")[0].rpartition("JSON schema: ")[2][:200].rstrip(".")


def require_usable(schema: str) -> None:
    if reason := objection(schema):
        raise Refusal(f"Answers cannot be held to this schema: {reason}.")
