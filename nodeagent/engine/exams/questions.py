"""Turns rows into prompts, and what a model says to them into answers within a limit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jinja2 import TemplateError

from nodeagent.engine.tokens import fidelity
from nodeagent.engine.tokens.call_formats import Tools
from nodeagent.engine.tokens.examples import Encoder, TokenSequence, windows
from nodeagent.protocol.calls import Call
from nodeagent.protocol.rows import ExamRow, Message, answer_text, final_text, with_system
from nodeagent.protocol.specs import SHOWN_REASONING, Answer

BYTES_IN_TOKEN = 3
TEXT_WINDOW = 1024
LEAST_REASONING = 4096


@dataclass
class Question:
    row: int
    prompt: list[int]  # empty when there is nothing to answer: raw text, or a prompt that cannot fit
    reference: list[TokenSequence]
    tools: Tools = None
    opened: bool = False  # its prompt has begun the reasoning
    wants_call: bool = False
    rejected: TokenSequence | None = None

    def __len__(self) -> int:
        return max(map(len, filter(None, [*self.reference, self.rejected])), default=len(self.prompt))

    def unanswered(self) -> Answer:
        return Answer(row=self.row, stopped=bool(self.reference), calls=[])


class Examiner:
    def __init__(
        self, rows: Iterable[ExamRow], encoder: Encoder, answer_limit: int, log: Callable[[str], None]
    ) -> None:
        self._encoder, self.answer_limit, self._log = encoder, answer_limit, log
        self.renderer, self.context, self.ends = encoder.renderer, encoder.max_length, encoder.renderer.ends
        # In bytes. The answer limit is for the final answer. Reasoning and the markup of calls come on top.
        self._limit = answer_limit + LEAST_REASONING * self.renderer.habits.thinking
        self._refused: list[str] = []
        self.questions = [self._question(index, row) for index, row in enumerate(rows)]

    def room(self, question: Question) -> int:
        """The most tokens worth generating: each is a byte or more, and the last may be the end token."""
        return min(self._limit + 1, self.context - len(question.prompt))

    def is_over(self, question: Question, ids: list[int]) -> bool:
        if not question.prompt:
            return True
        return ids[-1] in self.ends or len(ids) >= self.room(question) or self.too_long(ids)

    def too_long(self, ids: list[int]) -> bool:
        # The first bytes of a character decode to a mark that may be longer than the character.
        return len(self.renderer.decode(ids).rstrip("\ufffd").encode()) > self._limit

    def cut(self, question: Question, ids: list[int]) -> Answer:
        """The answer in `ids`, which include the end token if the model gave one."""
        end = next((position for position, token in enumerate(ids) if token in self.ends), None)
        own, dialect, limit = ids[:end], self.renderer.dialect, self.answer_limit
        whole = self.renderer.decode(own)
        reasoning, rest = dialect.split(clipped(whole, self._limit), question.opened)
        reply, text = dialect.reply(rest, question.tools), dialect.reply(rest, None, may_call=False).words
        if question.wants_call:  # written as its reference is, for the scorers that compare text
            calls = [call.as_stored() for call in reply.calls]
            text = answer_text({"role": "assistant", "content": reply.words, "tool_calls": calls})
        fits = len(text.encode()) <= limit
        return Answer(
            row=question.row,
            text=clipped(text, limit),
            reasoning=clipped(reasoning, SHOWN_REASONING),
            calls=within(reply.calls, limit),
            broken_call=reply.broken_call or bool(reply.calls and not within(reply.calls, limit)),
            stopped=end is not None and fits and len(whole.encode()) <= self._limit,
            tokens=len(own),
        )

    def _question(self, index: int, row: ExamRow) -> Question:
        encoder = self._encoder
        encoder.watch_for_special(row)
        if "messages" not in row:
            ids = encoder.raw_ids({"text": row["text"]} if "text" in row else {"input_ids": row["input_ids"]})
            return Question(index, [], windows(ids, min(TEXT_WINDOW, self.context)))
        try:
            return self._asked(index, with_system(row["messages"], encoder.system), row)
        except TemplateError as error:
            encoder.changed[
                f"count as unanswered, because the student's template refuses them ({error})"
            ] += 1
            self._refused.append(f"The student's template refuses exam row {index + 1}: {error}")
            return Question(index, [], [])

    def _asked(self, index: int, messages: list[Message], row: ExamRow) -> Question:
        encoder, dialect = self._encoder, self.renderer.dialect
        reference, tools = row["references"][0], row.get("tools")
        written = dialect.written(messages, reference, tools)
        sequence, whole = encoder.fit(written, messages, reference, tools)
        if not sequence:
            self._log(f"Row {index + 1} is longer than the student's context, and counts as unanswered.")
            return Question(index, [], [])
        encoder.shortened += not whole
        encoder.changed.update(dict.fromkeys(fidelity.of_prompt(dialect, written, messages, tools), 1))
        beyond = len(written.answer.encode()) - len(final_text(reference).encode())
        self._limit = max(self._limit, self.answer_limit + 2 * beyond)
        wants_call = any("tool_calls" in each for each in row["references"])
        question = Question(
            index, sequence.prompt, [sequence], tools, dialect.is_open(written.prompt), wants_call
        )
        if worse := row.get("rejected"):
            if other := row.get("rejected_after"):
                messages, tools = with_system(other["messages"], encoder.system), other.get("tools")
            question.rejected = encoder.fit(dialect.written(messages, worse, tools), messages, worse, tools)[
                0
            ]
        return question


def clipped(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")


def within(calls: list[Call], size: int) -> list[Call]:
    """Calls that are longer than the exam allows an answer to be are not sent."""
    return calls if sum(len(call.model_dump_json().encode()) for call in calls) <= size else []
