"""What the user is told about a model that cannot be used. The hub here is a mock on loopback."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.helpers import SAMPLES, cli, finish, start


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "offline", "message"),
    [("a/gated", "0", "is gated"), ("a/missing", "0", "is not found"), ("a/model", "1", "keeps mmtool offline")],
)
def test_hub_failures_say_which_it_is(model, offline, message):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": offline, "HF_HOME": "home"}
        _, err = finish(start("caption", SAMPLES, "-m", model, env=environment), status=1)
        hub.shutdown()
    assert message in err
    assert len(err.splitlines()) <= 2
    assert not Path("captions.parquet").exists()


def test_a_text_only_model_is_named_as_such():
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "llama", "vocab_size": 9}')
    assert "text-only model (llama)" in cli("caption", SAMPLES, "-m", "model", status=1).stderr


def test_missing_tensors_are_not_filled_with_noise(tiny_model):
    weights = shutil.copytree(tiny_model("llava"), Path("model")) / "model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if "linear_1.bias" not in name}, weights)
    assert "lack 1 tensors" in cli("caption", SAMPLES, "-m", "model", status=1).stderr


def test_remote_code_needs_the_flag():
    Path("model").mkdir()
    auto_map = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    Path("model/own.py").write_text("open('ran', 'w')")
    assert "--trust-remote-code" in cli("caption", SAMPLES, "-m", "model", status=1).stderr
    assert not Path("ran").exists()
