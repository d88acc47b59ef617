"""Loopback servers for the tests: moto's S3 with faults in front of it, and a web server."""

import hashlib
import logging
import os
import re
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow.parquet as pq

KEY, SECRET = "AKIATESTKEYID", "test-secret-key"


class S3:
    """`fault(method, path)` may give "slow", "cut" or a status, for a request that is to fail."""

    def __init__(self):
        import boto3
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.moto, self.log, self.fault = DomainDispatcherApplication(create_backend_app), [], lambda *_: None
        self.server, self.turn = make_server("127.0.0.1", 0, self.serve, threaded=True), threading.Lock()
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.server_port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self.client = boto3.client("s3")

    def serve(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        if isinstance(fault := self.fault(method, path), int):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(f"{fault} Fault", [("Content-Length", str(len(text := self.error(fault))))])
            return [text]
        time.sleep(1.5 * (fault == "slow"))
        with self.turn:  # S3's conditional writes are atomic, and moto's are not
            data = b"".join(self.moto(request, respond))
        self.log.append((method, path, len(data), request["QUERY_STRING"]))
        return self.cut(request, data) if fault == "cut" else [data]

    def error(self, status):
        code = {403: "InvalidAccessKeyId", 500: "InternalError", 503: "SlowDown"}[status]
        return f"<Error><Code>{code}</Code><Message>{code} for {KEY}</Message></Error>".encode()

    def cut(self, request, data):
        yield data[: len(data) // 2]
        request["werkzeug.socket"].shutdown(2)

    def new_bucket(self):
        self.bucket, self.fault = uuid.uuid4().hex, lambda *_: None
        self.client.create_bucket(Bucket=self.bucket)
        self.url = f"s3://{self.bucket}"
        return self

    def put(self, *paths):
        for path in paths:
            for file in filter(Path.is_file, sorted(Path(path).rglob("*"))) if Path(path).is_dir() else [Path(path)]:
                self.client.put_object(Bucket=self.bucket, Key=str(file), Body=file.read_bytes())

    def keys(self, prefix=""):
        return [
            own["Key"] for own in self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get("Contents", [])
        ]

    def read(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def rows(self, prefix):
        keys = [key for key in self.keys(prefix) if key.endswith(".parquet")]
        return [row for key in keys for row in pq.read_table(BytesIO(self.read(key))).to_pylist()]

    def captions(self, prefix):
        found = self.rows(prefix)
        assert len({row["path"] for row in found}) == len(found)
        return {row["path"].removeprefix(f"{self.url}/"): row["caption"] for row in found}

    def downloaded(self, prefix):
        start = f"/{self.bucket}/{prefix}"
        return sum(size for method, path, size, _ in self.log if method == "GET" and path.startswith(start))


class Files(BaseHTTPRequestHandler):
    """Serves the working folder. `server.answers` has, by path, a list of (status, headers, body) to give first."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        with server.lock:
            server.active += 1
            server.most = max(server.most, server.active)
        time.sleep(server.latency)
        with server.lock:
            server.active -= 1
        status, headers, body = server.answers[path].pop(0) if server.answers.get(path) else self.file(path)
        body = body() if callable(body) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.close_connection = "Content-Length" in headers
        server.log.append((self.command, self.path, len(body) * (self.command == "GET"), time.monotonic()))
        with suppress(OSError):
            self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def file(self, path):
        if not (file := self.server.root / path[1:]).is_file():
            return 404, {}, b""
        size, asked = file.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.server.is_plain:
            return 200, {"Last-Modified": self.date_time_string(file.stat().st_mtime)}, file.read_bytes()
        headers = {"ETag": hashlib.md5(str(file.stat().st_mtime_ns).encode()).hexdigest()}
        if not asked:
            return 200, headers, file.read_bytes()
        with file.open("rb") as opened:
            opened.seek(start := int(asked[1]))
            data = opened.read(int(asked[2]) + 1 - start)
        return 206, headers | {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{size}"}, data

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Files)
        self.root, self.url, self.lock = Path(root).absolute(), f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.answers, self.log, self.is_plain, self.latency = {}, [], False, 0
        self.active = self.most = self.connections = 0

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass

    @property
    def sent(self):
        return sum(size for _, _, size, _ in self.log)


@contextmanager
def serving(root="."):
    with WebServer(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
