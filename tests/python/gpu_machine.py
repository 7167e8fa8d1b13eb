"""Stand-ins for what a machine without a GPU lacks: the CUDA driver, and a vLLM that needs it."""

import json
import os
import subprocess
import sys

GIB = 1 << 30

# The calls and conventions of cuda.h. A card with nothing free gives no context.
_DRIVER = """
#include <stddef.h>
static const size_t cards[][2] = {CARDS};
static const size_t *current;
static int ready;
int cuInit(unsigned flags) { ready = 1; return flags; }
int cuDeviceGetCount(int *count) { *count = sizeof cards / sizeof *cards; return !ready; }
int cuDeviceGet(int *device, int index) { *device = index + 100; return 0; }
int cuDeviceTotalMem_v2(size_t *total, int device) { *total = cards[device - 100][1]; return 0; }
int cuDevicePrimaryCtxRetain(const void **out, int card) { *out = cards[card - 100]; return !cards[card - 100][0]; }
int cuDevicePrimaryCtxRelease_v2(int device) { current = 0; return device < 100; }
int cuCtxSetCurrent(const void *context) { current = context; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = current[0]; *total = current[1]; return 0; }
"""
# It notes its start and the moment that it is ready, and lists a model.
_VLLM = """
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer

def note(event):
    flags = dict(word[2:].split("=", 1) for word in sys.argv if "=" in word)
    with open(os.path.dirname(__file__) + "/events", "a") as file:
        file.write(json.dumps({"event": event, "card": os.environ.get("CUDA_VISIBLE_DEVICES")} | flags) + "\\n")
    return flags

class Models(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "base", "max_model_len": 300}]}')

port = int(note("start")["port"])
if failure := os.environ.get("VLLM_FAILS"):
    sys.exit(failure)
server = HTTPServer(("127.0.0.1", port), Models)
time.sleep(0.3)
note("ready")
os.write(int(os.environ["NORIA_ANNOUNCE_FD"]), b"listening on http://127.0.0.1:%d\\n" % port)
server.serve_forever()
"""


class GpuMachine:
    """Only processes that start after a change see it."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def set_cards(self, *free_and_total_gib):
        cards = ", ".join(f"{{{free * GIB}ul, {total * GIB}ul}}" for free, total in free_and_total_gib)
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", self.folder / "libcuda.so.1"]
        subprocess.run(command, input=_DRIVER.replace("CARDS", cards), text=True, check=True)

    def install_vllm(self, version="0.36.0", python=sys.executable):
        (self.folder / "vllm").write_text(f"#!{python}\n{_VLLM}")
        (self.folder / "vllm").chmod(0o755)
        self.install_package("vllm", version)

    def install_package(self, name, version):
        (self.folder / f"{name}.dist-info").mkdir(exist_ok=True)
        (self.folder / f"{name}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    def vllm_events(self):
        events = self.folder / "events"
        return list(map(json.loads, events.read_text().splitlines())) if events.exists() else []
