import json

import pytest

from training.readers import Limits, Mapping, Reading


class Imported:
    def __init__(self, reading):
        self.rows = list(reading)
        self.report = reading.report
        self.lines = [row["line"] for row in self.rows]
        self.notes = " ".join(self.report.notes)
        self.left_out = {bad.reason: bad.lines for bad in self.report.left_out}

    @property
    def pairs(self):
        return [tuple(message["content"] for message in row["messages"]) for row in self.rows]

    def lines_left_out(self, because):
        return [line for reason, lines in self.left_out.items() if because in reason for line in lines]


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Imports bytes, text, a list of JSONL rows or a path. Like an upload, the stored file has no suffix."""
    stored = tmp_path_factory.mktemp("readers") / "upload"

    def read(content, name="rows.jsonl", limits=None, **mapping):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if isinstance(content, str | bytes):
            stored.write_bytes(content.encode() if isinstance(content, str) else content)
            return Imported(Reading(stored, name, Mapping(**mapping), limits or Limits()))
        return Imported(Reading(content, content.name, Mapping(**mapping), limits or Limits()))

    return read
