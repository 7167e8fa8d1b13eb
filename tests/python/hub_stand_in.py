"""As much of the Hub as it takes to create a model repository and to commit a folder to it."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        hub.tokens.add(self.headers["Authorization"])
        reply = {}
        if self.path == "/api/repos/create":
            hub.created = json.loads(body)
            reply = {"url": f"{hub.url}/{hub.created['organization']}/{hub.created['name']}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            reply = {"commitUrl": f"{hub.url}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_response(200)
        self.send_header("Content-Length", str(len(content := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub_stand_in():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url, hub.files, hub.tokens, hub.created = f"http://127.0.0.1:{hub.server_port}", {}, set(), None
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
