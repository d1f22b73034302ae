import logging
import os
from pathlib import Path

import pytest

from tests.support import missing


@pytest.fixture(scope="session")
def shared_data():
    if not (folder := os.environ.get("ROUNDHOUSE_TEST_DATA")):
        missing("ROUNDHOUSE_TEST_DATA does not name the folder of public test data")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_student(tmp_path_factory):
    from tests.support.tiny import make_student

    return make_student(tmp_path_factory.mktemp("student"))


@pytest.fixture
def hub_db(transactional_db, caplog):
    """Commits are real, so chores and placement run, at once. One that fails fails the test."""
    yield
    errors = [
        r for r in caplog.get_records("call") if r.levelno >= logging.ERROR and "on_commit" in r.getMessage()
    ]
    assert not errors, errors[0].getMessage()


def person(name, staff=False):
    from tests.support.people import Person

    return Person(name, staff)


@pytest.fixture
def owner(hub_db):
    return person("owner")


@pytest.fixture
def outsider(hub_db):
    return person("outsider")


@pytest.fixture
def staff(hub_db):
    return person("staff", staff=True)
