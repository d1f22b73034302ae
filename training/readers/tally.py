"""Counts what the report says of the rows, in under 30 bytes of memory for each."""

import json
from array import array
from bisect import bisect_right
from collections import Counter
from typing import Any

from nodeagent.protocol.rows import Example, Message, is_trained

from .examples import fingerprint
from .json_values import as_text
from .names import listed, shown
from .report import LINES_LISTED, Bar, Finding, LeftOut, Report
from .secrets import has_secret

EDGES = (0, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000)
ANSWERS_LISTED = 20
ANSWERS_REMEMBERED = 20_000
LONGEST_LABEL = 100
MOST_CLASSES = 200
SCAN_EVERY = 1 << 14  # characters; scanning short rows one by one costs more than reading them


class Tally:
    def __init__(self, every_line: bool = False) -> None:
        self._every_line = every_line
        self._left_out: dict[str, LeftOut] = {}
        self._lines = array("I")
        self._groups = array("Q")
        self._prompts, self._answers = array("q"), array("q")  # Python's hashes, which never leave here
        self._labels: dict[int, str] = {}
        self._prompt_lengths: Counter[int] = Counter()
        self._answer_lengths: Counter[int] = Counter()
        self._only_labels = True
        self._waiting = self._pairs = 0
        self._teachers: Counter[str] = Counter()
        self._ratings: Counter[bool | None] = Counter()
        self._secrets = Finding()
        self._unscanned: list[tuple[int, str]] = []
        self._unscanned_size = 0

    def leave_out(self, line: int, reason: str) -> None:
        if reason not in self._left_out:
            self._left_out[reason] = LeftOut(reason=reason)
        self._left_out[reason].add(line, self._every_line)

    def keep(self, example: Example) -> None:
        """Raises UnicodeEncodeError, having counted nothing, if the row could not be written as UTF-8."""
        asked, context, answer = _parts(example)
        text = "\n".join((*asked, *context, answer))
        if not text.isascii():
            text.encode()
        worse = _spelt_out(example["rejected"]) if "rejected" in example else ""
        if "by" in example:
            self._teachers[example["by"]] += 1
        self._pairs += bool(worse)
        self._ratings[example.get("good")] += 1
        if "messages" in example:
            self._waiting += not answer
            self._prompt_lengths[
                bisect_right(EDGES, len(text) - len(answer) - len(asked) - len(context))
            ] += 1
        self._answer_lengths[bisect_right(EDGES, len(example.get("input_ids") or answer))] += 1
        self._lines.append(example["line"])
        self._groups.append(int(example["group"], 16))
        self._prompts.append(hash((example["key"], worse, *context)))
        self._answers.append(hash(answer))
        if len(self._labels) < ANSWERS_REMEMBERED:
            self._labels.setdefault(hash(answer), answer[: 3 * LONGEST_LABEL])
        if len(answer) > LONGEST_LABEL or "tools" in example:
            self._only_labels = False
        for message in example.get("messages", ()):
            if "reasoning_content" in message:
                text += "\n" + message["reasoning_content"]
        self._unscanned.append((example["line"], f"{text}\n{worse}" if worse else text))
        self._unscanned_size += len(text)
        if self._unscanned_size > SCAN_EVERY:
            self._scan()

    def _scan(self) -> None:
        if has_secret("\n".join(text for _, text in self._unscanned)):
            for line, text in self._unscanned:
                if has_secret(text):
                    self._secrets.add(line)
        self._unscanned, self._unscanned_size = [], 0

    def fill(self, report: Report) -> None:
        import numpy as np

        self._scan()
        bad = sum(reason.count for reason in self._left_out.values())
        report.kept, report.waiting = len(self._lines), self._waiting
        report.pairs, report.good, report.bad = self._pairs, self._ratings[True], self._ratings[False]
        report.teachers = dict(self._teachers)
        report.read = report.kept + bad
        report.left_out = sorted(self._left_out.values(), key=lambda reason: -reason.count)
        report.needs_confirmation = bad > max(3, report.read // 20) or bad > report.kept
        if not report.kept:
            return
        report.secrets = self._secrets
        report.prompt_lengths = _bars(self._prompt_lengths)
        report.answer_lengths = [] if report.waiting else _bars(self._answer_lengths)
        report.groups = 1 + int(np.count_nonzero(np.diff(np.sort(self._groups))))
        self._fill_repeats(report)
        if report.kind == "chat" and not report.waiting:
            self._fill_answers(report)

    def _fill_repeats(self, report: Report) -> None:
        import numpy as np

        order = np.lexsort((self._answers, self._prompts))  # stable, so an original precedes its copies
        lines = np.asarray(self._lines)[order]
        same_prompt = np.diff(np.asarray(self._prompts)[order]) == 0
        same_answer = np.diff(np.asarray(self._answers)[order]) == 0
        report.duplicates = _finding(lines[1:][same_prompt & same_answer])
        if report.kind == "chat" and not report.bad:
            prompt_number = np.concatenate(([0], np.cumsum(~same_prompt)))
            report.conflicts = _finding(
                lines[np.isin(prompt_number, prompt_number[1:][same_prompt & ~same_answer])]
            )

    def _fill_answers(self, report: Report) -> None:
        import numpy as np

        hashes, firsts, counts = np.unique(self._answers, return_index=True, return_counts=True)
        report.distinct_answers = len(hashes)
        for index in np.lexsort((firsts, -counts))[:ANSWERS_LISTED]:
            label = self._labels.get(int(hashes[index]), f"(the answer on line {self._lines[firsts[index]]})")
            report.answers.append(Bar(label=shown(label, LONGEST_LABEL), count=int(counts[index])))
        report.classes = self._only_labels and 2 <= len(hashes) <= min(MOST_CLASSES, report.kept // 3)
        if report.classes and (alike := _spelt_alike(list(self._labels.values()))):
            report.notes.append(
                "These answers differ only in letter case, spacing, encoding or a full stop, and are trained "
                f"as different answers: {listed(alike, 10)}."
            )


def _parts(example: Example) -> tuple[list[str], list[str], str]:
    """The user's turns, all else that the model is shown, and the last trained answer."""
    if "messages" not in example:
        return [], [], example.get("text") or str(example["input_ids"])
    asked, answer = [], None
    context = [as_text(example["tools"])] if "tools" in example else []
    for message in reversed(example["messages"]):
        text = message["content"] if len(message) == 2 else _spelt_out(message)
        if message["role"] == "user":
            asked.append(text)
        elif answer is None and is_trained(message):
            answer = text
        else:
            context.append(text)
    return asked, context, answer or ""


def _spelt_out(message: Message) -> str:
    # Ids differ between copies of one row, so they are only checked to be text.
    json.dumps(message, ensure_ascii=False).encode()
    return message["content"] + "".join(as_text(call["function"]) for call in message.get("tool_calls", ()))


def _spelt_alike(labels: list[str]) -> list[str]:
    folded = [fingerprint(label.strip().rstrip(".")) for label in labels]
    counts = Counter(folded)
    return [label for key, label in sorted(zip(folded, labels, strict=True)) if counts[key] > 1]


def _finding(lines: Any) -> Finding:
    lines.sort()
    return Finding(count=len(lines), lines=lines[:LINES_LISTED].tolist())


def _bars(counts: Counter[int]) -> list[Bar]:
    return [
        Bar(
            label=f"{EDGES[at - 1]:,}–{EDGES[at] - 1:,}" if at < len(EDGES) else f"{EDGES[-1]:,} or more",
            count=counts[at],
        )
        for at in (range(min(counts), max(counts) + 1) if counts else ())
    ]
