"""No text can stall what reads it. These are tests against hanging, and measure no speed: at this length
linear work takes milliseconds, and anything worse takes minutes."""

import ast
import json
import re
import signal
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from nodeagent.protocol import scorers
from nodeagent.protocol.calls import split
from nodeagent.protocol.specs import Answer
from training.readers import names, secrets
from training.readers.examples import fingerprint
from training.scoring import figures

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
LENGTH, CPU_SECONDS = 300_000, 10
ANCHORED, ROAMING = {"match", "fullmatch"}, {"search", "sub", "split", "findall", "finditer"}
LOOKAROUND = re.compile(r"\(\?<?[=!](\\.|\[.*?\]|[^()])*\)")  # which Hypothesis can only meet by luck
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


class Stalled(BaseException):
    pass


@contextmanager
def no_stall(what, seconds=CPU_SECONDS):
    def stalled(*_):
        raise Stalled(what)

    before = signal.signal(signal.SIGVTALRM, stalled)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def patterns():
    """Each regular expression that the source spells out, with whether it is tried at every position."""
    files = [
        path
        for package in ("webapp", "training", "machines", "nodeagent")
        for path in (ROOT / package).rglob("*.py")
    ]
    found = dict.fromkeys(secrets.PATTERNS, True)
    for path in sorted(files):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        for node in nodes:
            match node:
                case ast.Call(ast.Attribute(ast.Name("re"), how), [ast.Constant(str(text)), *_]) if (
                    how in ANCHORED | ROAMING
                ):
                    found[re.compile(text)] = how in ROAMING
                case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("re"), "compile"))):
                    module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
                    uses = {
                        n.attr
                        for n in nodes
                        if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == name
                    }
                    found[getattr(module, name)] = bool(uses & ROAMING)
    return found


def pumped(example, at):
    """A text that nearly matches, with one part of it repeated: what backtracking is worst at."""
    start, end = example[:at], example[at:]
    for part in filter(None, {start, end[:1], " ", "\n", "a", "0"}):
        yield start + part * (LENGTH // len(part)) + "\0!"


def check_pattern(pattern, roams, seconds=CPU_SECONDS):
    @settings(seeded, max_examples=6)
    @given(
        st.from_regex(re.compile(LOOKAROUND.sub("", pattern.pattern), pattern.flags), fullmatch=True),
        st.floats(0, 1),
    )
    def check(example, place):
        for at in {round(place * len(example)), len(example) // 2, len(example) - 1}:
            for text in pumped(example, at):
                with no_stall(f"{pattern.pattern} on {text[:40]!r}…", seconds):
                    pattern.findall(text) if roams else pattern.fullmatch(text)

    check()


def test_every_pattern_is_linear():
    found = patterns()
    assert scorers.FENCE in found and len(found) > 60
    for pattern, roams in found.items():
        check_pattern(pattern, roams)


@pytest.mark.parametrize(
    ("text", "roams"), [(r"```\w*\s*(.*?)\s*```", False), (r"\s+$", True), (r"call\((.*?)\)", True)]
)
def test_that_check_finds_a_pattern_that_is_not(text, roams):
    with pytest.raises(Stalled):
        check_pattern(re.compile(text, re.DOTALL), roams, seconds=0.5)


CALL = '<tool_call>{"name": "f", "arguments": {"a": %d}}</tool_call>'
PARTS = [
    "```",
    "\n",
    " ",
    "a",
    "{",
    '{"',
    '{"a":',
    "[",
    "}",
    "<tool_",
    "\u0301\u0316",
    "\u0f73",
    ".",
    '"',
    CALL % 1,
]
WORST = [
    "```" + "\n" * 8000 + "x = 1",
    "a" + "\u0301\u0316" * LENGTH,
    '{"a":' * LENGTH,
    '{"a":' * 400 + "1" + "}" * 400,
    json.dumps({"name": "f", "arguments": {"a": "X"}}).replace('"X"', "[" * 600 + "]" * 600),
    "".join(CALL % n for n in range(30_000)),
]


def read_every_way(text):
    turn = {"role": "assistant", "content": text}
    rows = [{"messages": [{"role": "user", "content": "?"}], "references": [turn], "group": "0"}]
    answers = [Answer(row=0, text=text)]
    with no_stall(repr(text[:40]), 3 * CPU_SECONDS):
        for scorer in ("exact", "json", "tool_call"):
            figures.figures(rows, answers, scorer, figures.marks(rows, answers, scorer))
        assert scorers.pick(rows) and scorers.exact(text, text) == 1
        assert fingerprint(text) and names.plain(text) is not None
        words, calls = split(text)
    assert calls or words == text


@pytest.mark.parametrize("number", range(len(WORST)))
def test_the_worst_known_answers_are_marked(number):
    read_every_way(WORST[number])


@settings(seeded, max_examples=10)
@given(st.lists(st.sampled_from(PARTS), min_size=3, max_size=5))
def test_any_repetitive_answer_is_marked(parts):
    start, *middle, end = parts
    read_every_way(start + "".join(middle) * (LENGTH // len("".join(middle))) + end)
