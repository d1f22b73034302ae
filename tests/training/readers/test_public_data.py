import csv
import json

import pytest

from training.readers import UnclearShape


def loaded(path):
    text = path.read_text("utf-8")
    return json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.splitlines()]


def joined(instruction, extra):
    return f"{instruction}\n\n{extra}" if extra.strip() else instruction


@pytest.mark.parametrize(
    ("name", "prompt", "answer", "kept", "classes"),
    [
        ("snips/train.csv", "text", "intent", 2100, True),
        ("snips/test.csv", "text", "intent", 700, True),
        ("formats/e2e/devset.csv", "mr", "ref", 4672, False),
    ],
)
def test_tables_ask_for_their_columns(read, shared_data, name, prompt, answer, kept, classes):
    with pytest.raises(UnclearShape, match=f'"{prompt}", "{answer}"'):
        read(shared_data / name)
    imported = read(shared_data / name, prompt_column=prompt, answer_column=answer)
    with (shared_data / name).open(encoding="utf-8") as file:
        assert imported.pairs == [(row[prompt], row[answer]) for row in csv.DictReader(file)]
    assert (imported.report.kept, imported.report.classes) == (kept, classes)


def test_references_to_one_prompt_are_one_group(read, shared_data):
    assert read(shared_data / "formats/e2e/devset.csv", prompt_column="mr").report.groups == 547


@pytest.mark.parametrize("part", ["training", "validation"])
def test_tool_calls(read, shared_data, part):
    path = shared_data / f"formats/foundry/stock_toolcall_{part}.jsonl"
    for row, original in zip(read(path).rows, loaded(path), strict=True):
        for turn in original["messages"]:
            turn["content"] = turn.get("content") or ""
            for call in turn.get("tool_calls", []):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        assert (row["messages"], row["tools"]) == (original["messages"], original["tools"])


def test_sharegpt(read, shared_data):
    path = shared_data / "formats/fastchat/dummy_conversation.json"
    assert read(path).pairs == [tuple(turn["value"] for turn in row["conversations"]) for row in loaded(path)]


def test_alpaca(read, shared_data):
    path = shared_data / "formats/llms-from-scratch/instruction-data.json"
    assert read(path).pairs == [(joined(r["instruction"], r["input"]), r["output"]) for r in loaded(path)]


def test_preference_pairs_are_examples_once_the_better_answer_is_chosen(read, shared_data):
    path = shared_data / "formats/llms-from-scratch/instruction-data-with-preference.json"
    differing = [each["rejected"] for each in loaded(path) if each["rejected"] != each["chosen"]]
    assert [row["rejected"]["content"] for row in read(path).rows] == differing
    imported = read(path, prompt_column="instruction", answer_column="chosen")
    assert imported.pairs == [(joined(r["instruction"], r["input"]), r["chosen"]) for r in loaded(path)]


def test_a_nested_answer_is_offered_and_brings_its_input(read, shared_data):
    path = shared_data / "formats/self-instruct/seed_tasks.jsonl"
    with pytest.raises(UnclearShape, match=r"instances\.0\.output"):
        read(path)
    tasks = [(task["instruction"], task["instances"][0]) for task in loaded(path)]
    imported = read(path, prompt_column="instruction", answer_column="instances.0.output")
    assert imported.pairs == [
        (joined(instruction, one["input"]), one["output"]) for instruction, one in tasks
    ]


def test_a_text_file_is_raw_text(read, shared_data):
    path = shared_data / "snips/system.txt"
    assert [row["text"] for row in read(path).rows] == path.read_text("utf-8").splitlines()
