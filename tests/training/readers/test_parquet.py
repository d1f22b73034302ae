import datetime
import decimal
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nodeagent.protocol.errors import Refusal
from training.readers import Limits


def parquet(rows, metadata=None):
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), file := io.BytesIO())
    return file.getvalue()


def test_conversations_come_back_as_they_were_before_arrow_merged_their_fields(read):
    def row(argument):
        call = {"type": "function", "function": {"name": "look", "arguments": {argument: 1}}}
        return {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [call]}]}

    rows = [row("city"), row("day")]
    assert read(parquet(rows), "rows.parquet").rows == read(rows).rows


@pytest.mark.parametrize(
    ("value", "text"),
    [(decimal.Decimal("1.50"), "1.50"), (datetime.date(2024, 3, 1), "2024-03-01"), (7, "7")],
)
def test_typed_values_become_text(read, value, text):
    assert read(parquet([{"q": "x", "a": value}]), "rows.parquet").pairs == [("x", text)]


def test_class_numbers_become_their_names(read):
    info = {"info": {"features": {"label": {"names": ["sad", "glad"], "_type": "ClassLabel"}}}}
    rows = [{"text": "yay", "label": 1}, {"text": "oh", "label": 0}, {"text": "hm", "label": -1}]
    content = parquet(rows, {"huggingface": json.dumps(info)})
    imported = read(content, "rows.parquet", prompt_column="text", answer_column="label")
    assert imported.pairs == [("yay", "glad"), ("oh", "sad")]
    assert imported.left_out == {"the answer is empty": [3]}


@pytest.mark.parametrize(
    ("content", "limits", "sentence"),
    [
        (parquet([{"q": "x", "a": b"\x89PNG"}]), Limits(), "binary"),
        (parquet([{"q": "x", "a": "y"}])[:-9], Limits(), "damaged"),
        (parquet([{"text": "word " * 1000}] * 1000), Limits(dataset_bytes=2 << 20), "once decompressed"),
        (parquet([{"text": "short"}, {"text": "long " * 300}]), Limits(row_bytes=1024), "line 2.*1 KiB"),
    ],
    ids=["bytes", "cut short", "one value repeated", "long row"],
)
def test_what_cannot_be_read_is_refused(read, content, limits, sentence):
    with pytest.raises(Refusal, match=sentence):
        read(content, "rows.parquet", limits)
