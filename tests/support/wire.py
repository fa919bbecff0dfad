"""A way to a server on loopback that can be cut. A browser's offline mode would leave its open streams running."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit


class Wire(ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 64

    def __init__(self, to_url):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.to, self.url = ("127.0.0.1", urlsplit(to_url).port), f"http://127.0.0.1:{self.server_address[1]}"
        self.is_cut = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.is_cut = True
        self.shutdown()
        self.server_close()

    @contextmanager
    def cut(self):
        self.is_cut = True
        yield
        self.is_cut = False


class _Forward(BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.to) as far:
            other = {self.request: far, far: self.request}
            while not self.server.is_cut:
                for end in select.select(list(other), [], [], 0.02)[0]:
                    if not (data := end.recv(2**16)):
                        return
                    other[end].sendall(data)
