import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class Hook:
    """A webhook on loopback that keeps the messages which it accepts."""

    secret = "T0/B0/very-secret"

    def __init__(self):
        self.status = 200
        self.requests = 0
        self.messages = []
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                hook.requests += 1
                if hook.status == 200 and self.headers["Content-Type"] == "application/json":
                    hook.messages.append(json.loads(body))
                self.send_response(hook.status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

            def log_message(self, *_):
                pass

        self.server = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/{self.secret}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def texts(self):
        return [message["text"] for message in self.messages]

    def close(self):
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture
def hook():
    served = Hook()
    yield served
    served.close()
