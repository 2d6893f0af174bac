"""`rondo-chat` with a random model: its downloads from a Hub on loopback, and its sessions."""

import json
import os
import pty
import shutil
import signal
import subprocess

import pytest
from checkpoints import byte_level
from hub import serve_hub
from safetensors.numpy import load_file, save_file
from servers import Server, chat, chat_command

from rondo import Client

DRAW = {"temperature": 0.8, "top_p": 0.95, "seed": 7}


@pytest.fixture(scope="module")
def tokenizer():
    return byte_level()


@pytest.fixture(scope="module")
def folder(checkpoint, tokenizer, tmp_path_factory):
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("chat") / "lm")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with serve_hub(folder, tmp_path / "cache", monkeypatch) as hub:
        yield hub


def replies(address, tokenizer, *turns):
    with Client(address) as client, client.open() as session:
        drawn = [
            list(session.generate(tokenizer.encode(t).ids, max_tokens=30, **DRAW)) for t in turns
        ]
    return [tokenizer.decode(ids) + "\n" for ids in drawn]


def without_cuts(text):
    """Drops the newlines between replies, and a last character that is still incomplete."""
    return text.replace("\n", "").rstrip("\ufffd")


def test_a_name_is_downloaded_and_served(hub, lm_address, tokenizer):
    code, out, err = chat("me/tiny", "--max-tokens", "30", text="héllo\nagain\n")
    assert (code, out) == (0, "".join(replies(lm_address, tokenizer, "héllo", "\nagain"))), err
    assert hub.fetched == {"config.json", "tokenizer.json", "model.safetensors"}


def test_only_the_shards_of_the_index_are_downloaded(hub, monkeypatch):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    shards = {
        "model.safetensors.index.json": index.encode(),
        "1.safetensors": b"1",
        "2.safetensors": b"2",
    }
    hub.files |= shards
    code, out, err = chat("me/tiny", "--download")
    assert code == 0, err
    assert set(os.listdir(out.strip())) == hub.fetched == {"config.json", "tokenizer.json", *shards}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert chat("me/tiny", "--download")[:2] == (0, out)


def test_a_session_goes_on_in_a_later_run(hub, folder, lm_address, tokenizer, tmp_path):
    expected = "".join(replies(lm_address, tokenizer, "one", "\ntwo"))
    for source in (
        ["me/tiny", "--server", lm_address],
        [folder, "--state-dir", tmp_path / "state"],
        [folder],
    ):
        flags = [*source, "--session", "talk", "--max-tokens", "30"]
        shown = "".join(chat(*flags, "--prompt", turn)[1] for turn in ("one", "two"))
        assert without_cuts(shown) == without_cuts(expected)
    assert hub.fetched == {"config.json", "tokenizer.json"}


def test_ctrl_c_leaves_the_session_with_what_was_printed(folder, lm_address, tokenizer):
    client = Client(lm_address)
    longest = client.info().model().max_generate_tokens
    flags = [folder, "--server", lm_address, "--session", "cut", "--max-tokens", str(longest)]
    keyboard, terminal = pty.openpty()
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with client, subprocess.Popen(chat_command(*flags), bufsize=0, **pipes) as process:
        os.write(keyboard, b"go\n")
        out = process.stdout.read(2) + process.stdout.read(1)  # The prompt, and some of the reply.
        process.send_signal(signal.SIGINT)
        os.write(keyboard, b"\x04")
        rest, err = process.communicate()
        with client.resume("lm", "cut") as session:
            drawn = session.latest_generation().token_ids
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0, err
    assert session.position == 2 + len(drawn) < longest
    assert without_cuts((out + rest).decode().removesuffix("> \n")) == without_cuts(
        f"> {tokenizer.decode(drawn)}"
    )


def test_waits_for_a_server_that_is_loading(folder):
    with Server("--checkpoint", folder) as server:
        server.stop(clean=True)
        command = chat_command(folder, "--server", server.address, "--prompt", "a")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert b"waiting up to 60 s" in process.stderr.readline()
            server.start()
            out, err = process.communicate()
    assert (process.returncode, len(out) > 1) == (0, True), err


def test_a_named_session_survives_a_crash_and_is_kept(folder, tmp_path):
    with Server("--checkpoint", folder, "--state-dir", tmp_path / "state") as server:
        flags = [folder, "--server", server.address, "--session", "s", "--max-tokens", "3"]
        assert chat(*flags, "--prompt", "a")[0] == 0
        server.restart(clean=False)
        with Client(server.address) as client:
            [session] = client.sessions()
        assert (session.position, session.kept) == (4, True)
        assert "from position 4, its last save" in chat(*flags, "--reopen", "--prompt", "a")[2]


@pytest.mark.parametrize("loss", ["does not know it", "other weights", "damaged"])
def test_a_lost_session_starts_again_only_when_told_to(folder, tmp_path, loss):
    folder, state = shutil.copytree(folder, tmp_path / "lm"), tmp_path / "state"
    flags = [folder, "--state-dir", state, "--session", "s", "--prompt", "a"]
    assert chat(*flags)[0] == 0
    if loss == "does not know it":
        shutil.rmtree(state)
    elif loss == "other weights":
        weights = load_file(folder / "model.safetensors")
        save_file(
            {name: 2 * array for name, array in weights.items()}, folder / "model.safetensors"
        )
    else:
        [file] = state.glob("*.safetensors")
        file.write_bytes(file.read_bytes()[:-1])
    code, out, err = chat(*flags)
    complaint = err.splitlines()[-1]
    assert (code, out, loss in complaint, "--reopen" in complaint) == (1, "", True, True), err
    code, _, err = chat(*flags, "--reopen")
    assert (code, "opened new session" in err) == (0, True), err


@pytest.mark.parametrize(
    ("arguments", "missing", "cause"),
    [
        (["me/tiny"], "model.safetensors", "has no model.safetensors"),
        (["me/tiny"], "config.json", "not GGUF"),
        (["me/tiny"], "tokenizer.json", "no tokenizer.json"),
        (["me/other"], None, "cannot be downloaded"),
        (["./absent"], None, "not a folder"),
        (["me/tiny", "--server-program", "absent"], None, "absent was not found"),
        (["me/tiny", "--reopen"], None, "needs --session"),
        (["me/tiny", "--session", ""], None, "--session is empty"),
        (["me/tiny", "--session", "a", "--state-dir", ""], None, "--state-dir is empty"),
        (["me/tiny", "--system", "a"], None, "needs a checkpoint with a chat template"),
        (["me/tiny", "--prompt", "caf\udce9"], None, "not valid UTF-8"),
        (["me/tiny", "--prompt", "a", "--top-p", "2"], None, "top_p"),
    ],
)
def test_a_failure_is_named_without_a_traceback(hub, arguments, missing, cause):
    hub.files.pop(missing, None)
    code, _, err = chat(*arguments)
    assert (code, cause in err, "Traceback" in err) == (1, True, False), err
    assert not (missing and "model.safetensors" in hub.fetched)
