"""Plays `vllm` and `llama-server`. It answers with the image's colour, and dies of the one in the file `poison`."""

import base64
import io
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from PIL import Image

words = sys.argv[1:]
if words == ["--version"]:
    sys.exit(sys.stdout.write("A banner\n1.2.3\n") and 0)
worker = subprocess.Popen(
    [sys.executable, "-c", "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(600)"]
)
with open("starts.jsonl", "a") as starts:
    starts.write(
        json.dumps({"words": words, "environment": dict(os.environ), "pids": [os.getpid(), worker.pid]}) + "\n"
    )
if "--too-large" in words:
    sys.exit("(EngineCore pid=1) ValueError: No room for the cache.\nRuntimeError: It failed. See root cause above.")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"owned_by": "vllm"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != f"Bearer {os.environ.get('VLLM_API_KEY') or os.environ['LLAMA_API_KEY']}":
            return self.answer(401, {})
        url = request["messages"][-1]["content"][0]["image_url"]["url"]
        colour = "#" + bytes(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).getpixel((0, 0))).hex()
        if Path("poison").exists() and Path("poison").read_text().startswith(colour):
            if Path("poison").read_text().endswith("once"):
                os.remove("poison")
            os.write(2, b"RuntimeError: CUDA error: an illegal memory access\n")
            os._exit(1)
        while colour == "#000003" and Path("stall").exists():
            time.sleep(0.05)
        self.answer(200, {"choices": [{"message": {"content": colour}, "finish_reason": "stop"}]})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer((words[words.index("--host") + 1], int(words[words.index("--port") + 1])), Handler).serve_forever()
