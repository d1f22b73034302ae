import gzip

import pytest

from nodeagent.protocol.errors import Refusal
from training.readers import UnclearShape

CLEAN = 'question,answer\nCafé or thé?,"Thé, €2"\nAgent,007\n"Two\nlines","Say ""NA"""\n'
PAIRS = [("Café or thé?", "Thé, €2"), ("Agent", "007"), ("Two\nlines", 'Say "NA"')]
SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "UTF-16 big-endian": b"\xfe\xff" + CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode("utf-16"), mtime=0),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": 'question;answer\nCafé or thé?;Thé, €2\nAgent;007\n"Two\nlines";"Say ""NA"""\n',
    "tabs": 'question\tanswer\nCafé or thé?\tThé, €2\nAgent\t007\n"Two\nlines"\t"Say ""NA"""\n',
    "spaced": 'question, answer\nCafé or thé?, "Thé, €2"\nAgent, 007\n"Two\nlines", "Say ""NA"""\n',
    "trailing separator": CLEAN.replace("\n", ",\n").replace("Two,", "Two"),
    "header case and spaces": CLEAN.replace("question,answer", " QUESTION , Answer "),
    "empty rows": "\n" + CLEAN.replace("Agent", ",\n  \n\nAgent") + ",\n,\n",
    "title": "Support answers,\n,\n" + CLEAN,
    "export details": "Exported:,2024-01-31\nRows:,3\n\n" + CLEAN,
    "separator line": "sep=,\n" + CLEAN,
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_gives_the_same_rows_however_it_was_saved(read, way):
    imported = read(SAVED[way], "rows.CSV")
    assert imported.pairs == PAIRS
    assert imported.left_out == {}


def test_excels_unicode_text_is_a_table(read):
    assert read(SAVED["tabs"].encode("utf-16"), "rows.txt").pairs == PAIRS


def test_what_was_skipped_or_guessed_is_noted(read):
    imported = read(("Title\n\n" + CLEAN).encode("cp1252"), "rows.csv")
    assert "above the header was skipped (line 1)" in imported.notes
    assert "Windows-1252" in imported.notes


@pytest.mark.parametrize(
    "cell", ["007", "1.50", "1e5", "NA", "null", "TRUE", " a ", "=1+1", "a\0", "\\n", "'x'"]
)
def test_a_cell_is_text_exactly_as_typed(read, cell):
    assert read(f"q,a\nfirst,{cell}\n{cell},second\n", "rows.csv").pairs == [
        ("first", cell),
        (cell, "second"),
    ]


@pytest.mark.parametrize("header", ["question,answer", "Title\n\nQuestion ,Answer", "mr,ref"])
@pytest.mark.parametrize("cell", ["x; y; z; w", "| a | b | c |", "if x:\t\tgo()\tnow"])
def test_other_separators_inside_cells_do_not_mislead(read, header, cell):
    chosen = {"prompt_column": "mr"} if "mr" in header else {}
    assert read(f"{header}\n" + f"{cell},{cell}\n" * 9, "rows.csv", **chosen).pairs == [(cell, cell)] * 9


def test_a_single_column_is_not_split(read):
    assert [row["text"] for row in read("text\na; b\nc; d\n", "rows.csv").rows] == ["a; b", "c; d"]


def test_an_accent_far_into_the_file_settles_the_encoding(read):
    text = "q,a\n" + f"{'plain ' * 200},text\n" * 300 + "last,café"
    assert read(text.encode("cp1252"), "rows.csv").pairs[-1] == ("last", "café")


def test_a_damaged_byte_costs_only_its_row(read):
    imported = read("q,a\ncafé,thé\n".encode() + b"bad \xff,byte\n" + "你好,好\n".encode(), "rows.csv")
    assert imported.pairs == [("café", "thé"), ("你好", "好")]
    assert imported.lines_left_out("UTF-8") == [3]


def test_lines_are_those_of_the_file(read):
    imported = read('Title\n\nq,a\n"one\ntwo",x\n\nno answer,\nlast,y\n', "rows.csv")
    assert imported.lines == [4, 8]
    assert imported.left_out == {"the answer is empty": [7]}


@pytest.mark.parametrize("header", ["q,a", "q,a,"])
def test_an_unquoted_comma_does_not_become_the_answer(read, header):
    tail = header[3:]
    imported = read(f"{header}\nhi,there{tail}\nwell, then,bye{tail}\nok,fine{tail}\n", "rows.csv")
    assert imported.pairs == [("hi", "there"), ("ok", "fine")]
    assert imported.lines_left_out("more cells") == [3]


def test_a_misplaced_quote_costs_its_row(read):
    assert read('q,a\nhi,there\n"Hi" he said,ok\nbye,now\n', "rows.csv").lines_left_out("quote") == [3]


def test_quotes_in_an_unquoted_tsv_are_text(read):
    assert read('q\ta\n"Hi" he said\tok\n', "rows.tsv").pairs == [('"Hi" he said', "ok")]


def test_an_unclosed_quote_is_refused_with_its_line(read):
    with pytest.raises(Refusal, match=r"quote .* line 3"):
        read('q,a\nhi,there\nwell,"so\nbye,now\nok,fine\n', "rows.csv")


def test_a_second_header_is_not_trained(read):
    assert read("q,a\nhi,there\n\ufeffq,a\nbye,now\n", "rows.csv").left_out == {"repeats the header": [3]}


def test_unknown_columns_are_found_under_a_title(read):
    text = "Restaurants\nExported:,today\n\nmr,ref\nname[A],A is good\nname[B],B is bad\n"
    with pytest.raises(UnclearShape) as unclear:
        read(text, "rows.csv")
    assert unclear.value.columns == ["mr", "ref"]
    assert read(text, "rows.csv", prompt_column="MR", answer_column="ref").lines == [5, 6]


def test_two_columns_of_one_name_must_be_chosen_between(read):
    text = "question,answer,Answer\nhi,one,two\n"
    with pytest.raises(UnclearShape, match="More than one"):
        read(text, "rows.csv")
    assert read(text, "rows.csv", answer_column="Answer (2)").pairs == [("hi", "two")]


def test_a_table_with_no_header_is_told_to_add_one(read):
    with pytest.raises(UnclearShape, match="add a row of column names"):
        read("hello,there\nbye,now\n", "rows.csv")


def test_a_conversation_can_be_json_in_a_cell(read):
    cell = '[{""role"":""user"",""content"":""hi""},{""role"":""assistant"",""content"":""yo""}]'
    assert read(f'id,messages\n1,"{cell}"\n', "rows.csv").pairs == [("hi", "yo")]
