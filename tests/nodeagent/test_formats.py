"""Checkpoints and adapters, written and read a piece at a time."""

import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load, save_file

from nodeagent.protocol import adapter, checkpoint, tensors
from nodeagent.protocol.checkpoint import Header, Identity, Progress
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import Recipe

ARRAYS = {
    "bytes": np.arange(5, dtype=np.uint8),
    "matrix": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "scalar": np.array(7, np.int64),
    "empty": np.zeros((0, 2), np.float16),
}
NAMES = dict.fromkeys(("student", "revision", "data", "tokenizer", "template", "system_prompt"), "x")
HEADER = Header(
    identity=Identity(**NAMES, recipe=Recipe(method="full")),
    progress=Progress(step=1, steps=2, pass_tokens=1),
    adapter_config={},
)


def model(size):
    return {"adapter/w": np.ones(size, np.float32), "files/config.json": adapter.text("{}")}


def test_the_library_reads_what_we_write_and_we_what_it_does_even_once_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE", 7)
    written = tensors.write(ARRAYS, {})
    data = b"".join(written.pieces())
    assert len(data) == written.nbytes
    np.testing.assert_equal(load(data), ARRAYS)
    save_file(load(data), tmp_path / "file", {"a": "b"})
    metadata, found = tensors.read(tmp_path / "file")
    (tmp_path / "file").unlink()
    np.testing.assert_equal(
        (metadata, {n: np.asarray(each) for n, each in found.items()}), ({"a": "b"}, ARRAYS)
    )


def test_a_whole_model_goes_from_checkpoint_to_archive_to_folder_without_being_held(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE", 2**16)
    weights = model(2**21)
    tracemalloc.start()
    try:
        with (tmp_path / "checkpoint").open("wb") as file:
            file.writelines(checkpoint.write(HEADER, weights).pieces())
        with (tmp_path / "archive").open("wb") as file:
            file.writelines(adapter.stream(*checkpoint.load(tmp_path / "checkpoint")))
        assert adapter.is_model(tmp_path / "archive")
        adapter.extract(tmp_path / "archive", tmp_path / "model")
        assert tracemalloc.get_traced_memory()[1] < weights["adapter/w"].nbytes / 4
    finally:
        tracemalloc.stop()
    assert np.array_equal(
        load((tmp_path / "model/model.safetensors").read_bytes())["w"], weights["adapter/w"]
    )


@pytest.mark.parametrize("kept", [0, 10, 3000])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, kept):
    (tmp_path / "archive").write_bytes(adapter.pack(HEADER, model(1000))[:kept])
    with pytest.raises(Refusal, match="damaged"):
        adapter.extract(tmp_path / "archive", tmp_path / "model")
