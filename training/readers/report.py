"""What an import found. Its size is bounded, whatever the data, unless every line is asked for."""

from typing import Literal

from pydantic import BaseModel

from nodeagent.protocol.specs import Objective

from .mapping import Mapping

Kind = Literal["chat", "text", "tokens"]
LINES_LISTED = 20


class Finding(BaseModel):
    count: int = 0
    lines: list[int] = []

    def add(self, line: int, every_line: bool = False) -> None:
        self.count += 1
        if every_line or len(self.lines) < LINES_LISTED:
            self.lines.append(line)

    def where(self) -> str:
        more = " and more" if self.count > len(self.lines) else ""
        return f"{'line' if self.count == 1 else 'lines'} {', '.join(map(str, self.lines))}{more}"


class LeftOut(Finding):
    reason: str


class Bar(BaseModel):
    label: str
    count: int


class Report(BaseModel):
    container: str
    shape: str
    kind: Kind
    columns: list[str] = []
    mapping: Mapping = Mapping()
    read: int = 0
    kept: int = 0
    waiting: int = 0  # of those, the rows that have no answer yet
    pairs: int = 0  # those that have a rejected answer
    good: int = 0  # those that are rated
    bad: int = 0
    teachers: dict[str, int] = {}  # the rows that each model has answered
    groups: int = 0
    left_out: list[LeftOut] = []
    duplicates: Finding = Finding()  # rows that repeat an earlier one
    conflicts: Finding = Finding()  # rows whose prompt has another answer elsewhere
    secrets: Finding = Finding()
    prompt_lengths: list[Bar] = []
    answer_lengths: list[Bar] = []  # characters, or tokens where the kind is "tokens"
    answers: list[Bar] = []
    distinct_answers: int = 0
    classes: bool = False
    notes: list[str] = []
    needs_confirmation: bool = False

    @property
    def objective(self) -> Objective:
        """What its rows are for."""
        if self.bad and 2 * (self.good + self.bad + self.pairs) >= self.kept:
            return "kto"
        return "dpo" if self.pairs == self.kept else "sft"

    @property
    def lists_every_line(self) -> bool:
        return all(bad.count == len(bad.lines) for bad in self.left_out)
