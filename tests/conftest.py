import gc
import logging
import os
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from tests.support import missing

os.environ["USE_HUB_KERNELS"], sys.modules["kernels"] = "NO", None  # as in an engine's own process
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and idle ones spin
CATCH_ALL = ("machines.tasks", "machines.web.intake")  # they log an error, and go on


@pytest.fixture(scope="session")
def shared_data():
    if not (folder := os.environ.get("ROUNDHOUSE_TEST_DATA")):
        missing("ROUNDHOUSE_TEST_DATA does not name the folder of public test data")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_student(tmp_path_factory):
    from tests.support.tiny import make_student

    return make_student(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    from tests.support.services import Postgres

    with closing(Postgres(tmp_path_factory.mktemp("postgres"))) as server:
        yield server


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request):
    """With ROUNDHOUSE_TEST_DATABASE=postgresql, each test process has a server of its own."""
    from django.db import connection

    if connection.vendor != "postgresql":
        yield
        return

    def deleting(_self, _style, tables, **_):  # TRUNCATE makes every table's files anew, after every test
        return ["; ".join(f'DELETE FROM "{table}"' for table in tables)]

    connection.settings_dict["PORT"] = request.getfixturevalue("postgres").port
    with mock.patch.object(type(connection.ops), "sql_flush", deleting):
        yield


def spread_out(items):
    """End-to-end tests often wait. Among the others, they leave no core idle meanwhile."""
    files = defaultdict(list)
    for item in items:
        files[item.path].append(item)
    waiting = [tests for path, tests in files.items() if path.parent.name == "e2e"]
    busy = [tests for path, tests in files.items() if path.parent.name != "e2e"]
    placed = [(n / len(kind), tests) for kind in (waiting, busy) for n, tests in enumerate(kind)]
    return [item for _, tests in sorted(placed, key=lambda pair: pair[0]) for item in tests]


def runs_on_any_database(item):
    return "hub_db" in item.fixturenames and "serve_a_copy" not in item.fixturenames  # which copies SQLite


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """On PostgreSQL, only the tests that use the database are worth a second run."""
    items[:] = spread_out(items)
    if os.environ.get("ROUNDHOUSE_TEST_DATABASE") == "postgresql":
        wanted = list(filter(runs_on_any_database, items))
        config.hook.pytest_deselected(items=[each for each in items if each not in wanted])
        items[:] = wanted


def pytest_collection_finish():
    """With torch and Django imported, the collector would spend much of the run walking their objects."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def hub_db(transactional_db, caplog, monkeypatch):
    """Commits are real, so chores and placement run, at once. One that fails fails the test."""
    monkeypatch.setattr(os, "fsync", lambda _: None)  # as for the database: no test here cuts the power
    yield
    errors = [
        record
        for record in caplog.get_records("call")
        if record.levelno >= logging.ERROR
        and ("on_commit" in record.getMessage() or record.name in CATCH_ALL)
    ]
    assert not errors, errors[0].getMessage()


@pytest.fixture
def plain_jobs(hub_db, monkeypatch):
    """Allows jobs of the kind "plain", which belong to nothing."""
    from machines.jobs import kinds

    monkeypatch.setitem(
        kinds.KINDS, "plain", kinds.JobKind(lambda job: None, lambda job: None, lambda jobs: {})
    )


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
