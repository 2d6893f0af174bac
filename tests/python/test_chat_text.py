"""The text that `rondo-chat` shows and the tokens that it sends, with scripted models."""

import json
import os
import pty
import random
import subprocess
from contextlib import closing, contextmanager

import pytest
from checkpoints import END, START, TEMPLATE, byte_level, sentencepiece, write_llama, write_scripted
from proxy import Proxy
from servers import chat, chat_command, serve

from rondo.text._codec import Decoder
from rondo.v1 import rondo_pb2 as pb


@pytest.fixture(params=[byte_level, sentencepiece])
def tokenizer(request):
    tokenizer = request.param()
    tokenizer.add_special_tokens([START, END])
    return tokenizer


def ids_of(tokenizer, text):
    """Without SentencePiece's leading space."""
    ids = tokenizer.encode(text).ids
    return ids[1:] if ids[0] == tokenizer.token_to_id("▁") else ids


def write_speaker(folder, tokenizer, script):
    """Says the rest of `script` after its first token, and then ends the text."""
    end = tokenizer.token_to_id(END)
    write_scripted(folder, tokenizer.get_vocab_size(), [*script, end], eos_token_id=end)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@contextmanager
def serve_with_proxy(folder):
    """Yields the flags for a new server, and a function that gives all prompts sent so far."""
    with serve("--checkpoint", folder) as address, closing(Proxy(address)) as proxy:
        requests = proxy.requests["Generate"]
        yield (
            [folder, "--server", proxy.address],
            lambda: [list(pb.GenerateRequest.FromString(request).prompt) for request in requests],
        )


def test_a_stray_byte_spoils_no_other_text(tmp_path, tokenizer):
    script = [*ids_of(tokenizer, "ax\n"), ids_of(tokenizer, "語")[0], *ids_of(tokenizer, "yz w")]
    code, out, err = chat(write_speaker(tmp_path, tokenizer, script), "--prompt", "a")
    assert (code, out) == (0, "x\n\ufffdyz w\n"), err


def test_a_character_that_is_cut_is_shown_when_the_reply_goes_on(tmp_path, tokenizer):
    folder = write_speaker(tmp_path, tokenizer, ids_of(tokenizer, "ax語y"))
    with serve_with_proxy(folder) as (flags, _):
        assert chat(*flags, "--max-tokens", "3", text="a\n\n")[1] == "x語y\n"
        assert chat(*flags, "--max-tokens", "3", text="a\na\n")[1] == "x\ufffd\nx\ufffd\n"
        named = [*flags, "--session", "s", "--max-tokens"]
        turns = [("2", "a"), ("1", ""), ("2", "")]
        assert [chat(*named, n, "--prompt", text)[1] for n, text in turns] == ["x\n", "\n", "語y\n"]


def test_the_decoder_agrees_with_the_bytes_of_any_tokens(tokenizer):
    text = "".join(random.Random(1).choices("ab \n\x00\x7fé\xad語🎻", k=300))
    decoder = Decoder(tokenizer, stop_ids=())
    assert "".join(map(decoder.step, ids_of(tokenizer, text))) == text


def test_the_state_gets_the_tokens_of_the_whole_text(tmp_path, tokenizer):
    folder = write_speaker(tmp_path, tokenizer, ids_of(tokenizer, "axy"))
    with serve_with_proxy(folder) as (flags, prompts):
        code, out, err = chat(*flags, "--max-tokens", "2", text="\ufeffb a\r\nc a\r\n")
        first, second = prompts()
    assert (code, out) == (0, "xy\nxy\n"), err
    assert first + ids_of(tokenizer, "xy") + second == tokenizer.encode("b axy\nc a").ids


def test_the_state_gets_the_tokens_of_the_templates_conversation(tmp_path, tokenizer):
    folder = write_speaker(tmp_path, tokenizer, ids_of(tokenizer, "=xy"))
    # As in many checkpoints, only the tokenizer's files say how a turn ends.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": []}))
    settings = {"chat_template": TEMPLATE, "eos_token": {"content": END}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with serve_with_proxy(folder) as (flags, prompts):
        named = [*flags, "--session", "s"]
        assert chat(*named, "--system", "be brief", text="a\n\nb\n")[1] == "xy\nxy\n"
        assert chat(*named, "--max-tokens", "2", text="c\nd\n")[1] == "xy\nxy\n"
        chat(*flags, "--raw", "--prompt", "=")
        a, b, c, d, raw = prompts()
    assert raw == tokenizer.encode("=").ids
    ended, cut = ids_of(tokenizer, f"xy{END}"), ids_of(tokenizer, "xy")
    asked = [f"{START}user:{text}{END}\n{START}assistant=" for text in "abcd"]
    whole = f"{START}system:be brief{END}\n" + f"xy{END}\n".join(asked)
    assert a + ended + b + ended + c + cut + d == tokenizer.encode(whole).ids


def test_a_system_prompt_that_comes_too_late_gets_a_warning(tmp_path):
    tokenizer = byte_level()
    tokenizer.add_special_tokens([START, END])
    folder = write_speaker(tmp_path, tokenizer, ids_of(tokenizer, "=xy"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serve_with_proxy(folder) as (flags, _):
        for system, is_late in ("be brief", False), ("be brief", False), ("be long", True):
            code, out, err = chat(*flags, "--session", "a", "--system", system, "--prompt", "a")
            assert (code, out, "--system has no effect" in err) == (0, "xy\n", is_late)


def test_a_template_that_fails_is_named(tmp_path):
    write_llama(tmp_path, context=64)
    byte_level().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{% if %}")
    code, _, err = chat(tmp_path)
    assert (code, "chat template cannot be used" in err, "Traceback" in err) == (1, True, False)


def test_control_characters_never_reach_a_terminal(tmp_path):
    tokenizer = byte_level()
    tokenizer.add_special_tokens([END])
    folder = write_speaker(tmp_path / "\x1b[2J/m", tokenizer, ids_of(tokenizer, "a\x1bx\r\x9by"))
    assert chat(folder, "--prompt", "a")[1] == "\x1bx\r\x9by\n"
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "wb") as terminal:
        for flags in ([folder, "--prompt", "a"], [folder, "--download"], [folder / "absent"]):
            subprocess.run(chat_command(*flags), stdout=terminal, stderr=terminal)
        os.write(terminal.fileno(), b"\0")
        shown = b""
        while not shown.endswith(b"\0"):
            shown += screen.read(4096)
    text = shown[:-1].decode().replace("\r\n", "")
    assert r"\x1bx\x0d\x9by" in text
    assert "not a folder" in text
    assert text.isprintable()


@pytest.mark.parametrize(
    ("size", "eos", "config", "code", "cause"),
    [
        (257, 256, {"vocab_size": 300}, 1, "a vocabulary of 300 tokens"),
        (200, 199, {}, 1, "it has 257 tokens, and the model has 200"),
        (257, 0, {"eos_token_id": 256}, 1, "the plain text ['!']"),
        (257, 0, {"eos_token_id": 0}, 0, "warning: either its config is wrong"),
    ],
)
def test_another_models_tokenizer_is_noticed(tmp_path, size, eos, config, code, cause):
    model = write_scripted(tmp_path / "model", size, [], eos_token_id=eos)
    tokenizer = byte_level()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with serve("--checkpoint", model) as address:
        status, _, err = chat(tmp_path, "--server", address, "--prompt", "a")
    assert (status, cause in err) == (code, True), err
