"""`rondo.text`, and editing and regenerating turns in `rondo-chat`.

The model is random, so a reply depends on all that its session holds. Each reply is compared with
that of a new session that is given the template's text of the whole conversation.
"""

import json
import os
import pty
import random
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import jinja2
import numpy as np
import pytest
from checkpoints import byte_level
from proxy import Proxy
from servers import chat, chat_command

from rondo import Client, errors
from rondo.text import Chat, Message
from rondo.v1 import rondo_pb2 as pb

TEMPLATES = {
    "appends": "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]",
    "drops reasoning": (
        "{% for m in messages %}[{{ m.role }}]"
        "{{ m.content | replace('<think>', '') }}{% endfor %}[assistant]<think>"
    ),
    "moves the system prompt": (
        "{% for m in messages[1:] %}[{{ m.role }}]{{ messages[0].content if loop.last }}"
        "{{ m.content }}{% endfor %}[assistant]"
    ),
}
DRAW = {"max_tokens": 6, "temperature": 0}
TOKENIZER = byte_level()


def with_template(checkpoint, folder, name):
    shutil.copytree(checkpoint, folder)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    return folder


@pytest.fixture
def rewriter(checkpoint, tmp_path):
    """A checkpoint whose template rewrites earlier turns."""
    return with_template(checkpoint, tmp_path / "lm", "drops reasoning")


@pytest.fixture
def client(lm_address):
    with Client(lm_address) as client:
        yield client


def render(name, messages):
    dicts = [{"role": role, "content": content} for role, content in messages]
    return TOKENIZER.encode(jinja2.Template(TEMPLATES[name]).render(messages=dicts)).ids


def fresh_reply(client, name, messages):
    with client.open() as session:
        return TOKENIZER.decode(list(session.generate(render(name, messages), **DRAW)))


def uncut(text):
    """Drops an incomplete last character, which a chat holds back."""
    return text.rstrip("\ufffd")


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_reply_follows_the_templates_whole_conversation(checkpoint, client, tmp_path, name):
    folder, rng = with_template(checkpoint, tmp_path / "lm", name), random.Random(1)
    before = len(client.sessions())
    with Chat(client, folder, system="be brief") as talk:
        talk.say("hello", **DRAW)
        marks = [(talk.mark(), talk.messages)]
        for _ in range(30):
            text, earlier = "".join(rng.choices("abc ", k=rng.choice([3, 90]))), talk.messages
            match rng.choice(["say", "say", "say", "edit", "regenerate", "mark", "return"]):
                case "say":
                    reply, asked = talk.say(text, **DRAW), (*earlier, ("user", text))
                case "edit":
                    reply, asked = talk.edit(text, **DRAW), (*earlier[:-2], ("user", text))
                case "regenerate":
                    reply, asked = talk.regenerate(**DRAW), earlier[:-1]
                case "mark":
                    marks.append((talk.mark(), earlier))
                    continue
                case _:
                    mark, messages = rng.choice(marks)
                    talk.return_to(mark)
                    assert talk.messages == messages
                    continue
            assert talk.messages[:-1] == asked
            assert talk.messages[-1].content.removeprefix("<think>") == reply
            assert talk.session.position == len(render(name, asked)) + DRAW["max_tokens"]
            assert uncut(reply) == uncut(fresh_reply(client, name, asked))
    assert len(client.sessions()) == before


def test_a_rewritten_turn_is_all_that_is_sent_again(rewriter, lm_address):
    with closing(Proxy(lm_address)) as proxy, Client(proxy.address) as client:
        generations, appends = proxy.requests["Generate"], proxy.requests["Append"]
        with Chat(client, rewriter, system="s" * 2000) as talk:
            talk.say("first", **DRAW)
            mark = talk.mark()
            appends.clear()
            for _ in range(3):
                talk.say("more", **DRAW)
            talk.regenerate(**DRAW)
            talk.return_to(mark)
            talk.say("other", **DRAW)
        assert max(len(pb.GenerateRequest.FromString(one).prompt) for one in generations) < 200
        assert max(map(len, appends), default=0) < 4 * 200


def test_stop_token_ids_are_taken_in_each_form_that_generate_takes(rewriter, client):
    with Chat(client, rewriter) as conversation:
        conversation.say("a", stop_token_ids=None, **DRAW)
        assert conversation.finish == "length"
        conversation.regenerate(stop_token_ids=np.arange(256), **DRAW)
        assert conversation.finish == "stop"


def test_a_mark_still_works_once_its_fork_is_closed(rewriter, client):
    others = {session.id for session in client.sessions()}
    with Chat(client, rewriter) as talk:
        talk.say("a" * 100, **DRAW)
        lost, released, messages = talk.mark(), talk.mark(), talk.messages
        expected = talk.say("b", **DRAW)
        talk.release(released)
        forks = {session.id for session in client.sessions()} - others - {talk.session.id}
        assert forks
        for id in forks:
            client.close_session("lm", id)
        for mark in lost, released:
            talk.return_to(mark)
            assert (talk.messages, talk.say("b", **DRAW)) == (messages, expected)


def test_a_failed_turn_changes_nothing_and_a_stopped_one_is_kept(rewriter, client):
    with Chat(client, rewriter) as talk:
        with pytest.raises(ValueError, match="no turn"):
            talk.regenerate()
        talk.say("a", **DRAW)
        messages, position = talk.messages, talk.session.position
        with pytest.raises(errors.BadRequestError, match="top_p"):
            talk.edit("b" * 100, top_p=2)
        with pytest.raises(errors.CancelledError):
            talk.say("b" * 100, should_stop=lambda: True)
        assert (talk.messages, talk.session.position) == (messages, position)

        with pytest.raises(ZeroDivisionError):
            talk.say("c", on_text=lambda _: 1 / 0, max_tokens=50)
        drawn = TOKENIZER.decode(talk.session.latest_generation().token_ids)
        assert uncut(talk.messages[-1].content) == uncut(f"<think>{drawn}")


def test_a_reply_goes_on_and_comes_in_pieces(rewriter, client):
    with Chat(client, rewriter, raw=True) as talk:
        pieces = []
        expected = talk.say("a", max_tokens=20, temperature=0, on_text=pieces.append)
        assert ("".join(pieces), talk.finish) == (expected, "length")
        start = talk.regenerate(max_tokens=8, temperature=0)
        assert start + talk.go_on(max_tokens=12, temperature=0) == expected
        assert talk.messages == (Message("user", "a"), Message("assistant", expected))


def bookmark_path():
    [path] = Path(os.environ["XDG_STATE_HOME"]).glob("rondo-chat/*.json")
    return path


def test_a_named_session_is_rewritten_and_edited_in_later_runs(rewriter, client, lm_address):
    flags = [rewriter, "--server", lm_address, "--session", "edited", "--temperature", "0"]

    def take(*turn):
        code, out, err = chat(*flags, "--max-tokens", "6", *turn)
        assert code == 0, err
        # The last run's reply may have ended within a character.
        out = out.removeprefix("\ufffd\n")
        *asked, _ = json.loads(bookmark_path().read_text())["transcript"]["messages"]
        assert uncut(out.removesuffix("\n")) == uncut(fresh_reply(client, "drops reasoning", asked))
        return [text for role, text in asked if role == "user"]

    assert take("--prompt", "one") == ["one"]
    assert take("--prompt", "two") == ["one", "two"]
    assert take("--edit", "three") == take("--regenerate") == ["one", "three"]
    assert client.resume("lm", "edited").info().kept

    # As on another machine: the session goes on, but its earlier turns cannot be taken again.
    bookmark_path().unlink()
    position = client.resume("lm", "edited").position
    code, _, err = chat(*flags, "--regenerate")
    assert (code, "no turn to take again" in err) == (1, True), err
    assert chat(*flags, "--max-tokens", "6", text="four\nfive\n")[0] == 0
    added = "[user]four[assistant][user]five[assistant]<think>"
    assert client.resume("lm", "edited").position >= position + len(added) + 6

    # As if a run had died between freeing the id and forking to it.
    bookmark = json.loads(bookmark_path().read_text())
    bookmark_path().write_text(json.dumps(bookmark | {"is_being_replaced": True}))
    client.close_session("lm", "edited")
    code, _, err = chat(*flags, "--prompt", "six")
    assert (code, "--reopen" in err) == (1, True), err


def test_commands_work_at_a_terminal_and_are_text_in_a_pipe(rewriter, lm_address):
    flags = [rewriter, "--server", lm_address, "--session", "typed", "--max-tokens", "20"]

    def messages():
        return json.loads(bookmark_path().read_text())["transcript"]["messages"]

    def type_in(lines):
        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", buffering=0) as keyboard, open(terminal) as terminal:
            keyboard.write(lines + b"\x04")
            subprocess.run(chat_command(*flags), stdin=terminal, capture_output=True, check=True)
        return messages()

    question, reply = type_in(b"/regenerate\nfirst\n/edit\n/edit second\n")
    assert question == ["user", "second"]
    same_question, other_reply = type_in(b"/regenerate\n")
    assert (same_question, other_reply != reply) == (question, True)
    chat(*flags, text="/regenerate\n")
    assert messages()[2] == ["user", "/regenerate"]
