"""Makes a normalised row from a record of a known shape."""

import hashlib
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nodeagent.protocol.rows import Example, Message, answer_text, as_context, is_trained, waits
from nodeagent.protocol.unicode import compatible

from . import names, ratings
from .conversations import check_trainable, drop_blank_answer, is_formula_error, messages_of
from .json_values import as_text, parse_cell, without_nulls
from .names import Place, Record, dotted, listed, plain, value_at
from .parts import MEDIA_REASON, are_parts, content_of, reasoning_of
from .records import FORMULA_ERROR, BadRow
from .row import Row
from .shapes import Shape
from .tools import tools_of
from .turns import MENTIONED, ROLES, fields_of, folded, turns_in

BLOCKS = re.compile(r"""\[\s*+\{\s*+["']text["']|\{\s*+["']parts["']""")  # a system prompt's, in a cell


def fingerprint(*texts: str) -> str:
    """Projects remember these for good, so any change here would let exam rows into training."""
    folded = [" ".join(compatible(text).casefold().split()) for text in texts]
    return hashlib.blake2b("\n".join(folded).encode(), digest_size=8).hexdigest()


def key_of(messages: list[Message]) -> str:
    return fingerprint(*[message["content"] for message in messages if message["role"] == "user"])


def example_of(record: Record, shape: Shape, row: Row) -> Example:
    if shape.media and any(record.get(key) for key in shape.media):
        raise BadRow(MEDIA_REASON)
    good = _rating(record, shape, row) if shape.verdict or shape.score else None
    if good is False and not shape.rated:
        raise BadRow("the answer is rated as bad")
    example = BUILDERS[shape.kind](record, shape, row)
    if shape.rejected:
        _add_rejected(example, record, shape, row)
    elif shape.rated and good is not None and not waits(messages := example["messages"]):
        _end_at(example, max(at for at, each in enumerate(messages) if is_trained(each)))
        example["good"] = good
    example["group"] = example["key"]
    if shape.group:
        if (group := as_text(value_at(record, shape.group))).strip():
            example["group"] = fingerprint(group)
        else:
            row.note("Rows with nothing in the group column are grouped by their prompt.")
    example["line"] = row.line
    if shape.id:
        given = value_at(record, shape.id)
        text = "" if given is None else as_text(given).strip()
        if text and text.isprintable() and len(text) <= names.LONGEST_NAME:
            example["id"] = given if type(given) is int else text
    return example


def _add_rejected(example: Example, record: Record, shape: Shape, row: Row) -> None:
    """A pair is the first answer at which its two conversations part."""
    better = example["messages"]
    if shape.whole:
        worse = [
            *better[:-1],
            *_turns("assistant", _structure(_value(record, shape.rejected, row), row), row),
        ]
        check_trainable(worse)
    else:
        worse = _chat(record, replace(shape, answer=shape.rejected), row)["messages"]
    said = enumerate(zip(better, worse, strict=False))
    at = next((n for n, (one, other) in said if _said(one) != _said(other)), None)
    if at is None:
        raise BadRow("the chosen and the rejected answer are the same")
    if not (is_trained(better[at]) and is_trained(worse[at])):
        raise BadRow("the chosen and the rejected answer follow different prompts")
    if better[at + 1 :] or worse[at + 1 :]:
        row.note("Turns after the first answer on which a pair differs are not used.")
    _end_at(example, at)
    example["rejected"] = worse[at]


def _said(message: Message) -> tuple[str, str, str]:
    return message["role"], answer_text(message).strip(), message.get("reasoning_content", "")


def _end_at(example: Example, last: int) -> None:
    messages = example["messages"]
    example["messages"] = [*as_context(messages[:last]), messages[last]]
    example["key"] = key_of(example["messages"])


def _rating(record: Record, shape: Shape, row: Row) -> bool | None:
    verdict, score = value_at(record, shape.verdict), value_at(record, shape.score)
    approves = ratings.verdict_of(verdict)
    if shape.verdict == shape.score and ratings.spelling_of(verdict)[-1:].isdigit():
        approves = None  # a score of 0 or 1 is on a scale that we do not know
    good = None if approves is None else approves != (plain(dotted(shape.verdict)) in ratings.OBJECTIONS)
    if good is False or (good and shape.rated):
        return good
    if approves is None and verdict not in (None, ""):
        row.note(f"Answers are trained whatever their rating in {listed([dotted(shape.verdict)])}.")
    elif shape.score != shape.verdict and score not in (None, ""):
        row.note(f"Answers are trained whatever their rating in {listed([dotted(shape.score)])}.")
    return good


def _chat(record: Record, shape: Shape, row: Row) -> Example:
    asked = _value(record, shape.whole or shape.prompt, row)
    asked = asked if shape.whole and isinstance(asked, list) else _structure(asked, row)
    answer = _structure(_value(record, shape.answer or shape.reply, row), row)
    tools = value_at(record, shape.tools) or _setting(names.TOOLS, asked, answer)
    if isinstance(asked, dict | list) and _is_padded([asked, answer, tools]):
        asked, answer, tools = without_nulls([asked, answer, tools])
    messages = _whole(asked, answer, shape, row) if shape.whole else _pair(asked, answer, record, shape, row)
    unanswered = shape.may_wait and drop_blank_answer(messages)
    check_trainable(messages, unanswered)
    if (
        shape.reasoning
        and not unanswered
        and (reasoning := reasoning_of(value_at(record, shape.reasoning), row)).strip()
    ):
        next(filter(is_trained, reversed(messages))).setdefault("reasoning_content", reasoning)
    system = value_at(record, shape.system) or _setting((*names.SYSTEM, "instructions"), asked, answer)
    if system and (system := _system_text(system, row)).strip():
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            row.note("A conversation's own system turn is used in place of the system column.")
    example: Example = {"messages": messages}
    if tools and (tools := tools_of(tools, row)):
        example["tools"] = tools
    example["key"] = key_of(messages)
    return example


def _structure(value: Any, row: Row) -> Any:
    """The turns or parts that a cell spells out. Any other text, JSON or not, stays as it was typed."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if not (mention := MENTIONED.search(value)):
        return value
    try:
        parsed = parse_cell(value, row.limits, row.line)
    except ValueError:
        if mention[1] in ("role", "from") and value[: mention.start()].split() in (["[{"], ["[", "{"]):
            raise BadRow("the conversation is not a JSON list of turns") from None
        return value
    if turns_in(parsed) or are_parts(parsed):
        return parsed
    if mention[1] != "type":
        row.note("JSON that resembles turns, but is not understood as such, is trained as text.")
    return value


def _setting(wanted: tuple[str, ...], *values: Any) -> Any:
    """What a request or a response holds beside its turns."""
    for value in values:
        if isinstance(value, dict) and turns_in(value):
            for key, inner in value.items():
                if inner and plain(key) in wanted:
                    return inner
    return None


def _is_padded(value: Any) -> bool:
    """Arrow gives each object the keys of all the others, as nulls, and they stay when it is saved as JSON.

    An argument may be null on purpose, so this looks for nulls where nobody writes them.
    """
    if isinstance(value, list):
        return any(map(_is_padded, value))
    if not isinstance(value, dict):
        return False
    if len(value) == 2 and isinstance(value.get("content"), str):
        return False  # nearly every turn
    if ROLES.get(folded(value.get("role"))) == "user" and without_nulls(value) != value:
        return True
    if isinstance(properties := value.get("properties"), dict) and None in properties.values():
        return True
    return any(map(_is_padded, value.values()))


def _system_text(value: Any, row: Row) -> str:
    if isinstance(value, str) and BLOCKS.match(value):
        with suppress(ValueError):
            value = parse_cell(value, row.limits, row.line)
    if turns := turns_in(value := _structure(value, row)):
        texts = [message["content"] for message in messages_of(turns, row)]
    else:
        texts = content_of([value] if fields_of(value).keys() == {"text"} else value, row).words
    if any(map(is_formula_error, texts)):
        raise BadRow(FORMULA_ERROR)
    return "\n".join(texts)


def _whole(turns: Any, reply: Any, shape: Shape, row: Row) -> list[Message]:
    messages = messages_of(turns, row)
    if reply in (None, "", []) or not messages:
        return messages
    if messages[-1]["role"] == "assistant":
        row.note(f"{listed([dotted(shape.reply)])} is not used where the conversation has its answer.")
        return messages
    return as_context(messages) + _turns("assistant", reply, row)


def _pair(prompt: Any, answer: Any, record: Record, shape: Shape, row: Row) -> list[Message]:
    answered = _turns("assistant", answer, row)
    if answered[0]["role"] in ("system", "user"):  # the answer column holds the whole conversation
        return answered
    if isinstance(prompt, list) and not (turns_in(prompt) or are_parts(prompt)):
        raise BadRow("the prompt is a list, not one text")
    asked = as_context(_turns("user", prompt, row))
    if shape.input:
        _add_input(asked, _structure(_value(record, shape.input, row), row), row)
    return [*_history(value_at(record, shape.history), row), *asked, *answered]


def _turns(role: Any, value: Any, row: Row) -> list[Message]:
    if not isinstance(value, str):
        if turns := turns_in(value):
            return messages_of(turns, row)
        if are_parts(value):
            return messages_of([{"role": role, "content": value}], row)
    return [{"role": role, "content": row.text(value)}]


def _add_input(asked: list[Message], value: Any, row: Row) -> None:
    if turns := turns_in(value):
        asked[:0] = as_context(messages_of(turns, row))
        return
    is_passages = isinstance(value, list) and all(isinstance(item, str) for item in value)
    extra = "\n\n".join(value) if is_passages else row.text(value)
    last = next((message for message in reversed(asked) if message["role"] == "user"), None)
    if last and extra.strip():
        if is_formula_error(extra) or is_formula_error(last["content"]):
            raise BadRow(FORMULA_ERROR)
        last["content"] = f"{last['content']}\n\n{extra}" if last["content"].strip() else extra


def _value(record: Record, place: Place, row: Row) -> Any:
    for depth, step in enumerate(place):
        if isinstance(step, int) and isinstance(items := value_at(record, place[:depth]), list) and items[1:]:
            row.note(f"Only one of the items in {listed([dotted(place[:depth])])} is used.")
    return value_at(record, place)


def _history(value: Any, row: Row) -> list[Message]:
    if not value:
        return []
    reason = "the history is not a list of turns, or of [prompt, answer] pairs"
    pairs = row.decoded(value, reason)
    if turns := turns_in(pairs):
        return messages_of(turns, row)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow(reason)
    return [turn for q, a in pairs for turn in (*_turns("user", q, row), *_turns("assistant", a, row))]


def _text(record: Record, shape: Shape, row: Row) -> Example:
    value = _value(record, shape.whole, row)
    if isinstance(value, dict | list):
        raise BadRow("the text is a JSON object or list, not a string")
    if not (text := as_text(value)).strip():
        raise BadRow("the text is empty")
    if is_formula_error(text):
        raise BadRow(FORMULA_ERROR)
    return {"text": text, "key": fingerprint(text)}


def _tokens(record: Record, shape: Shape, row: Row) -> Example:
    reason = "the token ids are not a list of whole numbers from 0 up"
    ids = row.decoded(value_at(record, shape.whole), reason)
    if not isinstance(ids, list) or set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= 1 << 31:
        raise BadRow(reason)
    if mask := value_at(record, shape.mask):
        reason = "the attention mask does not match the token ids"
        mask = row.decoded(mask, reason)
        if not isinstance(mask, list) or len(mask) != len(ids) or not any(mask):
            raise BadRow(reason)
        if not all(mask):
            ids = [token for token, attended in zip(ids, mask, strict=True) if attended]
            row.note("Padding, where the attention mask is 0, was removed.")
    return {"input_ids": ids, "key": fingerprint(" ".join(map(str, ids)))}


BUILDERS = {"chat": _chat, "text": _text, "tokens": _tokens}
