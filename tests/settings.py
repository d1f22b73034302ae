"""Settings for the tests that run the hub inside pytest. Those in `e2e` start real hubs instead."""

import atexit
import os
import shutil
import tempfile
from unittest import mock

_home = tempfile.mkdtemp(prefix="roundhouse-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
# Never the services that the shell happens to name. conftest.py starts a PostgreSQL and sets its port.
_postgres = os.environ.get("ROUNDHOUSE_TEST_DATABASE") == "postgresql"
_services = {
    "DATABASE_URL": "postgresql://roundhouse@127.0.0.1:1/postgres" if _postgres else "",
    "REDIS_URL": "",
    "ROUNDHOUSE_S3_BUCKET": "",
}
with mock.patch.dict(os.environ, ROUNDHOUSE_HOME=_home, **_services):
    from webapp.settings import *  # noqa: F403
    from webapp.settings import DATABASES, HOME

if not _postgres:
    DATABASES["default"]["TEST"] = {"NAME": str(HOME / "test.sqlite3")}  # a file, since threads share it
    DATABASES["default"]["OPTIONS"]["init_command"] = "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF"
CELERY_TASK_ALWAYS_EAGER = True
CELERY_TASK_EAGER_PROPAGATES = True
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # or each new test client would list every static file
KAGGLE_URL = os.environ["MODAL_SERVER_URL"] = "http://127.0.0.1:1"  # so that no test reaches the real ones
RECORD_SECONDS = 0
