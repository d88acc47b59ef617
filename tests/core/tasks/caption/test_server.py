import base64
import io
import json
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

from mmtool.core.tasks.caption.server import client
from tests.helpers import MMTOOL, SAMPLES, captions, cli, footer, paint_folder, rows, wait_until
from tests.reference import Reference

KEY = "sk-very-secret"
PROBES = "#808000", "#ff0000", "#0000ff"


class Mock(BaseHTTPRequestHandler):
    """Answers with the image's colour, unless `server.fault(colour)` gives a status, a body and headers."""

    def do_POST(self):
        state, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        url = request["messages"][-1]["content"][0]["image_url"]["url"]
        colour = "#" + bytes(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).getpixel((0, 0))).hex()
        if colour in PROBES and not state.fault(colour):
            return self.answer(200, completion(colour), {})
        state.requests.append((time.monotonic(), self.path, self.headers["Authorization"], request))
        state.open.append(None)
        state.most_open = max(state.most_open, len(state.open))
        time.sleep(0.02)
        status, body, headers = state.fault(colour) or (200, completion(colour), {})
        state.open.pop()
        self.answer(status, body, headers)

    def answer(self, status, body, headers):
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def completion(text, **more):
    choice = {"message": {"content": text}, "finish_reason": "stop"}
    return json.dumps({"choices": [choice], "usage": {"completion_tokens": 3}, **more})


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("MMTOOL_API_KEY", KEY)
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.requests, server.open, server.most_open, server.fault = [], [], 0, lambda colour: None
        url = f"http://127.0.0.1:{server.server_port}"
        server.caption = lambda *more, status=0: cli(
            "caption", "photos", "--server", url, "--batch-size", 3, "--debug", *more, status=status
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_rows_resume_and_bounded_concurrency(mock):
    expected = paint_folder(20)
    mock.caption("--limit", 5)
    mock.caption()
    assert captions() == expected
    assert len(mock.requests) == 20
    assert 1 < mock.most_open <= 3
    assert {(path, key) for _, path, key, _ in mock.requests} == {("/v1/chat/completions", f"Bearer {KEY}")}


def test_retry_after_is_honoured(mock):
    expected = paint_folder(1)
    mock.fault = lambda _: len(mock.requests) == 1 and (429, "slow down", {"Retry-After": "1"})
    mock.caption()
    assert mock.requests[1][0] - mock.requests[0][0] >= 1
    assert captions() == expected


@pytest.mark.parametrize("fault", [400, 403, 500, 200, "slow"])
def test_one_items_failure_is_its_error_row(mock, fault):
    expected = paint_folder(4)
    mock.fault = lambda colour: (
        colour == "#000002" and (time.sleep(2) if fault == "slow" else (fault, f"bad {KEY}", {}))
    )
    result = mock.caption("--server-timeout", 0.8, status=3)
    assert captions() == expected | {"photos/0002.png": None}
    assert KEY not in result.output + str(rows())


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "refuses the key"),
        (403, "refuses the key"),
        (404, "model's name"),
        (400, "refuses every"),
        (503, "stays busy"),
        (500, "is down"),
    ],
)
def test_the_servers_failure_stops_the_run(mock, status, message):
    expected = paint_folder(20)
    mock.fault = lambda _: len(mock.requests) > 6 and (status, f"no {KEY}", {})
    result = mock.caption(status=1)
    assert message in result.stderr
    assert KEY not in result.output
    assert 0 < len(rows()) < 20
    assert not any(row["error"] for row in rows())
    mock.fault = lambda _: None
    mock.caption()
    assert captions() == expected


def test_a_server_that_sees_no_image_is_warned_of_and_stopped_with_none_of_its_answers_stored(mock):
    expected = paint_folder(55)
    mock.fault = lambda _: (200, completion("No picture came."), {})
    messages = mock.caption(status=1).stderr
    assert ("may not see images" in messages, "50 of them got the answer" in messages) == (True, True)
    mock.fault = lambda _: None
    assert "Warning" not in mock.caption().stderr
    assert captions() == expected


def test_many_images_may_rightly_get_one_answer(mock):
    paint_folder(55)
    mock.fault = lambda colour: colour not in PROBES and (200, completion("No."), {})
    assert "Warning" not in mock.caption().stderr
    assert list(captions().values()) == ["No."] * 55


def test_a_server_that_changes_its_model_stops_the_run_and_the_next(mock):
    paint_folder(12)
    mock.fault = lambda colour: (200, completion(colour, model="small" if len(mock.requests) < 9 else "large"), {})
    assert "changed from small to large" in mock.caption(status=1).stderr
    before = rows()
    assert "begun by the server's model small, and large answers" in mock.caption(status=2).stderr
    assert (0 < len(before) < 6, rows(), footer()["server_model"]) == (True, before, "small")


def test_a_server_that_is_down_leaves_no_table(mock):
    assert "is down" in cli("caption", SAMPLES, "--server", f"http://127.0.0.1:{free_port()}/v1", status=1).stderr
    assert not Path("captions.parquet").exists()


def test_the_schema_is_passed_on_and_checked(mock):
    paint_folder(2)
    schema = {"type": "object", "properties": {"count": {"type": "integer", "minimum": 0}}, "required": ["count"]}
    Path("schema.json").write_text(json.dumps(schema))
    counts = {"#000000": '{"count": 7}', "#000001": '{"count": -1}'}
    mock.fault = lambda colour: colour in counts and (200, completion(counts[colour]), {})
    mock.caption("--schema", "schema.json", status=3)
    assert mock.requests[0][3]["response_format"]["json_schema"]["schema"] == schema | {"additionalProperties": False}
    assert [row["count"] for row in rows()] == [7, None]


@pytest.mark.slow
def test_a_real_server(tiny_model):
    port, photo, model = free_port(), SAMPLES / "coffee.png", tiny_model("gemma3")
    command = [
        MMTOOL.with_name("transformers"),
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--dtype",
        "float32",
    ]

    def is_up():
        assert server.poll() is None, Path("log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with open("log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            wait_until(is_up)
            job = "caption", photo, "-m", model, "-p", "What is this?", "--max-new-tokens", 12
            cli(*job, "--server", url := f"http://127.0.0.1:{port}")
            cli(*job, "--server", url, "--temperature", 30, "-o", "sampled.parquet")
            labelling = cli(*job, "--server", url, "--choices", "yes,no", "-o", "-", status=3)
        finally:
            server.kill()
    assert "gives no log-probabilities" in labelling.stderr
    reference = Reference(model)
    expected = reference.answer(reference.inputs([Image.open(photo)], "What is this?"), 12)[0]
    assert len(expected) > 3
    assert rows()[0]["caption"] == expected != rows("sampled.parquet")[0]["caption"]
