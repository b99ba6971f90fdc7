"""Real PostgreSQL, Valkey and SeaweedFS on loopback, from conda-forge. They are installed once, into `.tools/`."""

import asyncio
import ctypes
import json
import os
import pwd
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from filelock import FileLock

TOOLS = Path(__file__).resolve().parents[2] / ".tools"

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1


def wait_for(condition, what, seconds=120):
    """The first true value of `condition`. The deadline only ends a hang, so it is generous."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return value


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def install(package, program, tools=TOOLS):
    """The folder that holds `program`. Where it cannot be had, CI fails and others skip."""
    prefix = tools / package.split()[0]

    async def solve_and_install():
        import rattler

        records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)

    tools.mkdir(exist_ok=True)
    with FileLock(prefix.with_suffix(".lock")):
        if not (prefix / "installed").exists():
            try:
                asyncio.run(solve_and_install())
            except Exception as error:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} cannot be installed: {error}")
            (prefix / "installed").touch()
    return prefix / "bin"


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="quantkiln-test-"))
        self.process = None
        self.run_as = {}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, cwd=self.folder, preexec_fn=self._end_with_pytest, **self.run_as
            )

        def ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
            with suppress(Exception):
                self.ping()
                return True

        wait_for(ready, type(self).__name__)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _end_with_pytest(self):
        """Even when that is killed, and no fixture is torn down."""
        _LIBC.prctl(_PR_SET_PDEATHSIG, int(self.stop_signal), 0, 0, 0)


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # No checkpoint, so the next start is a crash recovery.

    def __init__(self):
        # PostgreSQL refuses to run as root, and nobody else can reach a checkout under /root.
        is_root = os.geteuid() == 0
        hidden = is_root and not all(folder.stat().st_mode & stat.S_IXOTH for folder in TOOLS.parents)
        self.bin = install(
            "postgresql", "postgres", Path(tempfile.gettempdir(), "quantkiln-tools") if hidden else TOOLS
        )
        super().__init__()
        [self.port] = free_ports(1)
        if is_root:
            nobody = pwd.getpwnam("nobody")
            self.run_as = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        initdb = [self.bin / "initdb", "-D", "data", "-U", "kiln", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(initdb, check=True, capture_output=True, cwd=self.folder, **self.run_as)

    def command(self):
        return [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]

    def url(self, name="postgres"):
        return f"postgresql://kiln@127.0.0.1:{self.port}/{name}"

    def ping(self):
        self.execute("SELECT 1")

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    @contextmanager
    def database(self):
        """The URL of a new, empty database."""
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        yield self.url(name)
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Redis(Server):
    """It saves nothing, so a restart loses every message."""

    def __init__(self):
        self.bin = install("valkey-server", "valkey-server")
        super().__init__()
        [self.port] = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        return [self.bin / "valkey-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)

    def ping(self):
        with self.client() as client:
            client.ping()

    def flush(self):
        with self.client() as client:
            client.flushall()


class S3(Server):
    BUCKET = "quantkiln"

    def __init__(self):
        self.bin = install("seaweedfs", "weed")
        super().__init__()
        self.ports = free_ports(8)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports[0]}",
            "AWS_ACCESS_KEY_ID": "kiln",
            "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        keys = {"accessKey": "kiln", "secretKey": self.environment["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "kiln", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(self):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        return [
            self.bin / "weed", "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.config=s3.json",
            "-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=64", "-volume.minFreeSpace=0",
            "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock",
            *(f"-{name}={port}" for name, port in zip(names, self.ports, strict=True)),
        ]  # fmt: skip

    def client(self):
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def ping(self):
        client = self.client()
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=self.BUCKET)
        client.put_object(Bucket=self.BUCKET, Key="ready", Body=b"ready")

    def new_url(self):
        """For QUANTKILN_STORAGE_URL, with `environment` beside it."""
        return f"s3://{self.BUCKET}/{uuid.uuid4().hex}"

    def keys(self, url):
        prefix = url.removeprefix(f"s3://{self.BUCKET}/") + "/"
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=self.BUCKET, Prefix=prefix)
        return {item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", [])}
