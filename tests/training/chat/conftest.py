from contextlib import closing

import pytest

from tests.support.chat_service import ChatService
from tests.support.chatting import Box, Project
from tests.support.teaching import add_endpoint
from training.chat import teacher as passing


@pytest.fixture(autouse=True)
def rare_heartbeats(settings):
    """A stand-in beats only when a test has it, and must not seem silent on a slow computer."""
    settings.HEARTBEAT_SECONDS = 15


@pytest.fixture
def box(owner):
    return Box(owner)


@pytest.fixture
def teacher(owner, monkeypatch):
    monkeypatch.setattr(passing, "FIRST_PAUSE", 0)
    with closing(ChatService()) as service:
        add_endpoint(owner, service)
        yield service


@pytest.fixture
def project(owner, teacher):
    return Project(owner)
