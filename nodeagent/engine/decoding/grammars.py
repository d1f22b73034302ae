"""Holds an answer to classes, a schema or a tool's arguments, as this student would write them."""

import json
import re
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from nodeagent.engine.tokens.dialect import PROBE
from nodeagent.engine.tokens.probing import calling
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol import shapes
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Message, answer_text
from nodeagent.protocol.shapes import Shape, literal

Tool = dict[str, Any]
ANYTHING = "/(?s:.)*/"
ARGUMENTS = {"roundhouse_key": 1}
LIMITS = LLParserLimits(verbose_errors=False)  # its defaults give up on a grammar that is too slow


class Guide:
    """Follows one answer through its grammar. Any of the student's stop tokens may end it."""

    def __init__(self, matcher: LLMatcher, ends: list[int]) -> None:
        self.matcher, self.ends = matcher, ends
        self._require_sound()

    def allows(self, token: int) -> bool:
        return (
            self.matcher.is_accepting() if token in self.ends else bool(self.matcher.validate_tokens([token]))
        )

    def masked(self, logits: torch.Tensor) -> torch.Tensor:
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)[: len(logits)] > 0
        self._require_sound()
        allowed[self.ends] = self.matcher.is_accepting()
        if not allowed.any():
            raise Refusal("The student has no token with which this answer could go on.")
        return logits.where(torch.from_numpy(allowed), -torch.inf)

    def accept(self, token: int) -> None:
        if token not in self.ends:
            self.matcher.consume_token(token)
            self._require_sound()

    def _require_sound(self) -> None:
        if error := self.matcher.get_error():
            raise Refusal(f"Answers cannot be held to this: {error.splitlines()[0][:200].rstrip('.')}.")


@lru_cache(4)
def vocabulary(tokens: Any, size: int, end: int) -> LLTokenizer:
    try:
        return LLTokenizer(tokens.to_str(), n_vocab=max(size, tokens.get_vocab_size()), eos_token=end)
    except ValueError as error:
        raise Refusal(f"This student's tokenizer cannot hold answers to a shape: {error}") from error


class Grammars:
    def __init__(self, renderer: Renderer, size: int) -> None:
        """`size` is that of the model's vocabulary."""
        self.renderer, self.size = renderer, size
        self._compiled = lru_cache(32)(self._compile)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        return vocabulary(self.renderer.tokens, self.size, self.renderer.end)

    def guide(self, rules: list[str], opened: bool) -> Guide:
        """For an answer that meets any of `rules`. With `opened`, its prompt has begun the reasoning."""
        return Guide(self._compiled(" | ".join(rules), opened).deep_copy(), self.renderer.ends)

    def _compile(self, body: str, opened: bool) -> LLMatcher:
        habits, more = self.renderer.habits, ""
        thought = '" "?' if self._adds_space else ""
        if not habits.verbatim and (opened or habits.thinking):
            first, *rest = self._parts(habits.after_reasoning.strip())
            # Text that could also be reasoning must end the reasoning where it first appears.
            more = f"thought[lazy]: {ANYTHING} {first}" if first[0] == '"' else f"thought: {ANYTHING} {first}"
            opening = "" if opened else self._text(habits.before_reasoning.strip())
            thought += rf" {opening} thought {' '.join(rest)} /\n{{0,2}}/"
        return LLMatcher(self.vocabulary, f"start: {thought} ({body})\n{more}", log_level=0, limits=LIMITS)

    def words(self, shape: Shape) -> str:
        habits = self.renderer.habits
        leads = " | ".join(filter(None, map(self._text, habits.leads)))
        trail = f"({self._text(habits.trail)})?" if habits.trail else ""
        return f"{f'({leads})?' if leads else ''} {shape.rule} {trail}"

    def calls(self, messages: list[Message], tools: list[Tool], each_of: list[list[Tool]], more: bool) -> str:
        """One call for each list in `each_of`, of any tool in it. With `more`, the last may be repeated."""
        before, between, joint, after = self._layout(messages, tools)

        def one(tool: Tool) -> str:
            schema = shapes.arguments_of(tool)
            rule = shapes.json_rule(shapes.ANY_OBJECT if shapes.objection(schema) else schema)
            return f"{literal(tool['function']['name'])} {between} {rule}"

        slots = [f"({' | '.join(map(one, choice))})" for choice in each_of]
        again = f"({joint} {slots[-1]})*" if more and joint else ""
        return f"{before} {f' {joint} '.join(slots if joint else slots[:1])} {again} {after}"

    def _layout(self, messages: list[Message], tools: list[Tool]) -> list[str]:
        """What stands before a call's name, between that and its arguments, between two calls, and after the
        last. Where the student's own format is not JSON, it is the one that is read from any student."""
        one = calling(ARGUMENTS, name=PROBE)[0]
        two: Message = one | {"tool_calls": 2 * one["tool_calls"]}
        written = "|".join(re.escape(json.dumps(ARGUMENTS, separators=(",", colon))) for colon in (":", ": "))
        call = f"{PROBE}(.*?)(?:{written})"
        for turn in (two, one):
            if (text := self._written(messages, turn, tools)) and (
                found := re.fullmatch(f"(.*?){call}(?:(.*?){call})?(.*)", text, re.DOTALL)
            ):
                break
        else:
            found = re.fullmatch(f"(.*?){call}(.*?){call}(.*)", answer_text(two), re.DOTALL)
        assert found
        return [self._text(found[group] or "") for group in (1, 2, 3, 5)]

    def _written(self, messages: list[Message], turn: Message, tools: list[Tool]) -> str:
        dialect = self.renderer.dialect
        try:
            written = dialect.written(messages, turn, tools)
        except TemplateError:  # some take only one call at a time
            return ""
        return dialect.split(written.answer, dialect.is_open(written.prompt))[1]

    def fits(self, tool: Tool, arguments: dict[str, Any]) -> bool:
        matcher = self._of_schema(shapes.arguments_of(tool)).deep_copy()
        ids = self.vocabulary.greedy_tokenize(json.dumps(arguments, ensure_ascii=False))
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def _of_schema(self, schema: str) -> LLMatcher:
        return LLMatcher(self.vocabulary, f"start: {shapes.json_rule(schema)}", log_level=0, limits=LIMITS)

    def _text(self, text: str) -> str:
        return " ".join(self._parts(text))

    def _parts(self, text: str) -> list[str]:
        """A grammar's text never matches a special token, so those go by their numbers."""
        pieces = filter(None, self._special_pattern.split(text))
        return [f"<[{self._special[each]}]>" if each in self._special else literal(each) for each in pieces]

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self.renderer.tokens.get_added_tokens_decoder()
        return {token.content: id for id, token in added.items() if self.vocabulary.is_special_token(id)}

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return re.compile(
            f"({'|'.join(map(re.escape, sorted(self._special, key=len, reverse=True))) or '(?!)'})"
        )

    @cached_property
    def _adds_space(self) -> bool:
        """SentencePiece puts a space before a text, and takes it off again."""
        return self.vocabulary.decode_bytes(self.renderer.encode("a")).startswith(b" ")
