"""`rondo-chat`: streams a language model's text in a terminal. docs/chat.md is its manual."""

import argparse
import os
import signal
import sys
from importlib.util import find_spec

from rondo._terminal import escape
from rondo.errors import RondoError


def main() -> int:
    arguments = _parser().parse_args()
    if not all(map(find_spec, ("huggingface_hub", "jinja2", "tokenizers"))):
        sys.exit("rondo-chat: install the extra that it needs: pip install 'rondo-client[chat]'")
    from rondo._chat.run import run

    for ending in (signal.SIGTERM, signal.SIGHUP):  # Unwinding stops a server that we started.
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        run(arguments)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return 128 + signal.SIGPIPE
    except (RondoError, OSError, ValueError) as error:
        sys.exit(escape(f"rondo-chat: {error}"))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rondo-chat",
        description="Streams a model's reply to each line, and keeps it all in a session.",
    )
    parser.add_argument("checkpoint", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--revision", help="a branch, tag or commit of that name")
    parser.add_argument("--download", action="store_true", help="only print the folder")
    turn = parser.add_mutually_exclusive_group()
    turn.add_argument("--prompt", help="take this one turn, and exit")
    turn.add_argument(
        "--regenerate", action="store_true", help="sample the last reply again, and exit"
    )
    turn.add_argument("--edit", metavar="TEXT", help="replace your last message, and exit")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt of a new conversation")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no template")
    parser.add_argument("--session", metavar="ID", help="go on with this session, and keep it")
    parser.add_argument("--reopen", action="store_true", help="if it is gone, start it from zeros")

    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--max-tokens", type=int, default=256, help="in a turn (%(default)s)")
    sampling.add_argument(
        "--temperature", type=float, default=0.8, help="0 is greedy (%(default)s)"
    )
    sampling.add_argument("--top-k", type=int, default=0, help="0 keeps all (%(default)s)")
    sampling.add_argument("--top-p", type=float, default=0.95, help="1 keeps all (%(default)s)")
    sampling.add_argument("--seed", type=int, help="random by default")

    own = parser.add_argument_group("without --server, it starts a server of its own")
    own.add_argument("--server-program", default="rondo-server", metavar="PATH")
    own.add_argument(
        "--state-dir", metavar="DIR", help="where it saves; by default under ~/.local/state"
    )

    running = parser.add_argument_group("a running server")
    running.add_argument("--server", metavar="HOST:PORT", help="no weights are downloaded")
    running.add_argument("--model", metavar="NAME", help="needed if it has several")
    running.add_argument("--tls", action="store_true", help="use TLS, trusting the default roots")
    running.add_argument("--tls-ca", metavar="FILE", help="use TLS, trusting this PEM file")
    running.add_argument("--tls-cert", metavar="FILE", help="yours, for mutual TLS")
    running.add_argument("--tls-key", metavar="FILE", help="its private key")
    running.add_argument("--token-file", metavar="FILE", help="in place of $RONDO_TOKEN")
    return parser
