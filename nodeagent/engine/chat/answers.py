"""One answer: its prompt, what it is held to, and how much of its text is certain so far."""

import math
from typing import Literal

from jinja2 import TemplateError

from nodeagent.engine.decoding import confidence
from nodeagent.engine.decoding.grammars import Grammars, Guide, Tool
from nodeagent.engine.decoding.rows import Row
from nodeagent.engine.tokens.dialect import certain
from nodeagent.protocol.calls import Call
from nodeagent.protocol.chat import Question
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Chance, Piece, TokenChance

LEAST_LOGPROB = -9999.0  # as OpenAI has it
PIECE_TOKENS = 64  # with twenty rivals each, these still fit in a socket's message


class TooLong(Refusal):
    """The prompt leaves no room for an answer."""


class Prompt:
    """What the answers to one question share."""

    def __init__(self, key: str, question: Question, grammars: Grammars, context: int) -> None:
        self.key, self.question, self.grammars, renderer = key, question, grammars, grammars.renderer
        self.tools = {tool["function"]["name"]: tool for tool in question.tools}
        try:
            text = renderer.render(question.messages, question.tools or None, ask=True)
        except TemplateError as error:
            raise Refusal(f"The student's template refuses this conversation: {error}") from error
        self.ids, self.opened = renderer.encode(text), renderer.dialect.is_open(text)
        if len(self.ids) >= context:
            raise TooLong(
                f"The conversation has {len(self.ids):,} tokens, and the student's context holds "
                f"{context:,} with the answer. Shorten it, or start a new one."
            )
        self.room = min(question.sampling.max_tokens, context - len(self.ids))

    def guide(self) -> Guide | None:
        question, every = self.question, self.question.tools
        if question.must_call:
            return self.calling([[self.tools[question.must_call]]])
        if question.must_call is None and not question.shape:
            return None
        rules = [self.grammars.words(question.shape)] if question.must_call is None else []
        rules += (
            [self.grammars.calls(question.messages, every, [every], question.parallel_calls)] if every else []
        )
        return self.grammars.guide(rules, self.opened)

    def calling(self, each_of: list[list[Tool]]) -> Guide:
        rule = self.grammars.calls(self.question.messages, self.question.tools, each_of, more=False)
        return self.grammars.guide([rule], self.opened)


class Answer:
    def __init__(self, prompt: Prompt, index: int) -> None:
        self.prompt, self.index, self.question = prompt, index, prompt.question
        self.renderer, self.must_call = prompt.grammars.renderer, prompt.question.must_call is not None
        self.sent_reasoning = self.sent_words = 0  # characters
        self.kept_words = ""  # of a first try, whose calls did not fit
        self._begin(prompt.guide())

    def _begin(self, guide: Guide | None) -> None:
        how = self.question.sampling
        own = how.model_copy(update={"seed": None if how.seed is None else (how.seed + self.index) % 2**64})
        self.row = Row(
            self.prompt.ids, self.prompt.room, self._ends, [], own, guide, self.question.logprobs or 0
        )
        self.reasoning = self.words = ""
        self.calls: list[Call] = []  # known once it has finished
        self.finish: Literal["", "stop", "length"] = ""
        self.sent_tokens = 0

    def _ends(self, ids: list[int]) -> bool:
        """Finds the reasoning and the words so far, without half a character or what may yet become a stop
        string or a call."""
        dialect, stop, tools = self.renderer.dialect, self.question.sampling.stop, self.question.tools
        ended = ids[-1] in self.renderer.ends
        text = self.renderer.decode(ids[: -1 if ended else None])
        self.finish = "stop" if ended else "length" if len(ids) == self.prompt.room else ""
        self.reasoning, rest = dialect.split(
            text if ended else text.rstrip("\ufffd"), self.prompt.opened, bool(self.finish)
        )
        if stops := [rest.index(each) for each in stop if each in rest and not self.must_call]:
            self.finish, rest = "stop", rest[: min(stops)]
        if self.finish:
            reply = dialect.reply(rest, tools, bool(tools))
            self.words, self.calls = reply.words, reply.calls[: None if self.question.parallel_calls else 1]
        else:
            self.words = dialect.words_so_far(certain(rest, stop), bool(tools))
        self.words = self.kept_words if self.must_call else self.words
        return bool(self.finish)

    def tries_again(self) -> bool:
        """A model that may choose whether to call writes calls freely, in its own format. If a strict tool's
        arguments then do not fit, it makes the same calls again, and is held to their schemas."""
        tools, fits = self.prompt.tools, self.prompt.grammars.fits
        strict = (call for call in self.calls if call.name in self.question.strict)
        if self.row.guide or all(fits(tools[call.name], call.arguments) for call in strict):
            return False
        self.must_call, self.kept_words, self.sent_reasoning = True, self.words, 2**31
        self._begin(self.prompt.calling([[tools[call.name]] for call in self.calls if call.name in tools]))
        return True

    def news(self) -> Piece | None:
        row = self.row
        if row.refusal:
            raise row.refusal
        if not math.isfinite(row.nats):
            raise Refusal("The model's numbers are not finite, so it cannot answer.")
        if self.finish == "stop" and self.must_call and not self.calls:
            raise Refusal("The model's call cannot be read: it has a NUL, or a number that JSON cannot hold.")
        if not (self.finish or self.question.streamed or len(row.ids) - self.sent_tokens >= PIECE_TOKENS):
            return None
        reasoning, words = self.reasoning[self.sent_reasoning :], self.words[self.sent_words :]
        self.sent_reasoning, self.sent_words = (
            self.sent_reasoning + len(reasoning),
            self.sent_words + len(words),
        )
        piece = Piece(
            question=self.prompt.key,
            index=self.index,
            reasoning=reasoning,
            content=words,
            calls=self.calls,
            logprobs=self._logprobs(),
            finish=self.finish,
        )
        if self.finish:
            piece.confidence = confidence.of(row, self.renderer) if self.finish == "stop" else 0
            piece.prompt_tokens, piece.cached_tokens, piece.tokens = len(row.prompt), row.cached, len(row.ids)
        return piece if self.finish or reasoning or words or piece.logprobs else None

    def _logprobs(self) -> list[TokenChance]:
        row, first, self.sent_tokens = self.row, self.sent_tokens, len(self.row.ids)
        if self.question.logprobs is None:
            return []
        return [
            TokenChance(
                **dict(self._chance(row.ids[n], row.chances[n])),
                top_logprobs=[self._chance(*each) for each in row.likeliest[n]] if row.rivals else [],
            )
            for n in range(first, len(row.ids))
            if row.ids[n] not in self.renderer.ends
        ]

    def _chance(self, token: int, logprob: float) -> Chance:
        spelled = self.prompt.grammars.vocabulary.decode_bytes([token])
        text = spelled.decode(errors="backslashreplace")
        return Chance(token=text, bytes=list(spelled), logprob=min(max(logprob, LEAST_LOGPROB), 0))
