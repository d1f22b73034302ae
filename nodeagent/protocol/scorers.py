"""How an answer is marked, in an exam and as a reward. Pure. An answer scores as well as it does against its
closest reference."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from statistics import median
from typing import Any

from nodeagent.protocol import units
from nodeagent.protocol.calls import BEGUN, Call, is_shallow, scan
from nodeagent.protocol.rows import ExamRow, answer_text, final_text, split_reasoning
from nodeagent.protocol.specs import Answer
from nodeagent.protocol.unicode import compatible

NO_CALL = "(no call)"
JUDGE = "judge"  # its marks are asked for, so they cannot be worked out here
PREFERENCE = "preference"
RIGHT_OR_WRONG = ("exact", "json", "tool_call", "number")  # these can reward, and bound an error
ROOM_TO_WORK_OUT = 1024  # bytes before a final number, even where the references are bare
FINAL = re.compile(r"####|\\boxed\{")
NUMBER = re.compile(
    r"(?:(?<![\w)])([-−]))?[$€£]?(\d{1,3}(?:,\d{3})++(?!\d)|\d++|(?<![\w.])(?=\.\d))(\.\d++)?(?:/(\d++))?"
)
FENCE = re.compile(r"```\w*+(.*)```", re.DOTALL)
MOST_FALSE_STARTS = 100  # each may read to the end of the text


@dataclass(frozen=True)
class Said:
    """An answer or a reference, without its reasoning."""

    text: str
    given_calls: list[Call] | None = None
    broken_call: bool = False

    @classmethod
    def of(cls, answer: Answer) -> "Said":
        return cls(split_reasoning(answer.text)[1], answer.calls, answer.broken_call)

    @cached_property
    def calls(self) -> list[Call]:
        """A machine reads an answer's calls. Those of a reference, or of format 1, are JSON in the text."""
        if self.given_calls is not None:
            return self.given_calls
        return [call for _, _, call in scan(self.text, false_starts=MOST_FALSE_STARTS)]

    @property
    def calls_parse(self) -> bool:
        return bool(self.calls) or not (self.broken_call or BEGUN.search(self.text))


Comparison = Callable[[Said, Said], float]  # of an answer and a reference, from 0 to 1


def by_text(compare: Callable[[str, str], float]) -> Comparison:
    return lambda answer, reference: compare(answer.text, reference.text)


@dataclass(frozen=True)
class Scorer:
    label: str
    meaning: str
    compare: Comparison | None
    parses: Callable[[Said], bool] = lambda _said: True
    unit: str = ""  # where the score is not a share; less is then better
    # Marks by probabilities, which only a student on a machine gives.
    weigh: Callable[[ExamRow, Answer], float | None] | None = None

    def mark(self, row: ExamRow, answer: Answer) -> float | None:
        if not self.compare:
            return self.weigh(row, answer) if self.weigh else None
        said = Said.of(answer)
        return max(self.compare(said, Said(text)) for text in references(row))

    def show(self, score: float | None) -> str:
        return units.score(score, self.unit)


def references(row: ExamRow) -> list[str]:
    return [final_text(message) for message in row.get("references", [])]


def normalise(text: str) -> str:
    """Forgives case, spacing, quotes around the answer and a closing full stop. Signs and digits stay."""
    plain = " ".join(compatible(text).casefold().split())
    return plain.strip("\"'`“”‘’ ").removesuffix(".").rstrip("\"'`“”‘’ ") or plain


def exact(answer: str, reference: str) -> float:
    return float(normalise(answer) == normalise(reference))


def as_object(text: str) -> dict[str, Any] | None:
    fenced = FENCE.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1].strip() if fenced else text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and is_shallow(value) else None


def canonical(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, canonical(each)) for key, each in value.items())
    if isinstance(value, list):
        return (list, *map(canonical, value))
    if isinstance(value, bool):
        return (bool, value)  # or true would equal 1
    return normalise(value) if isinstance(value, str) else value


def leaves(value: dict[str, Any], path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    found: dict[tuple[str, ...], Any] = {}
    for key, each in value.items():
        found |= leaves(each, (*path, key)) if isinstance(each, dict) and each else {(*path, key): each}
    return found


def json_fields(answer: str, reference: str) -> float:
    """A field that is made up costs as much as one that is missing."""
    given, wanted = as_object(answer), as_object(reference)
    if given is None or wanted is None:
        return exact(answer, reference)
    mine, theirs = leaves(given), leaves(wanted)
    right = sum(path in mine and canonical(mine[path]) == canonical(value) for path, value in theirs.items())
    return right / len(mine | theirs) if mine or theirs else 1.0


def tool_names(said: Said) -> str:
    return ", ".join(sorted(call.name for call in said.calls)) or NO_CALL


def tool_call(answer: Said, reference: Said) -> float:
    given, wanted = (
        Counter((call.name, canonical(call.arguments)) for call in each.calls) for each in (answer, reference)
    )
    if not wanted:
        return float(not given and answer.calls_parse and bool(answer.text.strip()))
    return float(given == wanted)


def final_number(text: str) -> Fraction | None:
    """The first after the last #### or \\boxed, or else the last."""
    *marked, rest = FINAL.split(re.sub(r"\\d?frac\{(\d++)\}\{(\d++)\}", r"\1/\2", text))
    if not (found := NUMBER.findall(rest)):
        return None
    sign, whole, decimals, divisor = found[0 if marked else -1]
    if len(whole + decimals + divisor) > 100 or not int(divisor or 1):
        return None
    return Fraction(whole.replace(",", "") + decimals) / int(divisor or 1) * (-1 if sign else 1)


def number(answer: str, reference: str) -> float:
    wanted = final_number(reference)
    return exact(answer, reference) if wanted is None else float(final_number(answer) == wanted)


@cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()


def chrf(answer: str, reference: str) -> float:
    return _chrf().sentence_score(answer, [reference]).score / 100


def bits_per_byte(row: ExamRow, answer: Answer) -> float | None:
    """Comparable between tokenizers, which loss for each token is not. Bare token ids have no bytes."""
    if answer.nats is None:
        return None
    if "input_ids" in row:
        return answer.nats / max(answer.reference_tokens, 1)
    text = row["text"] if "text" in row else references(row)[0]
    return answer.nats / math.log(2) / max(len(text.encode()), 1)


def prefers_better(row: ExamRow, answer: Answer) -> float | None:
    """For each byte, or the shorter answer would nearly always win."""
    if answer.nats is None or answer.rejected_nats is None:
        return None
    better = answer.nats / max(len(references(row)[0].encode()), 1)
    return float(better < answer.rejected_nats / max(len(final_text(row["rejected"]).encode()), 1))


SCORERS = {
    "exact": Scorer(
        "Exact match",
        "The share of answers that equal a reference, but for case and spacing.",
        by_text(exact),
    ),
    "json": Scorer(
        "JSON fields",
        "The share of fields that are right.",
        by_text(json_fields),
        lambda said: as_object(said.text) is not None,
    ),
    "tool_call": Scorer(
        "Tool call",
        "The share of turns with the right tool and arguments, or rightly with no call.",
        tool_call,
        lambda said: said.calls_parse,
    ),
    "number": Scorer(
        "Final number", "The share of answers that arrive at the reference's number.", by_text(number)
    ),
    "chrf": Scorer(
        "chrF", "Measures wording, not correctness: read the answers before you trust it.", by_text(chrf)
    ),
    JUDGE: Scorer("A judge's marks", "The mean of its marks, from 1 (0%) to 5 (100%).", None),
    "bits": Scorer(
        "Bits per byte",
        "How surprising the reference is. Less is better.",
        None,
        unit="bits/byte",
        weigh=bits_per_byte,
    ),
    "loss": Scorer(
        "Loss per token",
        "Comparable only within one tokenizer. Less is better.",
        None,
        unit="nats/token",
        weigh=bits_per_byte,
    ),
    PREFERENCE: Scorer(
        "Preference",
        "How often the better answer is the likelier, for each byte. That can rise while answers get worse.",
        None,
        weigh=prefers_better,
    ),
}
FOR_ANSWERS = ["exact", "json", "tool_call", "number", "chrf", "bits"]


def fitting(rows: list[ExamRow]) -> list[str]:
    if "rejected" in rows[0]:
        return [PREFERENCE]
    if "messages" in rows[0]:
        return [*FOR_ANSWERS, JUDGE]
    return ["bits" if "text" in rows[0] else "loss"]


def pick(rows: list[ExamRow]) -> str:
    if "messages" not in rows[0] or "rejected" in rows[0]:
        return fitting(rows)[0]
    texts = [references(row)[0] for row in rows]
    # That scorer takes any words where no call is wanted, so a stray call must not choose it.
    if sum("<tool_call>" in text for text in texts) >= 0.1 * len(texts):
        return "tool_call"
    if sum(as_object(text) is not None for text in texts) >= 0.9 * len(texts):
        return "json"
    if sum(bool(FINAL.search(text[-60:])) and final_number(text) is not None for text in texts) >= 0.9 * len(
        texts
    ):
        return "number"
    short = median(len(text.split()) for text in texts) <= 3 and median(map(len, texts)) <= 40
    return "exact" if short or are_classes(texts) else "chrf"


def answer_limit(rows: Iterable[ExamRow], scorer: str) -> int:
    """In bytes, with room for a right answer that is worded at more length than the longest reference."""
    answers = (each for row in rows for each in (*row.get("references", []), row.get("rejected")) if each)
    longest = max((len(answer_text(each).encode()) for each in answers), default=None)
    return 0 if longest is None else max(round(1.5 * longest) + 16, ROOM_TO_WORK_OUT * (scorer == "number"))


def are_classes(answers: list[str]) -> bool:
    distinct = {normalise(answer) for answer in answers}
    return len(distinct) <= min(200, len(answers) / 2) and median(map(len, distinct)) <= 60


def classes(rows: list[ExamRow], scorer: str) -> list[str] | None:
    """Each row's class, under the first spelling that the exam has for it."""
    if scorer == "tool_call":
        return [tool_names(Said(references(row)[0])) for row in rows]
    if scorer == PREFERENCE:
        return None
    if "messages" not in rows[0] or not are_classes(texts := [references(row)[0] for row in rows]):
        return None
    spellings: dict[str, str] = {}
    return [spellings.setdefault(normalise(text), text.strip()) for text in texts]
