import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.protocol.rows import answer_text
from training.chat.calls import Splitter

ADD, CALL = ("add", {"a": 1}), '{"name": "add", "arguments": {"a": 1}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"


def split(pieces, offered=True):
    splitter = Splitter(offered)
    words = "".join(map(splitter.feed, pieces))
    rest, calls = splitter.finish()
    return words + rest, calls


@pytest.mark.parametrize(
    "text, words, calls",
    [
        (TAGGED, "", [ADD]),
        (f"Let me see.\n{TAGGED}\n{TAGGED}\nDone.", "Let me see.\nDone.", [ADD, ADD]),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", [ADD, ADD]),
        ('<|python_tag|>{"name": "add", "parameters": {"a": 1}}', "", [ADD]),
        (f"{CALL}; {CALL}", "", [ADD, ADD]),
        ('{"name": "Ada", "age": 36}', None, []),
        (f"Write {CALL} to call it, if a < b. ", None, []),
        (f'<tool_call>\n{{"name": "all", "arguments": {{"of": [{CALL}, ', None, []),
        ("It ends with <tool", None, []),
    ],
)
def test_calls_are_told_from_words_however_the_text_is_cut(text, words, calls):
    assert split([text]) == split(text) == (text if words is None else words, calls)
    assert split(text, offered=False) == (text, [])


def test_words_stream_until_a_call_may_begin():
    splitter = Splitter(offered=True)
    assert list(map(splitter.feed, ["One", " <", "b> <tool", "_call>{"])) == ["One", "", " <b>", ""]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text(), st.dictionaries(st.text(), st.text() | st.just(TAGGED))), min_size=1))
def test_calls_come_back_as_training_wrote_them(calls):
    written = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    assert split([answer_text({"content": "So.", "tool_calls": written})]) == ("So.", calls)
