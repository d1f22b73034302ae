"""The hubs that benchmarks measure: embedded, or scaled on PostgreSQL, Redis and S3."""

import io
import tempfile
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path

from tests.support.processes import Hub
from tests.support.services import S3, Postgres, Redis, ScaledHub


@contextmanager
def running_hub(scaled=False, **env):
    """With the default lease, and with commits that wait for the disk."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if scaled:
            postgres = stack.enter_context(closing(Postgres(folder / "postgres", durable=True)))
            redis = stack.enter_context(closing(Redis(folder / "redis")))
            s3 = stack.enter_context(closing(S3(folder / "s3")))
            hub = ScaledHub(folder / "hub", postgres.url(), redis.url, s3, workers=1, lease=60, **env)
        else:
            hub = Hub(folder, lease=60, **env)
        try:
            yield hub.sign_up()
        except BaseException:
            hub.close()  # which prints its logs
            raise
        with redirect_stdout(io.StringIO()):
            hub.close()
        if failed := [log for log in hub.folder.glob("*.log") if "Traceback" in log.read_text()]:
            raise SystemExit(failed[0].read_text()[-3000:])


def processes(hub):
    """Roundhouse's own, without the services."""
    programs = hub.programs.values() if isinstance(hub, ScaledHub) else [hub.server]
    return [program.family()[0] for program in programs]
