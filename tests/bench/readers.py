"""Time and peak memory of the dataset readers, on made-up files of growing size and on files past the limits.

    python tests/bench/readers.py [--megabytes 20 60 200] [--containers jsonl csv] [--row-words 150]

Each file is read in a process of its own, so that its peak memory is its own.
"""

import argparse
import csv
import gzip
import json
import random
import resource
import string
import subprocess
import sys
import tempfile
import time
import zipfile
from itertools import islice
from pathlib import Path

CONTAINERS = ["jsonl", "jsonl.gz", "json", "csv", "parquet", "xlsx"]
GIB = 1 << 30


def pairs(megabytes, row_words):
    generator = random.Random(0)
    words = [
        "".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 9))) for _ in range(5000)
    ]
    words += ["café", "naïve", "“quoted”", "one,", "two."] * 10
    size = 0
    while size < megabytes * 1e6:
        prompt = " ".join(generator.choices(words, k=row_words // 3))
        answer = " ".join(generator.choices(words, k=row_words - row_words // 3))
        size += len(prompt) + len(answer) + 90  # what a JSONL row adds
        yield prompt, answer


def chat(prompt, answer):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": turns}, ensure_ascii=False)


def write(path, container, rows):
    if container == "parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema([("prompt", pa.string()), ("answer", pa.string())])
        with pq.ParquetWriter(path, schema) as writer:
            while batch := list(islice(rows, 10_000)):
                writer.write_table(pa.table(list(zip(*batch, strict=True)), schema=schema))
    elif container == "xlsx":
        import openpyxl

        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        sheet.append(("prompt", "answer"))
        for row in rows:
            sheet.append(row)
        book.save(path)
    elif container == "jsonl.gz":
        with gzip.open(path, "wt", compresslevel=1, encoding="utf-8") as file:
            file.writelines(chat(*row) + "\n" for row in rows)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if container == "csv":
                csv.writer(file).writerow(("prompt", "answer"))
                csv.writer(file).writerows(rows)
            elif container == "json":
                file.writelines(("," if index else "[") + chat(*row) for index, row in enumerate(rows))
                file.write("]")
            else:
                file.writelines(chat(*row) + "\n" for row in rows)


def past_the_limits(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    block = (chat("hello", "there") + "\n").encode() * 100_000
    with (folder / "too-large.jsonl").open("wb") as file:
        file.truncate(GIB + 1)
    (folder / "bomb.jsonl.gz").write_bytes(gzip.compress(block) * (5 * GIB // len(block)))
    with zipfile.ZipFile(folder / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
        with book.open("xl/sharedStrings.xml", "w", force_zip64=True) as strings:
            for _ in range(1025):
                strings.write(b" " * (1 << 20))
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 100_000), ["word " * 20_000])
    pq.write_table(pa.table({"text": column}), folder / "bomb.parquet", store_schema=False)
    (folder / "long-row.jsonl").write_text(chat("hello", "word " * 10_000_000))
    (folder / "open-quote.csv").write_text('q,a\n"hello,there\n' + "hello,there\n" * 5_000_000)
    (folder / "deep.json").write_text("[" * 10_000_000)
    return sorted(folder.iterdir())


def read(path):
    from nodeagent.protocol.errors import Refusal
    from training.readers import Limits, Mapping, Reading

    start = time.perf_counter()
    try:
        outcome = f"{sum(1 for _ in Reading(path, path.name, Mapping(), Limits())):,} rows"
    except Refusal as refusal:
        outcome = str(refusal)
    print(json.dumps([time.perf_counter() - start, peak_megabytes(), outcome]))


def peak_megabytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, ru_maxrss starts from that of the parent.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def measure(path):
    result = json.loads(subprocess.check_output([sys.executable, __file__, "--read", path]))
    path.unlink()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="*", default=[20, 60, 200], help="as JSONL")
    parser.add_argument("--containers", nargs="*", choices=CONTAINERS, default=["jsonl"])
    parser.add_argument("--row-words", type=int, default=150)
    parser.add_argument("--no-limits", action="store_true", help="skip the files past the limits")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        read(options.read)
        return
    with tempfile.TemporaryDirectory() as folder:
        for container in options.containers:
            for megabytes in options.megabytes:
                path = Path(folder) / f"rows.{container}"
                write(path, container, pairs(megabytes, options.row_words))
                seconds, peak, outcome = measure(path)
                print(
                    f"{container:9} {megabytes:4} MB {seconds:6.1f} s "
                    f"{1000 * seconds / megabytes:5.0f} ms/MB {peak:5.0f} MB peak  {outcome}",
                    flush=True,
                )
        for path in [] if options.no_limits else past_the_limits(Path(folder)):
            seconds, peak, outcome = measure(path)
            print(f"{path.name:17} {seconds:6.1f} s {peak:5.0f} MB peak  {outcome}", flush=True)


if __name__ == "__main__":
    main()
