"""Plain text and code: a row for each paragraph, or for each line where there are no paragraphs."""

import re
from itertools import groupby

from .records import Records
from .source import Source


def records(source: Source) -> Records:
    paragraphs = bool(re.search(r"\n[^\S\n]*\n", source.head.strip()))
    source.notes.add(
        "Each paragraph, up to a blank line, is one row." if paragraphs else "Each line is one row."
    )
    for blank, lines in groupby(source.lines(), key=lambda numbered: not numbered[1].strip()):
        if blank:
            continue
        if not paragraphs:
            yield from ((number, {"text": line.removesuffix("\n")}) for number, line in lines)
            continue
        start, size, parts = 0, 0, []
        for number, line in lines:
            start, size = start or number, size + len(line)
            if size > source.limits.row_bytes + 1:
                raise source.limits.row_too_large(start)
            parts.append(line)
        text = "".join(parts).removesuffix("\n")
        source.limits.check_row(text, start)
        yield start, {"text": text}
