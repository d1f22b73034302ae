"""How much more memory a real hub takes for a large upload, a huge anonymous POST and a slow download.

python -m tests.bench.transfers [--scaled]
"""

import argparse
import hashlib
import os
import socket
import threading
import time
from contextlib import contextmanager, suppress

from nodeagent import transfers
from tests.bench.hubs import processes, running_hub
from tests.support.long_round import write_data

GB, BLOCK = 10**9, os.urandom(10**6)


@contextmanager
def measured(hub, what):
    """Samples the memory of all the hub's processes, a hundred times a second."""
    watched, ended = processes(hub), threading.Event()
    samples = [sum(each.memory_info().rss for each in watched)]

    def sample():
        while not ended.wait(0.01):
            samples.append(sum(each.memory_info().rss for each in watched))

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    yield
    ended.set()
    more = (max(samples) - samples[0]) / 1e6
    print(
        f"{what:40} {time.perf_counter() - start:6.1f} s {more:5.0f} MB more than {samples[0] / 1e6:.0f}",
        flush=True,
    )


def upload(hub, size):
    with (hub.folder / "large").open("w+b") as file:
        file.write(BLOCK)
        file.truncate(size)
        file.flush()
        return transfers.upload(hub.client, file, "large", lambda *_: None)


def post_anonymously(hub, chunked):
    """Goes on sending for as long as the hub takes it."""
    length = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {GB}"
    part, sent = b"%x\r\n%s\r\n" % (len(BLOCK), BLOCK) if chunked else BLOCK, 0
    with (
        socket.create_connection(("127.0.0.1", hub.port), timeout=30) as connection,
        suppress(ConnectionError),
    ):
        connection.sendall(f"POST /sign-in/ HTTP/1.1\r\nHost: hub\r\n{length}\r\n\r\n".encode())
        while sent < GB:
            connection.sendall(part)
            sent += len(BLOCK)
    assert sent < GB, "The hub took it all."


def download_slowly(hub, path):
    """Stands still for a while, reads at 50 MB/s, hangs up halfway and goes on by Range."""
    digest, have = hashlib.sha256(), 0
    for end in (GB // 2, GB):
        with hub.client.http.stream("GET", path, headers={"Range": f"bytes={have}-"}) as response:
            assert response.status_code == 206
            time.sleep(3)
            for chunk in response.iter_bytes(len(BLOCK)):
                digest.update(chunk)
                if (have := have + len(chunk)) == end:
                    break
                time.sleep(0.02)
    return digest.hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scaled", action="store_true", help="two web processes, a worker and beat, on S3")
    with running_hub(parser.parse_args().scaled, ROUNDHOUSE_MAX_DATASET_BYTES=2 * GB) as hub:
        round = hub.json(
            "train", "p", "--student", "/models/any", "--data", write_data(hub.folder / "data.csv")
        )
        with measured(hub, "an upload of 2 GB"):
            upload(hub, 2 * GB)
        for chunked in (False, True):
            with measured(hub, f"an anonymous POST of 1 GB{', chunked' * chunked}"):
                post_anonymously(hub, chunked)
        pk, _, digest = upload(hub, GB)
        hub.shell(f"from training.models import Round; Round.objects.update(adapter_id={pk})")
        hub.restart()  # or the download would use the memory that the uploads freed
        hub.api("GET", f"rounds/{round['id']}")
        with measured(hub, "a download of 1 GB, slow and resumed"):
            assert download_slowly(hub, f"rounds/{round['id']}/download") == digest


if __name__ == "__main__":
    main()
