"""rondo-serve itself, and the gateway's refusals, with a tiny model."""

import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import anthropic
import openai
import pytest
from checkpoints import write_llama
from hub import serve_hub
from processes import PATIENCE_SECONDS, Process, reserved_address, scrape, wait_for
from servers import Server, language_model, write_config
from serving import Served, fetch, serve_command

from rondo._serve.gateway import Gateway
from rondo._serve.listener import reserve, resolve
from rondo._serve.middleware import middleware_source

KEY, OTHER_KEY = "a-key-of-the-test-1", "a-key-of-the-test-2"
ENDLESS = {"max_tokens": 32768, "extra_body": {"ignore_eos": True}}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def fails(*arguments):
    """Returns the log."""
    done = subprocess.run(
        serve_command(*arguments), capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (1, "", False), done.stderr
    return done.stderr


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with serve_hub(tiny, tmp_path / "cache", monkeypatch) as hub:
        yield hub


def test_a_name_is_downloaded_and_served_under_that_name(hub):
    with Served("me/tiny") as served:
        assert [model.id for model in served.openai.models.list()] == [served.model] == ["me/tiny"]
        assert served.chat("a", max_tokens=3).usage.completion_tokens == 3
        assert served.url.startswith("http://127.0.0.1:")
    assert "model.safetensors" in hub.fetched


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2', which is not supported"),
        ({"hidden_size": 0}, "hidden_size"),
    ],
)
def test_a_model_that_cannot_be_served_is_not_downloaded(hub, change, cause):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    assert cause in fails("me/tiny")
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        # With no server to start, it could not listen there even if it missed the fault.
        (["--host", "0.0.0.0", "--server-program", "absent"], "needs --api-key-file"),
        (["--api-key-file", ""], "Is a directory"),
        (["--api-key-file", "/dev/null"], "holds no API key"),
        (["--api-key-file", __file__], "line 1: an API key must be at least 16"),
        (["--server-program", "absent"], "absent was not found"),
        (["--server", "127.0.0.1:1", "--name", "a"], "for a server that rondo-serve starts"),
        (["--", "--log-level", "warning"], "must be info or debug"),
        (["--", "--log-level=error"], "must be info or debug"),
    ],
)
def test_bad_flags_are_named_before_any_download(hub, flags, cause):
    assert cause in fails("me/tiny", *flags)
    assert not hub.fetched


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", KEY], "put the key in --api-key-file"),
        ([f"--api-key={KEY}"], "put the key in --api-key-file"),
        (["--server", "http://127.0.0.1:50051"], "is not HOST:PORT"),
        (["--server", "127.0.0.1"], "is not HOST:PORT"),
        (["--server", "127.0.0.1:1,127.0.0.1:2"], "is not HOST:PORT"),
        (["--server", "[::1]:65536"], "is not from 0 to 65535"),
    ],
)
def test_a_flag_in_another_servers_form_is_a_usage_error(tiny, flags, cause):
    done = subprocess.run(
        serve_command(tiny, *flags), capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert (done.returncode, cause in done.stderr, KEY in done.stderr) == (2, True, False)


def test_no_two_reservations_get_the_same_port():
    """If a reservation did not hold its port, some of so many would repeat."""
    with ExitStack() as stack:
        ports = {stack.enter_context(reserve(resolve("127.0.0.1", 0))).port for _ in range(500)}
    assert len(ports) == 500


def test_a_failure_to_start_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on" in fails(tiny, f"--port={taken.getsockname()[1]}")
    assert "--dtype" in fails(tiny, "--", "--dtype=int4")
    assert "the gateway stopped" in fails(tiny, "--parser=unknown")


def test_no_process_outlasts_another(tiny):
    """The cases run side by side, since SMG idles for 5 s at each stop."""
    cases = [
        ("launcher", signal.SIGINT, 0),
        ("launcher", signal.SIGHUP, 0),
        ("launcher", signal.SIGKILL, -signal.SIGKILL),
        ("server", signal.SIGKILL, 1),
        ("gateway", signal.SIGKILL, 1),
    ]
    with ExitStack() as stack:
        previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
        stack.callback(signal.signal, signal.SIGHUP, previous)
        runs = []
        for victim, ending, code in cases:
            served = stack.enter_context(Served(tiny))
            server, gateway = served.children()
            os.kill({"launcher": served.pid, "server": server, "gateway": gateway}[victim], ending)
            runs.append((served, victim, code, server, gateway))
        for served, victim, code, *children in runs:
            assert served.exit_code() == code, victim
            assert (f"the {victim} stopped" in served.log) == (code == 1)
            wait_for(lambda children=children: not any(map(is_running, children)))


def test_ctrl_c_ends_a_download(hub):
    hub.stalled.add("model.safetensors")
    with Process(*serve_command("me/tiny")) as launcher:
        launcher.wait_for(lambda: "model.safetensors" in hub.fetched)
        launcher.send_signal(signal.SIGINT)
        assert (launcher.exit_code(), launcher.log) == (0, "")


def test_a_stop_lets_a_reply_finish(tiny):
    """The server is paused, so that the request is still in progress when the stop begins."""

    def read_stream():
        options = ENDLESS | {"max_tokens": 500, "stream_options": {"include_usage": True}}
        return list(served.chat("a", stream=True, **options))

    def has_request():
        return any("/v1/chat/completions" in series for series in scrape(metrics))

    with (
        reserved_address() as metrics,
        Served(tiny, "--name", "other name", "--metrics-port", metrics.split(":")[1]) as served,
        ThreadPoolExecutor(1) as thread,
    ):
        server, _ = served.children()
        os.kill(server, signal.SIGSTOP)
        try:
            reply = thread.submit(read_stream)
            wait_for(has_request)
            served.terminate()
            wait_for(lambda: fetch(f"{served.url}/readiness")[0] == 503)
            assert not reply.done()
        finally:
            os.kill(server, signal.SIGCONT)
        first, *_, last, usage = reply.result()
        assert (first.model, last.choices[0].finish_reason) == ("other name", "length")
        assert usage.usage.completion_tokens == 500
        assert served.exit_code() == 0


def test_only_a_key_opens_the_api_and_nothing_opens_the_rest(tiny, tmp_path):
    (tmp_path / "keys").write_text(f"\ufeff{KEY}\r\n\r\n{OTHER_KEY}\r\n#{KEY}\r\n")
    for flags in [], ["--api-key-file", tmp_path / "keys"]:
        with Served(tiny, *flags, key=KEY) as served, reserved_address() as unused:
            worker = json.dumps({"url": f"grpc://{unused}"}).encode()
            message = {
                "model": "tiny",
                "max_tokens": 2,
                "messages": [{"role": "user", "content": "a"}],
            }
            assert served.anthropic.messages.create(**message).usage.output_tokens == 2
            for key in None, KEY:
                for path in "workers", "v1/tokenizers", "wasm":
                    assert fetch(f"{served.url}/{path}", worker, key)[0] == 401
            if not flags:
                continue
            chat = f"{served.url}/v1/chat/completions", json.dumps(message).encode()
            statuses = [fetch(*chat, key)[0] for key in (None, f"#{KEY}", OTHER_KEY)]
            assert statuses == [401, 401, 200]
            bearer = {"Authorization": f"Bearer {KEY}"}
            wrong = served.anthropic.with_options(api_key=KEY + "x")
            assert wrong.messages.create(**message, extra_headers=bearer).usage.output_tokens == 2
            with pytest.raises(anthropic.AuthenticationError):
                wrong.messages.create(**message)
            stored = served.openai.responses.create(model="tiny", input="a", max_output_tokens=16)
            url = f"{served.url}/v1/responses/{stored.id}"
            assert [fetch(url, key=key)[0] for key in (KEY, OTHER_KEY)] == [200, 404]
            for pid in served.children():
                for shown in "cmdline", "environ":
                    assert KEY.encode() not in Path(f"/proc/{pid}/{shown}").read_bytes()


class ServerWithGateway:
    """A server with a context of 40,000 tokens and room for two calls, behind a gateway."""

    def __init__(self, tiny, folder, stack):
        checkpoint = write_llama(shutil.copytree(tiny, folder / "lm"), 40_000, vocabulary_size=258)
        config = write_config(folder, [language_model(checkpoint)], max_sessions=2)
        server = stack.enter_context(Server("--config", config))
        self.address, self.read = server.address, server.process.metric
        self.gateway = stack.enter_context(Served(checkpoint, "--server", server.address))

    def await_generations(self, count):
        wait_for(lambda: self.read("rondo_generations") == count)


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    with ExitStack() as stack:
        yield ServerWithGateway(tiny, tmp_path_factory.mktemp("pair"), stack)


@pytest.mark.parametrize("keys", [[], [KEY]])
def test_a_request_that_the_middleware_has_not_checked_is_refused(tiny, pair, monkeypatch, keys):
    def stalling_source(*arguments):
        """Where the real middleware would refuse a field, this one runs until SMG stops it."""
        return middleware_source(*arguments).replace(";; Refuse.\n", "(loop $stall (br $stall))\n")

    def complete(**fields):
        body = json.dumps({"model": "lm", "prompt": "a", "max_tokens": 1, **fields}).encode()
        return fetch(f"http://{address}/v1/completions", body, KEY)[0]

    with ExitStack() as stack:
        address, metrics = (stack.enter_context(reserve(resolve("127.0.0.1", 0))) for _ in range(2))
        gateway = Gateway(tiny, None, [pair.address] * 2, "json", address, metrics, keys)
        process = stack.enter_context(gateway.running())
        stack.callback(process.kill)  # Spares the seconds for which SMG goes on listening.
        wait_for(gateway.is_listening)
        monkeypatch.setattr("rondo._serve.gateway.middleware_source", lambda *_: "(broken")
        with pytest.raises(OSError, match="refused its middleware"):
            gateway.start_serving()
        assert complete() == 401
        monkeypatch.setattr("rondo._serve.gateway.middleware_source", stalling_source)
        gateway.start_serving()  # SMG would refuse a server that it had been given before.
        assert wait_for(gateway.served_models) == ["lm"]
        assert [complete(cache_salt="a"), complete()] == [401, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_frees_its_work(pair, stream):
    finished = pair.read("rondo_finished_generations_total")
    body = {"model": "lm", "prompt": "a", "n": 2, "max_tokens": 32768, "stream": stream}
    with closing(HTTPConnection(pair.gateway.url.removeprefix("http://"))) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        pair.await_generations(2)
    pair.await_generations(0)
    assert pair.read("rondo_finished_generations_total") == finished
    assert pair.read("rondo_sessions") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_overload_is_a_429_that_passes(pair, stream):
    with pair.gateway.chat("a", n=2, stream=True, **ENDLESS):
        pair.await_generations(2)
        with pytest.raises(openai.RateLimitError, match="max_sessions"):
            pair.gateway.chat("b", max_tokens=1, stream=stream)
    pair.await_generations(0)
    assert pair.gateway.chat("b", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_is_a_400_that_names_the_limit(pair, stream):
    served = pair.gateway
    for length in 40_000, 40_001:  # The server refuses the first, and the gateway the second.
        with pytest.raises(openai.BadRequestError, match=r"context(_tokens| length) is 40000"):
            served.openai.completions.create(model="lm", prompt="a" * length, stream=stream)
    messages = [{"role": "user", "content": "a" * 40_000}]
    with pytest.raises(anthropic.BadRequestError, match="40000"):
        served.anthropic.messages.create(model="lm", messages=messages, max_tokens=1, stream=stream)


def test_what_cannot_be_honoured_is_a_400(pair):
    served = pair.gateway
    with pytest.raises(openai.BadRequestError, match="max_generate_tokens"):
        served.chat("a", max_tokens=32769)
    with pytest.raises(openai.BadRequestError, match="parenthesis"):
        served.chat("a", stream=True, extra_body={"regex": "(", "stop_token_ids": [257]})
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match=r"(?i)multimodal|image"):
        served.chat([{"role": "user", "content": [image]}])


def test_a_request_cannot_make_the_gateway_call_an_mcp_server(pair):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/mcp"
        tool = {"type": "mcp", "server_label": "mock", "server_url": url}
        with pytest.raises(openai.BadRequestError, match="'mcp' is not supported"):
            pair.gateway.openai.responses.create(model="lm", input="a", tools=[tool])
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
