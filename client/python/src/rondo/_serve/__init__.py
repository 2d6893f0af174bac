"""`rondo-serve`: a model behind OpenAI's and Anthropic's APIs. docs/gateway.md is its manual."""

import argparse
import re
import signal
import sys
from importlib.util import find_spec

from rondo._terminal import escape


def main() -> None:
    # All that follows `--` is the server's, whatever it looks like.
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    parser = _parser()
    flags, unknown = parser.parse_known_args(words[:end])
    if any(word.partition("=")[0] == "--api-key" for word in unknown):  # As vLLM takes it.
        parser.error("other users can read a command line, so put the key in --api-key-file")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. The server's flags go after --")
    flags.server_flags = words[end + 1 :]
    if not all(map(find_spec, ("huggingface_hub", "jinja2", "smg", "tokenizers"))):
        sys.exit("rondo-serve: install the extra that it needs: pip install 'rondo-client[serve]'")

    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
        if ending != signal.SIGHUP or signal.getsignal(ending) != signal.SIG_IGN:  # As under nohup.
            signal.signal(ending, signal.default_int_handler)
    try:
        from rondo._serve.run import run

        run(flags)
    except KeyboardInterrupt:  # Unwinding has stopped any download, and the children.
        pass
    except (OSError, ValueError) as error:
        sys.exit(escape(f"rondo-serve: {error}"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rondo-serve",
        allow_abbrev=False,
        description="Serves a language model to OpenAI's and Anthropic's clients.",
        epilog="Flags after -- go to rondo-server, as in: -- --dtype fp32 --device cuda:1",
    )
    parser.add_argument("checkpoint", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--revision", help="a branch, tag or commit of that name")
    parser.add_argument("--name", help="what clients call it; by default the folder's or the Hub's")
    parser.add_argument("--host", default="127.0.0.1", help="any other needs a key (%(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="0 picks one (%(default)s)")
    parser.add_argument("--api-key-file", metavar="FILE", help="the keys to accept, one a line")
    parser.add_argument(
        "--metrics-port", type=_port, metavar="PORT", help="serves the gateway's metrics on --host"
    )
    parser.add_argument("--parser", metavar="NAME", help="SMG's, for tool calls and reasoning")
    parser.add_argument("--server-program", default="rondo-server", metavar="PATH")
    parser.add_argument(
        "--server",
        type=_server,
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="use this running server, and download no weights; give it once for each replica",
    )
    return parser


def _server(text: str) -> str:
    """The gateway would wait for ever for a server at any other kind of address."""
    if not (match := re.fullmatch(r"(\[[^/]+\]|[^\s/:,]+):(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    _port(match[2])
    return text


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not from 0 to 65535")
    return int(text)
