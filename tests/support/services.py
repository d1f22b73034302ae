"""Real PostgreSQL, Redis and S3 (SeaweedFS), on loopback, and a scaled hub on them."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg
import redis

from tests.support import missing
from tests.support.processes import BIN, Hub, Program, environment, wait_for


def program(name):
    if not (found := shutil.which(name)):
        missing(f"{name} is not on the PATH")
    return Path(found).resolve()


def free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class Service(Program):
    starts, how, not_yet = 0, {}, ()

    def __init__(self, folder):
        self.folder, [self.port] = folder, free_ports(1)
        folder.mkdir(exist_ok=True)
        self.start()

    def start(self):
        self.starts += 1
        log = self.folder / f"{type(self).__name__.lower()}-{self.starts}.log"
        super().__init__(
            list(map(str, self.command())), log, environment(), **{"cwd": self.folder} | self.how
        )

        def ready():
            assert self.process.poll() is None, self.output
            with suppress(*self.not_yet):
                self.probe()
                return True

        try:
            wait_for(ready, type(self).__name__)
        except BaseException:
            self.kill()
            raise

    def close(self):
        self.kill()


class Postgres(Service):
    not_yet = (psycopg.OperationalError,)

    def __init__(self, folder, durable=False):
        """Without `durable` it survives being killed, but not a power cut."""
        self.programs, self.durable = program("postgres").parent, durable
        self.data = Path(
            tempfile.mkdtemp(prefix="roundhouse-postgres-")
        )  # pytest's folder is closed to others
        self.how = {"cwd": self.data}
        if os.geteuid() == 0:  # which PostgreSQL refuses
            self.how |= {"user": 65534, "group": 65534, "extra_groups": []}
            os.chown(self.data, 65534, 65534)
        options = [
            "--no-sync",
            "--auth=trust",
            "--username=roundhouse",
            "--encoding=UTF8",
            "--locale=C.UTF-8",
        ]
        subprocess.run(
            [self.programs / "initdb", *options, self.data], check=True, capture_output=True, **self.how
        )
        super().__init__(folder)

    def command(self):
        settings = [] if self.durable else ["-c", "fsync=off", "-c", "full_page_writes=off"]
        return [
            self.programs / "postgres",
            "-D",
            self.data,
            "-h",
            "127.0.0.1",
            "-p",
            self.port,
            "-k",
            "",
            *settings,
        ]

    def url(self, database="postgres"):
        return f"postgresql://roundhouse@127.0.0.1:{self.port}/{database}"

    def probe(self):
        psycopg.connect(self.url()).close()

    def kill(self):
        """Its immediate shutdown: a crash, with recovery at the next start, that leaves no shared memory."""
        self.process.send_signal(signal.SIGQUIT)
        self.status()

    def close(self):
        self.kill()
        shutil.rmtree(self.data)


class Redis(Service):
    not_yet = (redis.ConnectionError,)

    def command(self):
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", self.port, "--save", ""]

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def probe(self):
        with redis.Redis.from_url(self.url) as client:
            client.ping()


class S3(Service):
    bucket, not_yet = "roundhouse", (Exception,)

    def command(self):
        names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")]
        names += ["s3.port.grpc"]
        ports = [f"-{name}={port}" for name, port in zip(names, free_ports(len(names)), strict=True)]
        (config := self.folder / "s3.json").write_text(
            '{"identities": [{"name": "hub", "actions": ["Admin", "Read", "Write", "List"],'
            ' "credentials": [{"accessKey": "test", "secretKey": "test-secret"}]}]}'
        )
        alone = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        small = ["-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=0"]
        s3 = ["-s3", f"-s3.port={self.port}", f"-s3.config={config}"]
        return [program("weed"), "server", f"-dir={self.folder}", *alone, *small, *ports, *s3]

    @property
    def env(self):
        return {
            "ROUNDHOUSE_S3_BUCKET": self.bucket,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def options(self):
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test-secret"}
        return keys | {"endpoint_url": self.env["AWS_ENDPOINT_URL"], "region_name": "us-east-1"}

    def probe(self):
        import boto3

        socket.create_connection(("127.0.0.1", self.port)).close()
        client = boto3.client("s3", **self.options)
        with suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket=self.bucket)
        client.put_object(Bucket=self.bucket, Key="probe", Body=bytes(10_000))


class ScaledHub(Hub):
    """Web processes, workers and beat, each with a folder of its own. `url` is the first web process's."""

    def __init__(self, folder, database_url, redis_url, s3, workers=2, **how):
        self.database_url, self.programs, self.ports, self.started = database_url, {}, {}, []
        self.names = ["web-1", "web-2", "beat", *(f"worker-{n + 1}" for n in range(workers))]
        settings = {"DATABASE_URL": database_url, "REDIS_URL": redis_url, "ROUNDHOUSE_SECRET_KEY": "k" * 50}
        super().__init__(folder, **settings | s3.env | how)

    def start(self):
        try:
            self.launch(*self.names)  # together, so that they race to migrate
        except BaseException:
            self.close()
            raise
        self.server, self.port, self.url = self.programs["web-1"], self.ports["web-1"], self.url_of("web-1")
        self.setup_link = self.server.announcement()["setup_link"]

    def launch(self, *names):
        for name in names:
            kind = name.partition("-")[0]
            port = ["--port", str(self.ports.get(name, 0))] if kind == "web" else []
            env = self.env | {"ROUNDHOUSE_HOME": str(self.folder / name)}
            log = self.folder / f"{name}-start-{len(self.started)}.log"
            self.programs[name] = Program([BIN / "roundhouse", kind, *port, "--json"], log, env, self.folder)
            self.started.append(self.programs[name])
        for name in names:
            if url := self.programs[name].announcement().get("url"):
                self.ports[name] = int(url.rpartition(":")[2])

    def restart(self, name="web-1"):
        self.programs[name].kill()
        self.launch(name)

    def url_of(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    def sql(self, query, *values):
        with psycopg.connect(self.database_url) as database:
            return database.execute(query.replace("?", "%s"), values).fetchall()

    def close(self):
        for each in self.started:
            each.kill()
        self.server = self.started[0]
        super().close()
