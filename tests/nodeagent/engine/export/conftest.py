import pytest

from nodeagent.engine.export import llama_cpp
from tests.support import ollama as real_ollama


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """llama.cpp's threads spin as they wait, and other tests run meanwhile."""
    monkeypatch.setattr(llama_cpp, "threads", lambda: 1)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with real_ollama.serving(tmp_path_factory.mktemp("ollama")) as running:
        yield running
