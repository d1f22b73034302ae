import gc
import itertools

import pytest

from tests.nodeagent.engine.jobs import Jobs
from tests.support.tiny import make_student


@pytest.fixture
def jobs(tmp_path, tiny_student):
    return Jobs(tmp_path / "jobs", tiny_student)


@pytest.fixture
def student(tmp_path):
    """Makes a tiny student of any family, with any template."""
    numbers = itertools.count()
    return lambda *args, **kwargs: make_student(tmp_path / f"student-{next(numbers)}", *args, **kwargs)


@pytest.fixture(scope="package", autouse=True)
def quick_collections():
    """A retry for memory collects garbage, which takes half a second among all that torch imports."""
    gc.freeze()
    yield
    gc.unfreeze()
