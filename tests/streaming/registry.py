"""A Schema Registry's HTTP routes on loopback, as far as Confluent's own serializers and client use them."""

import json
import re
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subject, schemas = unquote(urlsplit(self.path).path.split("/")[2]), self.server.schemas
        place = {"id": len(schemas) + 1, "guid": str(uuid.uuid4()), "subject": subject, "version": 1}
        schemas.append(body | place)
        self._answer(200, schemas[-1])

    def do_GET(self):
        self.server.asked += 1
        path = unquote(urlsplit(self.path).path)
        found = re.match(r"/(?:schemas/(id|guid)s|(subject)s)/([^/]+)", path)
        matches = [
            each for each in self.server.schemas if found and str(each[found[1] or found[2]]) == found[3]
        ]
        if status := self.server.failure or (not matches and 404):
            self._answer(status, {"error_code": status, "message": self.responses[status][0]})
        else:
            self._answer(200, matches[0])

    def _answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_schemas():
    """Set `.failure` to a status with which every question is then answered."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.schemas, server.failure, server.asked = [], None, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()
