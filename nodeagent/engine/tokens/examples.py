"""Fits rows into token sequences, marking which tokens carry loss. An answer is never cut."""

from bisect import bisect_left
from collections import Counter, abc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from jinja2 import TemplateError

from nodeagent.engine.tokens import fidelity
from nodeagent.engine.tokens.call_formats import Tools
from nodeagent.engine.tokens.dialect import Written
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Preview, Span
from nodeagent.protocol.rows import Example, ExamRow, Message, apart, is_trained, with_system

PREVIEW_ROWS = 3
PREVIEW_CHARACTERS = 6000
COUNTS = (
    "rows",
    "shortened",
    "tokens",
    "trained_tokens",
    "longest",
    "dropped",
    "changed",
    "special",
    "left_out",
)


@dataclass(frozen=True, slots=True)
class TokenSequence:
    ids: np.ndarray
    trained: np.ndarray  # true where predicting that token carries loss

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> "TokenSequence":
        ids = np.array(prompt + answer, np.int32)
        return cls(ids, np.arange(len(ids)) >= len(prompt))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def prompt(self) -> list[int]:
        return self.ids[~self.trained].tolist()

    @property
    def answer(self) -> list[int]:
        return self.ids[self.trained].tolist()


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    most = min(len(one), len(other))
    differing = np.flatnonzero(one[:most] != other[:most])
    return int(differing[0]) if len(differing) else most


def windows(ids: list[int], length: int) -> list[TokenSequence]:
    """Windows overlap by one token, so that every token but the first is predicted exactly once."""
    starts = range(0, len(ids) - 1, length - 1)
    return [TokenSequence.of(ids[start : start + 1], ids[start + 1 : start + length]) for start in starts]


@dataclass
class Encoder:
    renderer: Renderer
    system: str
    max_length: int
    vocabulary: int
    last_only: bool = False  # an example is a row's last answer, and then its rejected one, if it has one
    rows: int = 0
    shortened: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    longest: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)  # rows, by what they lost on the way
    special: Counter[str] = field(default_factory=Counter)
    left_out: list[int] = field(default_factory=list)  # with `last_only`, which rows were dropped

    def encode(
        self, rows: Iterable[Example], tick: Callable[[], None] = lambda: None
    ) -> list[list[TokenSequence]]:
        return list(self.examples(rows, tick))

    def examples(self, rows: Iterable[Example], tick: Callable[[], None]) -> Iterator[list[TokenSequence]]:
        """Each example is the sequences of one conversation, or one window of text."""
        for row in rows:
            self.rows += 1
            tick()
            self.watch_for_special(row)
            for example in self._from_row(row):
                self.require_known(example)
                self.tokens += sum(map(len, example))
                self.trained_tokens += sum(int(sequence.trained.sum()) for sequence in example)
                self.longest = max(self.longest, *map(len, example))
                yield example

    def _from_row(self, row: Example) -> list[list[TokenSequence]]:
        if "messages" not in row:
            if parts := windows(self.raw_ids(row), self.max_length):
                return [[window] for window in parts]
            return self._drop("they have only one token")
        try:
            messages, tools = with_system(row["messages"], self.system), row.get("tools")
            if self.last_only:
                answers = [messages[-1], *filter(None, [row.get("rejected")])]
                sequences = self._alternatives(messages[:-1], answers, tools)
            else:
                sequences = self._conversation(messages, tools)
        except TemplateError as error:
            return self._drop(f"the student's template refuses them ({error})")
        except fidelity.Unfit as reason:
            return self._drop(str(reason))
        if not sequences:
            return self._drop(f"they are longer than the maximum length of {self.max_length:,} tokens")
        return [sequences]

    def _drop(self, why: str) -> list[list[TokenSequence]]:
        self.dropped[why] += 1
        self.left_out += [self.rows - 1] * self.last_only
        return []

    def counts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COUNTS}

    def restore(self, counts: dict[str, Any]) -> None:
        for name, value in counts.items():
            setattr(self, name, Counter(value) if isinstance(value, dict) else value)

    def watch_for_special(self, row: Example | ExamRow) -> None:
        parts: dict[str, Any] = dict(row)
        messages = with_system(parts["messages"], self.system) if "messages" in parts else []
        texts = [parts.get("text", "")]
        others = [*parts.get("references", []), *filter(None, [parts.get("rejected")])]
        for reasoning, turn in map(apart, messages + others):
            texts += [reasoning, turn["content"], str(turn.get("tool_calls", ""))]
        if token := self.renderer.special_in("\n".join(texts)):
            self.special[token] += 1

    def raw_ids(self, row: Example) -> list[int]:
        if "text" in row:
            return self.renderer.document(row["text"])
        if max(row["input_ids"]) >= self.vocabulary:
            raise Refusal(
                f"The data has token id {max(row['input_ids'])}, but the student has only "
                f"{self.vocabulary:,} tokens: it was tokenised for another model."
            )
        return row["input_ids"]

    def require_known(self, sequences: list[TokenSequence]) -> None:
        highest = max((sequence.ids.max() for sequence in sequences), default=0)
        if highest >= self.vocabulary:
            raise Refusal(
                f"The student's tokenizer gives token id {highest}, but its model has only "
                f"{self.vocabulary:,} tokens. Raise vocab_size in its config.json, or use its own tokenizer."
            )

    def _conversation(self, messages: list[Message], tools: Tools) -> list[TokenSequence]:
        sequences: list[TokenSequence] = []
        whole, changes, dialect = True, dict[str, int](), self.renderer.dialect
        for index, answer in enumerate(messages):
            if not index or not is_trained(answer):
                continue
            written = dialect.written(messages[:index], answer, tools)
            changes |= dict.fromkeys(fidelity.of_prompt(dialect, written, messages[:index], tools), 1)
            changes |= dict.fromkeys(fidelity.of_answer(dialect, written, answer, tools), 1)
            sequence, fits = self.fit(written, messages[:index], answer, tools)
            whole &= fits
            if sequence:
                append_turn(sequences, sequence)
        if sequences:
            self.shortened += not whole
            self.changed.update(changes)
        return sequences

    def _alternatives(
        self, messages: list[Message], answers: list[Message], tools: Tools
    ) -> list[TokenSequence]:
        """All follow the same prompt: as much of it as fits before the longest."""
        dialect, found, changes, whole = self.renderer.dialect, [], dict[str, int](), True
        for answer in answers:
            written = dialect.written(messages, answer, tools)
            changes |= dict.fromkeys(fidelity.of_prompt(dialect, written, messages, tools), 1)
            changes |= dict.fromkeys(fidelity.of_answer(dialect, written, answer, tools), 1)
            sequence, fits = self.fit(written, messages, answer, tools)
            if not sequence:
                return []
            found.append(sequence)
            whole &= fits
        self.shortened += not whole
        self.changed.update(changes)
        prompt = min((each.prompt for each in found), key=len)
        return [TokenSequence.of(prompt, each.answer) for each in found]

    def fit(
        self, written: Written, messages: list[Message], answer: Message, tools: Tools
    ) -> tuple[TokenSequence | None, bool]:
        """The answer after as much of the conversation as fits, and whether that is all of it. The oldest
        exchange goes first, and the system prompt never."""
        if len(whole := TokenSequence.of(*self.renderer.tokenised(written))) <= self.max_length:
            return whole, True
        system = messages[:1] if messages[0]["role"] == "system" else []

        def after(start: int) -> TokenSequence:
            return TokenSequence.of(*self.renderer.turn(system + messages[start:], answer, tools))

        starts = [at for at in range(len(system) + 1, len(messages)) if messages[at]["role"] == "user"]
        first = bisect_left(starts, True, key=lambda start: len(after(start)) <= self.max_length)
        return (after(starts[first]) if first < len(starts) else None), False

    def notes(self, rows: str) -> list[str]:
        notes = [f"{count:,} {rows} are left out, because {why}." for why, count in self.dropped.items()]
        notes += [f"{count:,} {rows} {what}." for what, count in self.changed.items()]
        if self.shortened:
            notes.append(f"{self.shortened:,} {rows} lost turns to fit in {self.max_length:,} tokens.")
        if self.special:
            notes.append(
                f"{self.special.total():,} {rows} spell out a special token, such as "
                f"{self.special.most_common(1)[0][0]}. The student reads it as that token, not as text, "
                "so it can end a turn early. Remove it from the data unless that is meant."
            )
        return notes

    def require_most(self) -> None:
        if not self.rows:
            raise Refusal("There are no rows to train on.")
        if self.dropped.total() * 2 > self.rows:
            raise Refusal(
                f"{self.dropped.total():,} of {self.rows:,} rows cannot be trained, because "
                f"{self.dropped.most_common(1)[0][0]}. Start a round with a greater maximum length, "
                "another student or other data."
            )

    def preview(self, examples: abc.Sequence[list[TokenSequence]]) -> Preview:
        picks = sorted({len(examples) * i // PREVIEW_ROWS for i in range(PREVIEW_ROWS)})
        return Preview(
            samples=[self._spans(examples[pick][0 if self.last_only else -1]) for pick in picks],
            rows=self.rows,
            shortened=self.shortened,
            dropped=self.dropped.total(),
            tokens=self.tokens,
            trained_tokens=self.trained_tokens,
        )

    def _spans(self, sequence: TokenSequence) -> list[Span]:
        runs = groupby(
            zip(sequence.ids.tolist(), sequence.trained.tolist(), strict=True), lambda pair: pair[1]
        )
        spans = [
            Span(text=self.renderer.decode([i for i, _ in run]), trained=trained) for trained, run in runs
        ]
        if len(spans) > 20:
            spans = [Span(text="[…]", trained=False), *spans[-20:]]
        half = PREVIEW_CHARACTERS // len(spans) // 2
        for span in spans:
            if len(span.text) > 2 * half:
                span.text = f"{span.text[:half]} […] {span.text[-half:]}"
        return spans


def append_turn(sequences: list[TokenSequence], turn: TokenSequence) -> None:
    """Joins a turn to the one before when its prompt starts with exactly those tokens. A template that
    rewrites earlier turns, as those with think blocks do, leaves each turn a sequence of its own."""
    if sequences and np.array_equal(turn.ids[: len(sequences[-1])], sequences[-1].ids):
        earlier = sequences.pop()
        turn.trained[: len(earlier)] = earlier.trained
    sequences.append(turn)
