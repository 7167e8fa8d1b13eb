"""The part of the Hub that `noria launch` uses, on loopback. Its jobs are processes that really run their commands.

A job has no container here. So the paths under /noria and the exposed address in its command are replaced with some of
this machine, and an image is only a Python: this one, unless `images` names another.
"""

import contextlib
import http.client
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import hf_xet
from mounted_bucket import MountedBucket
from stand_ins import Request

TOKEN = "hf_standInToken0123456789abcdef"
USER = "someone"
_GRACE_S = 120
_INHERITED = ("PATH", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "AWS_EC2_METADATA_DISABLED")


def _serve(handler, **state):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler, bind_and_activate=False)
    server.request_queue_size = 1024
    server.server_bind()
    server.server_activate()
    server.__dict__.update(state, accepts_token=True, url=f"http://127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


def _close(server):
    server.shutdown()
    server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.suppress(ConnectionError):
            if self.headers.get("Authorization") == f"Bearer {TOKEN}" and self.server.accepts_token:
                self.handle_signed(body)
            else:
                self.reply({"error": "Invalid credentials"}, 401)

    do_POST = do_GET

    def reply(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Type": "application/json", "Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Proxy(_Handler):
    """An exposed port. The token is needed to pass, and is not passed on. Other headers are."""

    def handle_signed(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.job_port)) as connection:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "authorization"}
            try:
                connection.request(self.command, self.path, body, headers)
                answer = connection.getresponse()
                content = answer.read()
            except (OSError, http.client.HTTPException):
                return self.reply({"error": "the job is not listening"}, 502)
        if answer.status == 200:
            self.server.served.add(self.path)
        self.reply(content, answer.status, Content_Type=answer.getheader("Content-Type", "text/plain"))


class Job:
    def __init__(self, spec, folder):
        self.spec, self.id, self.name = spec, secrets.token_hex(12), spec["labels"].get("noria-job")
        self.stage, self.message, self.lines = "SCHEDULING", None, []
        self.folder = folder / self.id
        self.process = self.proxy = self._outcome = None
        if "expose" in spec:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.proxy = _serve(_Proxy, job_port=probe.getsockname()[1], served=set())

    @property
    def ended(self):
        return self.stage not in ("SCHEDULING", "RUNNING")

    def start(self, hub):
        volume, *others = self.spec["volumes"]
        for other in others:
            assert other["readOnly"] and other["source"] == hub.bucket.bucket
            if other["mountPath"] not in hub.mounts:
                hub.mounts[other["mountPath"]] = MountedBucket(hub.bucket.files, Path(other["mountPath"]))
        python = hub.images.get(self.spec["dockerImage"], sys.executable)
        places = {"python3": python, volume["mountPath"]: hub.folder / volume["source"] / volume["path"]}
        # The same for every job, as it is in containers.
        places["/noria/work"] = hub.work
        if self.proxy:
            places[f"0.0.0.0:{self.spec['expose']['ports'][0]}"] = f"127.0.0.1:{self.proxy.job_port}"
        command = [re.sub(f"^({'|'.join(places)})", lambda m: str(places[m[1]]), x) for x in self.spec["command"]]
        env = {name: os.environ[name] for name in _INHERITED} | {"HOME": str(self.folder), "JOB_ID": self.id}
        env |= hub.job_env | self.spec["environment"] | self.spec.get("secrets", {})
        self.folder.mkdir()
        self.process = subprocess.Popen(
            command, cwd=self.folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        self.stage = "RUNNING"
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self, stage, message=None):
        if self.stage == "SCHEDULING":
            self.stage = stage
        elif not self.ended and not self._outcome:
            self._outcome = stage, message
            self.process.terminate()
            timer = threading.Timer(_GRACE_S, self.process.kill)
            timer.daemon = True
            timer.start()

    def info(self):
        status = {"stage": self.stage, "message": self.message, "exposeUrls": self.proxy and [self.proxy.url]}
        owner = {"id": "1", "name": USER, "type": "user"}
        return {"id": self.id, "owner": owner, "status": status, "labels": self.spec["labels"]}

    def _run(self):
        with self.process:
            for line in self.process.stdout:
                self.lines.append(line.decode(errors="replace").rstrip("\n"))
        outcome = ("ERROR", "Job failed") if self.process.returncode else ("COMPLETED", None)
        stage, self.message = self._outcome or outcome
        self.stage = stage


class _Api(_Handler):
    def handle_signed(self, body):
        hub, url = self.server.hub, urlsplit(self.path)
        if hub.bucket and f"/buckets/{hub.bucket.bucket}/" in f"{url.path}/":
            answer = hub.bucket.answer(Request(self.command, self.path, self.headers, body, 0))
            return self.reply(answer.body, answer.status, **{k.replace("-", "_"): v for k, v in answer.headers.items()})
        match self.command, url.path.split("/")[2:]:
            case "GET", ["whoami-v2"]:
                self.reply({"name": USER})
            case _, ["buckets", namespace, name, *action] if namespace == USER:
                self._bucket(f"{namespace}/{name}", action, body)
            case "POST", ["jobs", _]:
                self._submit(json.loads(body))
            case "GET", ["jobs", _, *_] if hub.is_down:
                self.reply({"error": "the Hub is down"}, 400)
            case "GET", ["jobs", _]:
                labels = [tuple(label.split("=")) for label in parse_qs(url.query).get("label", [])]
                self.reply([job.info() for job in hub.jobs if set(labels) <= set(job.spec["labels"].items())])
            case _, ["jobs", _, job_id, *action]:
                (job,) = [job for job in hub.jobs if job.id == job_id]
                if action == ["logs"]:
                    return self._logs(job)
                if action == ["cancel"]:
                    job.stop("CANCELED")
                self.reply(job.info())
            case _:
                self.reply({"error": "Repository not found"}, 404)

    def _submit(self, spec):
        hub = self.server.hub
        job = Job(spec, hub.folder)
        if job.name not in hub.unscheduled:
            job.start(hub)
        hub.jobs.append(job)
        if job.name == hub.fail_reply_to:
            return self.reply({"error": "the gateway timed out"}, 504)
        self.reply(job.info())

    def _logs(self, job):
        """Always from the first line, as the Hub sends them."""
        hub, sent = self.server.hub, 0
        cut_after = hub.cut_logs.pop(job.name, None)
        self.send_response(200)
        self.end_headers()
        while True:
            ended = job.ended
            for line in job.lines[sent:]:
                if sent == cut_after or hub.is_down:
                    return
                self.wfile.write(f"data: {json.dumps({'data': line})}\n\n".encode())
                sent += 1
            if ended or hub.is_down:
                return
            time.sleep(0.05)

    def _bucket(self, bucket, action, body):
        """The client's Xet library stores into a folder when the endpoint is local://, and reads back from one."""
        hub, expiry = self.server.hub, int(time.time()) + 3600
        store = hub.folder / "xet"
        if action == ["xet-write-token"]:
            return self.reply({"casUrl": f"local://{store}", "accessToken": "unused", "exp": expiry})
        if action != ["batch"]:
            info = {"id": bucket, "createdAt": "2026-01-01T00:00:00Z", "size": 0, "totalFiles": 0}
            return self.reply(info | {"private": not hub.public, "url": f"{hub.url}/buckets/{bucket}"})
        for change in map(json.loads, body.splitlines()):
            path = hub.folder / bucket / change["path"]
            if change["type"] == "deleteFile":
                path.unlink(missing_ok=True)
                continue
            path.parent.mkdir(parents=True)
            # The client still has its store locked.
            copy = shutil.copytree(store, hub.folder / f"xet-{secrets.token_hex(4)}")
            access = {"endpoint": f"local://{copy}", "token": "unused", "token_expiry_unix_secs": expiry}
            with hf_xet.XetSession().new_file_download_group(**access) as group:
                group.start_download_file(hf_xet.XetFileInfo(change["xetHash"]), str(path))
        self.reply({})


class JobsStandIn:
    def __init__(self, folder: Path, bucket=None):
        """`bucket` is a stand_ins.Hub, which is then reached at this address too, and can be mounted."""
        folder.mkdir()
        self.bucket, self.mounts = bucket, {}
        if bucket:
            bucket.writers.add(TOKEN)
        self.folder, self.work = folder, folder / "work"
        self.jobs, self.job_env, self.images = [], {}, {}
        # Faults. Jobs go by their names in the launch.
        self.is_down = self.public = False
        self.unscheduled, self.fail_reply_to, self.cut_logs = set(), None, {}
        self._server = _serve(_Api, hub=self)
        self.url = self._server.url
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(folder / "home")}

    def job(self, name):
        return next(job for job in reversed(self.jobs) if job.name == name)

    def alive(self):
        return sorted(job.name for job in self.jobs if not job.ended)

    def cancel(self, name):
        self.job(name).stop("CANCELED")

    def revoke_token(self):
        self._server.accepts_token = False

    def close(self):
        for mount in self.mounts.values():
            mount.close()
        for job in self.jobs:
            if job.process and job.process.poll() is None:
                os.killpg(job.process.pid, signal.SIGKILL)
            if job.proxy:
                _close(job.proxy)
        _close(self._server)
