"""What vLLM, SGLang, Ollama, llama.cpp, LM Studio and OpenAI accept and return, on a mock that can play each."""

import base64
import io
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from mmtool.core.tasks.caption.server.client import Server, Window
from tests.helpers import SAMPLES, cli, footer, paint, paint_folder, rows


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "m", "owned_by": self.server.owner}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.headers = self.headers
        if refusal := self.server.refuse(request):
            return self.answer(400, {"error": refusal})
        message, finish, *usage = self.server.reply(request)
        choice = {
            "message": message,
            "finish_reason": finish,
            "logprobs": request.get("logprobs") and self.server.logprobs,
        }
        self.answer(200, {"choices": [choice], "usage": dict(*usage)})

    def answer(self, status, body):
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size, owner, logprobs = 64, "someone", None

    def refuse(self, request):
        return None

    def reply(self, request):
        return {"content": "A cat."}, "stop"

    def caption(self, *arguments, status=0):
        result = cli(
            "caption", *arguments, "--server", f"http://127.0.0.1:{self.server_port}", "-m", "m", status=status
        )
        return " ".join(result.stderr.split())

    def sent(self):
        url = self.requests[-1]["messages"][-1]["content"][0]["image_url"]["url"]
        return base64.b64decode(url.partition(",")[2])


@pytest.fixture
def mock(monkeypatch):
    for name in "MMTOOL_API_KEY", "OPENAI_API_KEY":
        monkeypatch.delenv(name, raising=False)
    paint("a.png", 1)
    with Mock(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def refusing(*names, with_param=True):
    def refuse(request):
        for name in filter(request.__contains__, names):
            return {"message": f"Unsupported parameter: '{name}'.", "param": name if with_param else None}

    return refuse


def test_openais_reasoning_models(mock):
    mock.refuse = refusing("max_tokens", "temperature", "chat_template_kwargs", "repeat_penalty", "repetition_penalty")
    job = "--repetition-penalty", 1.2, "--max-new-tokens", 99
    messages = mock.caption("a.png", *job)
    assert set(mock.requests[-1]) == {"model", "messages", "max_completion_tokens", "logprobs"}
    assert "refuses --temperature 0.0" in messages
    assert "refuses --repetition-penalty 1.2" in messages
    assert [footer()[name] for name in ("temperature", "repetition_penalty", "max_new_tokens")] == [None, None, 99]
    assert footer()["server_unconfirmed"] == {"temperature": 0, "repetition_penalty": 1.2}
    mock.requests.clear()
    assert "Nothing to do" in mock.caption("a.png", *job)
    assert not mock.requests
    paint("b.png", 2)
    mock.caption("a.png", "b.png", *job)
    mock.refuse = refusing()
    paint("c.png", 3)
    assert "differ on temperature" in mock.caption(".", *job, status=2)
    assert len(rows()) == 2


@pytest.mark.parametrize("refused", ["max_tokens", "max_completion_tokens"])
def test_either_name_of_the_limit_whether_or_not_the_refusal_names_it(mock, refused):
    mock.refuse = lambda request: refused in request and {"message": f"Bad field in {{'{refused}'}}"}
    mock.caption("a.png")
    assert [name for name in mock.requests[-1] if "max" in name] != [refused]
    assert footer()["server_unconfirmed"] == {}
    mock.refuse = lambda request: "chat_template_kwargs" in request and {"message": "Bad request."}
    mock.caption("a.png", "--overwrite")
    mock.refuse = lambda request: {"message": "'max_tokens' or 'max_completion_tokens' is too large"}
    assert "is too large" in mock.caption("a.png", "--overwrite", status=1)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("vllm", "repetition_penalty"),
        ("llamacpp", "repeat_penalty"),
        ("organization_owner", "repeat_penalty"),
        ("library", None),
    ],
)
def test_the_penalty_is_recorded_only_where_it_is_read(mock, owner, name):
    mock.owner = owner
    assert ("may ignore --repetition-penalty" in mock.caption("a.png", "--repetition-penalty", 1.2)) == (name is None)
    assert footer()["repetition_penalty"] == (name and 1.2)
    assert not name or mock.requests[-1][name] == 1.2


@pytest.mark.slow
def test_a_schema_goes_strict_where_that_is_taken(mock):
    Path("schema.json").write_text('{"properties": {"a": {"type": "boolean"}}}')
    mock.reply = lambda _: ({"content": '{"a": true}'}, "stop")
    mock.caption("a.png", "--schema", "schema.json")
    described = mock.requests[-1]["response_format"]["json_schema"]
    assert (described["strict"], described["schema"]["type"], described["schema"]["additionalProperties"]) == (
        True,
        "object",
        False,
    )
    mock.refuse = lambda request: request["response_format"]["json_schema"]["strict"] and {"param": "response_format"}
    mock.caption("a.png", "--schema", "schema.json", "--overwrite")
    assert rows()[0]["a"] is True


HIDDEN = {"completion_tokens_details": {"reasoning_tokens": 256}}
PARTS = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "A cat."}]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (({"content": "<think>\nHm.\n</think>\n\nA cat."}, "stop"), ("A cat.", "Hm.", "stop")),
        (({"content": "Hm.</think>A cat."}, "stop"), ("A cat.", "Hm.", "stop")),
        (({"content": "<think></think><answer>A cat.</answer>"}, "stop"), ("A cat.", None, "stop")),
        (({"content": "A cat.", "reasoning_content": "Hm."}, "stop"), ("A cat.", "Hm.", "stop")),
        (({"content": "A c", "reasoning": "Hm."}, "length"), ("A c", "Hm.", "length")),
        (({"content": PARTS}, "stop"), ("A cat.", "Hm.", "stop")),
        (({"content": "a a a"}, "repetition"), ("a a a", None, "repetition")),
        (({"content": "A cat."}, None), ("A cat.", None, None)),
        (({"content": "<think>Hm"}, "length"), "still thinking"),
        (({"content": "", "reasoning": "Hm"}, "length"), "still thinking"),
        (({"content": None, "reasoning_content": "Hm"}, "length"), "still thinking"),
        (({"content": ""}, "length", HIDDEN), "still thinking"),
        (({"content": "<think>Hm.</think>"}, "stop"), "reasoning and no answer"),
        (({"content": " "}, "stop"), "empty"),
        (({"content": None}, "stop"), "empty"),
        (({"content": None, "refusal": "I cannot."}, "stop"), "refused: I cannot."),
        (({"content": "A"}, "content_filter"), "content_filter"),
        (({"content": "A"}, "server_interrupted"), "server_interrupted"),
    ],
)
def test_replies(mock, reply, expected):
    mock.reply, fails = lambda _: reply, isinstance(expected, str)
    mock.caption("a.png", "--sidecar", ".txt", status=3 * fails)
    (row,) = rows()
    assert expected in row["error"] if fails else (row["caption"], row["reasoning"], row["finish"]) == expected
    assert Path("a.txt").exists() != fails


def test_reasoning_that_the_servers_template_opened_is_no_caption_when_it_is_cut(mock):
    mock.reply = lambda _: (
        ({"content": "Hm.</think>Olive"}, "stop") if len(mock.requests) < 3 else ({"content": "Hm"}, "length")
    )
    assert "thinks, and has no switch" in mock.caption("a.png", status=3)
    assert "still thinking" in rows()[0]["error"]
    assert footer()["think"] is None


@pytest.mark.parametrize(
    "switch",
    [
        lambda request: request["chat_template_kwargs"]["enable_thinking"],
        lambda request: request.get("reasoning_effort") != "none",
    ],
)
def test_thinking_is_off_unless_it_is_asked_for(mock, switch):
    mock.reply = lambda request: ({"content": "A cat.", "reasoning": "Hm." * switch(request)}, "stop")
    for flags, reasoning in ([], None), (["--think"], "Hm."):
        mock.caption("a.png", "--overwrite", *flags)
        assert (rows()[0]["reasoning"], footer()["think"]) == (reasoning, bool(flags))


def test_server_options_are_sent_and_recorded(mock):
    mock.caption("a.png", "--server-option", "top_k=20", "--server-option", 'extra={"a": "b=c"}')
    assert footer()["server_option"] == {"top_k": 20, "extra": {"a": "b=c"}}
    assert footer()["server_option"].items() <= mock.requests[-1].items()
    assert "--server-option was" in mock.caption("a.png", "--server-option", "top_k=5", status=2)
    assert "KEY=JSON" in mock.caption("a.png", "--server-option", "effort=low", status=2)
    assert "Use --temperature" in mock.caption("a.png", "--server-option", "temperature=1", status=2)
    mock.refuse = refusing("top_k")
    assert "each --server-option" in mock.caption("a.png", "--server-option", "top_k=20", "--overwrite", status=1)


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"), int)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_needs_no_change_goes_as_it_is_less_its_metadata(mock, progressive):
    exif, srgb = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x010F] = "secret camera"
    metadata = {"exif": exif, "comment": "secret note", "icc_profile": srgb, "xmp": b"secret place"}
    Image.open(SAMPLES / "rocket.jpg").save("a.jpg", progressive=progressive, **metadata)
    original = Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(original + b"secret clip \xff\xd9")
    mock.caption("a.jpg")
    assert b"secret" not in mock.sent()
    assert original.endswith(mock.sent()[2:])
    assert np.array_equal(pixels(mock.sent()), pixels(original))


@pytest.mark.parametrize(("size", "quality"), [((640, 427), 20), ((3000, 2000), 20), ((640, 427), 95)])
def test_any_other_jpeg_is_upright_at_its_size(mock, size, quality):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(SAMPLES / "rocket.jpg").resize(size).save("a.jpg", exif=exif, quality=quality, icc_profile=None)
    mock.caption("a.jpg", "--detail", "high")
    sent = Image.open(io.BytesIO(mock.sent()))
    assert (sent.height, dict(sent.getexif())) == (min(size[0], 2048), {})
    upright = ImageOps.exif_transpose(Image.open("a.jpg")).resize(sent.size)
    assert np.abs(pixels(mock.sent()) - np.asarray(upright)).mean() < 6


def test_a_png_stays_exact_unless_it_is_capped(mock):
    mock.caption(SAMPLES / "coffee.png")
    assert np.array_equal(pixels(mock.sent()), pixels((SAMPLES / "coffee.png").read_bytes()))
    mock.caption(SAMPLES / "coffee.png", "--max-pixels", 60_000, "--overwrite")
    assert pixels(mock.sent()).shape == (200, 300, 3)


@pytest.mark.parametrize(
    ("url", "own_key", "sent"),
    [
        ("http://gpu.example:8000", "", ""),
        ("https://api.openai.com.example/v1", "", ""),
        ("http://api.openai.com/v1", "", ""),
        ("http://127.0.0.2", "", ""),
        ("http://gpu.example:8000", "mine", "mine"),
        ("https://api.openai.com/v1", "", "sk-secret"),
    ],
)
def test_openais_key_is_for_openai_alone(url, own_key, sent, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("MMTOOL_API_KEY", own_key)
    assert Server(url, 1, {})._key == sent  # it connects to nothing


@pytest.mark.parametrize("own_key", ["", "mine"])
def test_none_of_openais_variables_reaches_another_server(mock, monkeypatch, own_key):
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret\nauthorization: secret")
    monkeypatch.setenv("MMTOOL_API_KEY", own_key)
    mock.caption("a.png")
    assert ("secret" in str(mock.headers), mock.headers["Authorization"]) == (False, "Bearer mine" if own_key else None)


@pytest.mark.parametrize(
    ("text", "flags", "caption", "finish"),
    [
        ("A street. " + "A sign, " * 50, (), "A street. A sign", "loop"),
        ("A street. " + "A sign, " * 50, ("--no-stop-on-loop",), "A street. " + "A sign, " * 49 + "A sign,", "stop"),
        ("<|begin_of_box|>A red bus.<|end_of_box|>", (), "A red bus.", "stop"),
    ],
)
def test_a_servers_answer_is_cleaned_as_a_local_one_is(mock, text, flags, caption, finish):
    mock.reply = lambda _: ({"content": text}, "stop")
    mock.caption("a.png", *flags)
    assert (rows()[0]["caption"], rows()[0]["finish"]) == (caption, finish)


@pytest.mark.slow
def test_a_server_that_answers_one_at_a_time_gets_each_request_once(mock):
    turn = threading.Lock()

    def reply(_):
        with turn:
            time.sleep(0.1)
        return {"content": "A cat."}, "stop"

    mock.reply = reply
    paint_folder(32)
    mock.caption("photos", "--server-timeout", 2.5)
    assert (len(rows()), len(mock.requests)) == (32, 3 + 32)  # with the questions about plain pictures


@pytest.mark.parametrize(
    ("latency", "sizes"), [(lambda _: 90, range(32, 999)), (lambda count: 20 * count, range(2, 8))]
)
def test_the_window_follows_the_servers_latency(latency, sizes):
    window = Window(timeout=300)
    for _ in range(50):
        count = min(window.size, 32)
        assert latency(count) < 300
        window.answered(count, latency(count))
    assert window.size in sizes


@pytest.mark.parametrize(
    ("text", "caption", "reasoning"),
    [
        ("<think>a</think><think>b</think>Cat", "Cat", "a\nb"),
        ("Sure. <think>b</think>Cat", "Sure. Cat", "b"),
        ("A sign reading </think> here", "A sign reading </think> here", None),
    ],
)
def test_reasoning_anywhere_in_a_reply(mock, text, caption, reasoning):
    mock.reply = lambda _: ({"content": text}, "stop")
    mock.caption("a.png")
    assert (rows()[0]["caption"], rows()[0]["reasoning"]) == (caption, reasoning)


def test_reasoning_that_the_template_opens_and_every_reply_cuts(mock):
    mock.reply = lambda asked: (
        ({"content": "Let me look.</think>Olive"}, "stop")
        if asked["max_tokens"] > 500
        else ({"content": "Let me"}, "length")
    )
    mock.caption("a.png", "--sidecar", ".txt", status=3)
    assert "still thinking" in rows()[0]["error"]
    assert not Path("a.txt").exists()


def test_a_server_option_overrides_no_flag_unseen(mock):
    mock.caption("a.png", "--server-option", 'chat_template_kwargs={"own": 1}', "--temperature", 0.5)
    assert mock.requests[-1]["chat_template_kwargs"] == {"own": 1, "enable_thinking": False, "thinking": False}
    assert json.loads(mock.requests[-1]["generation_config"]) == {"do_sample": True}
    twice = "--repetition-penalty", 1.1, "--server-option", "repetition_penalty=1.5"
    assert "once" in mock.caption("a.png", "-o", "other.parquet", *twice, status=2)


def test_choices_use_log_probabilities_with_as_many_as_the_server_allows(mock):
    top = [{"token": token, "logprob": np.log(p)} for token, p in [("Yes", 0.6), (" yes", 0.15), ("No", 0.25)]]
    mock.logprobs, mock.reply = {"content": [top[0] | {"top_logprobs": top}]}, lambda _: ({"content": "Yes"}, "stop")
    mock.refuse = lambda request: request["top_logprobs"] > 5 and {"message": "top_logprobs must be at most 5"}
    assert "log-probabilities" not in mock.caption("a.png", "--choices", "yes,no")
    assert (rows()[0]["caption"], rows()[0]["probability"]) == ("yes", pytest.approx(0.75))
    mock.refuse = refusing()
    mock.caption("a.png", "--overwrite")
    assert rows()[0]["logprob"] == pytest.approx(np.log(0.6))


@pytest.mark.parametrize("refused", [[], ["logprobs"]])
def test_choices_say_so_where_the_server_gives_no_log_probabilities(mock, refused):
    mock.refuse, mock.reply = refusing(*refused), lambda _: ({"content": "No, it is not."}, "stop")
    assert "gives no log-probabilities" in mock.caption("a.png", "--choices", "yes,no")
    assert (rows()[0]["caption"], rows()[0]["probability"]) == ("no", None)
    assert "none of the choices" in mock.caption("a.png", "--choices", "yes,not", "-o", "other.parquet", status=3)


def test_a_choice_that_was_not_shown_has_no_share_and_a_doubtful_answer_is_asked_again_held(mock):
    def showing(*shares):
        top = [{"token": token, "logprob": np.log(p)} for token, p in shares]
        mock.logprobs = {"content": [top[0] | {"top_logprobs": top}]}
        mock.reply = lambda request: ({"content": " Drink" if "grammar" in request else shares[0][0]}, "stop")
        mock.caption("a.png", "--choices", "animal,drink,vehicle", "--overwrite")
        return rows()[0]["caption"], rows()[0]["probabilities"]

    mock.refuse = refusing("structured_outputs")
    assert showing(("The", 0.5), ("Animal", 0.3), ("drink", 0.1)) == (
        "animal",
        pytest.approx({"animal": 0.75, "drink": 0.25, "vehicle": None}),
    )
    assert showing(("The", 0.9), ("animal", 0.01)) == ("drink", None)


@pytest.mark.parametrize(("owner", "recorded"), [("vllm", (1.5, 7)), ("anthropic", (None, None))])
def test_a_seed_and_a_high_temperature_are_recorded_only_where_they_are_known_to_apply(mock, owner, recorded):
    mock.owner = owner
    mock.caption("a.png", "--temperature", 1.5, "--seed", 7)
    assert (footer()["temperature"], footer()["seed"]) == recorded


def test_azures_deployment_url_keeps_its_version_and_gets_the_key_as_azure_wants_it(mock, monkeypatch):
    paths, post = [], Handler.do_POST
    monkeypatch.setattr(Handler, "do_POST", lambda self: paths.append(self.path) or post(self))
    monkeypatch.setenv("MMTOOL_API_KEY", "mine")
    url = f"http://127.0.0.1:{mock.server_port}/openai/deployments/m/chat/completions?api-version=2024-10-21"
    cli("caption", "a.png", "--server", url, "-m", "m")
    assert (set(paths), mock.headers["api-key"]) == ({url[url.index("/openai") :]}, "mine")
    assert "bare URL" in cli("caption", "a.png", "--server", f"{url}&key=secret", "-m", "m", status=2).stderr


@pytest.mark.parametrize(
    ("status", "body", "ending", "message"),
    [
        (429, {"error": {"code": "insufficient_quota"}}, 1, "no credit left"),
        (200, {"choices": [{"finish_reason": "content_filter: RECITATION"}]}, 3, "no whole answer"),
    ],
)
def test_an_empty_account_and_a_filter_with_no_message_are_named(mock, monkeypatch, status, body, ending, message):
    answer = Handler.answer
    monkeypatch.setattr(Handler, "answer", lambda self, *_: answer(self, status, body))
    assert message in mock.caption("a.png", status=ending)


def test_the_temperature_outranks_a_top_p_and_an_unheld_answer_with_two_choices_is_an_error(mock):
    mock.refuse = lambda asked: {"temperature", "top_p"} <= set(asked) and {"message": "`temperature` or `top_p`"}
    assert "refuses --top-p 0.9" in mock.caption("a.png", "--temperature", 0.7, "--top-p", 0.9)
    assert mock.requests[-1]["temperature"] == 0.7
    mock.reply = lambda _: ({"content": "No doubt: yes."}, "stop")
    assert "cannot be held" in mock.caption("a.png", "--choices", "yes,no", "--overwrite", status=3)
    mock.reply = lambda _: ({"content": ""}, "length")
    assert "raise --max-new-tokens" in mock.caption("a.png", "--choices", "yes,no", "--overwrite", status=3)
