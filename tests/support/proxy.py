"""A loopback proxy before the hub. It can lose the network, and overhears acknowledgements."""

import re
import socket
import threading
from contextlib import suppress

ACK = re.compile(rb'"type":"ack","attempt":(\d+),"stored":(\d+)')


class Proxy:
    def __init__(self, port):
        self.target = ("127.0.0.1", port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.acknowledged = {}  # for each attempt, the most that the hub has said it stored
        self.sent_up = 0
        self.holding = threading.Event()
        self.budget = None  # bytes after which each connection is reset
        self._hold_uploads = False
        self._open = threading.Event()
        self._open.set()
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Nothing passes and nothing is closed, as when a cable is pulled."""
        self._open.clear()

    def hold_next_upload(self):
        """The next piece of a file is cut halfway. `holding` is set when that has happened."""
        self.holding.clear()
        self._hold_uploads = True

    def reset(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def restore(self):
        self._hold_uploads = False
        self.reset()  # what was sent meanwhile is lost
        self._open.set()

    def close(self):
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.restore()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                try:
                    hub = socket.create_connection(self.target)
                except OSError:
                    client.close()
                    continue
                self._sockets |= {client, hub}
                threading.Thread(target=self._pump, args=[client, hub, True], daemon=True).start()
                threading.Thread(target=self._pump, args=[hub, client, False], daemon=True).start()

    def _pump(self, source, sink, up):
        passed, in_upload = 0, False
        with suppress(OSError):
            while data := source.recv(65536):
                self._open.wait()
                if up and in_upload and self._hold_uploads:
                    sink.sendall(data[: len(data) // 2])
                    self.holding.set()
                    while source.recv(65536):
                        pass
                    break
                if data.startswith((b"PUT ", b"POST ", b"GET ")):
                    in_upload = data.startswith(b"PUT /api/v1/uploads/")
                for attempt, stored in ACK.findall(data):
                    self.acknowledged[int(attempt)] = max(int(stored), self.acknowledged.get(int(attempt), 0))
                sink.sendall(data)
                passed += len(data)
                self.sent_up += len(data) * up
                if self.budget and passed > self.budget:
                    break
        self._open.wait()
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._sockets.discard(source)
        source.close()
