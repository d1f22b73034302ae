"""What a model is told, and whether its answer keeps to the classes or the schema."""

import json
from functools import cached_property
from typing import Any, NoReturn

from nodeagent.protocol.calls import is_shallow
from nodeagent.protocol.errors import Refusal, at_field
from nodeagent.protocol.rows import Message
from nodeagent.protocol.scorers import as_object, normalise
from nodeagent.protocol.shapes import Shape
from training.models import Reply
from training.models.askings import Brief, Model
from training.options import Teaching

Problem = Reply.Problem
MOST_CLASSES = 1000


def of_teacher(model: Model, given: Teaching, otherwise: str = "") -> Brief:
    """`otherwise` is its instruction, if none is given."""
    shape = shape_in(given.choices, given.json_schema)
    return Brief(model=model, instruction=given.instruction.strip() or otherwise, **dict(shape))


def shape_in(choices: str | list[str], schema: str | dict[str, Any]) -> Shape:
    if choices and schema:
        raise Refusal("Give classes or a schema, not both.", field="json_schema")
    with at_field("choices"):
        classes = classes_in(choices)
    with at_field("json_schema"):
        return Shape(choices=classes, json_schema=schema_in(schema))


def classes_in(given: str | list[str]) -> list[str]:
    """As text, they are a JSON list, one to a line, or all on one line with commas or semicolons between."""
    if isinstance(given, str):
        text, lines = given.strip(), given.strip().splitlines()
        if text.startswith('["') or (text.startswith("[") and lines[0].strip() == "["):
            given = parsed(text, "The classes look like JSON, but are not")
        else:
            given = lines if len(lines) != 1 else text.replace(";", ",").replace("\t", ",").split(",")
    if not all(isinstance(each, str) for each in given):
        raise Refusal("Each class is a text.")
    spellings: dict[str, str] = {}
    for name in filter(None, map(str.strip, given)):
        spellings.setdefault(normalise(name), name)
    if given and not 2 <= len(spellings) <= MOST_CLASSES:
        raise Refusal(f"Give from 2 to {MOST_CLASSES:,} different classes, one to a line.")
    return list(spellings.values())


def schema_in(given: str | dict[str, Any]) -> str:
    """It may still be inside OpenAI's `response_format`."""
    if not given:
        return ""
    schema = parsed(given if isinstance(given, str) else json.dumps(given), "The schema is not JSON")
    for wrapper in ("json_schema", "schema"):
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    is_object = isinstance(schema, dict) and (schema.get("type") == "object" or "properties" in schema)
    if not is_object:
        raise Refusal('Give the JSON Schema of an object, which has "type": "object" and its "properties".')
    try:
        validator_of(schema)
    except ValueError as error:
        raise Refusal(f"The schema cannot be used: {str(error).splitlines()[0][:200].rstrip('.')}.") from None
    return json.dumps(schema, ensure_ascii=False)


def parsed(text: str, problem: str) -> Any:
    try:
        value = json.loads(text)
        written = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{problem}: {error}.") from None
    if len(written) > 100_000 or b"\\u0000" in written or not is_shallow(value):
        raise Refusal("That JSON is over 100 kB, is nested too deeply, or has a NUL character.")
    return value


def validator_of(schema: dict[str, Any]) -> Any:
    """It fetches no reference, and its patterns take linear time."""
    import jsonschema_rs

    def refuse(_uri: str) -> NoReturn:
        raise ValueError("a reference must be within the schema")

    return jsonschema_rs.validator_for(schema, retriever=refuse, pattern_options=jsonschema_rs.RegexOptions())


def system_of(brief: Brief, own: str = "") -> str:
    """`own` is a row's system prompt."""
    parts = [brief.instruction or brief.model.system, own]
    if brief.choices:
        parts.append("\n".join(["Answer with exactly one of these, and nothing else:", *brief.choices]))
    if brief.json_schema:
        parts.append(
            f"Answer with one JSON object that fits this schema, and nothing else:\n{brief.json_schema}"
        )
    return "\n\n".join(dict.fromkeys(filter(None, parts)))


def messages_for(brief: Brief, turns: list[Message], earlier: Reply) -> list[Message]:
    """At a temperature of zero, the same question would get the same bad answer."""
    own, rest = (turns[0]["content"], turns[1:]) if turns[0]["role"] == "system" else ("", turns)
    system = system_of(brief, own)
    if earlier.problem in (Problem.NO_CLASS, Problem.NO_FIT, Problem.EMPTY):
        system += (
            f"\n\nThis is try {earlier.tries + 1}. The last one failed: {earlier.get_problem_display()}."
        )
    return [{"role": "system", "content": system.strip()}, *rest] if system else rest


class Checker:
    def __init__(self, brief: Brief) -> None:
        self.brief, self.classes = brief, {normalise(name): name for name in brief.choices}

    @cached_property
    def validator(self) -> Any:
        return validator_of(json.loads(self.brief.json_schema))

    def check(self, text: str, has_calls: bool) -> tuple[str, str]:
        """The answer as it will be trained on, and its problem if it has one."""
        if not (text or has_calls):
            return text, Problem.EMPTY
        if self.classes:
            name = self.classes.get(normalise(text)) or self.classes.get(normalise(text.strip("*")))
            return (name, "") if name and not has_calls else (text, Problem.NO_CLASS)
        if not self.brief.json_schema:
            return text, ""
        try:
            written = json.dumps(value := as_object(text), ensure_ascii=False, allow_nan=False)
            fits = value is not None and written.encode() and self.validator.is_valid(value)
        except ValueError:  # a number that JSON cannot hold, or half an emoji
            fits = False
        return (written, "") if fits and not has_calls else (text, Problem.NO_FIT)
