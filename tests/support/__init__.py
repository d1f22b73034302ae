import os

import pytest


def missing(what):
    """Skips a test that needs something from outside, except in CI, which must provide it."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(what)
