from contextlib import closing

import pytest

from nodeagent.outside import sender
from tests.support.processes import Hub


@pytest.fixture(scope="module")
def real_hub(tmp_path_factory):
    with closing(Hub(tmp_path_factory.mktemp("outside"), lease=60).sign_up()) as hub:
        yield hub
        assert "Traceback" not in hub.server.output


@pytest.fixture
def hub(real_hub, monkeypatch, tmp_path):
    monkeypatch.setenv("ROUNDHOUSE_URL", real_hub.url)
    monkeypatch.setenv("ROUNDHOUSE_TOKEN", real_hub.token)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(sender, "BEAT_SECONDS", 0.1)
    return real_hub
