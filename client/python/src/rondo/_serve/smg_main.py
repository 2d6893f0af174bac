"""The gateway's process: `smg launch`, but with its flags as a JSON list on standard input."""

import json
import sys

from smg.launch_router import parse_router_args
from smg.router import Router

if __name__ == "__main__":
    Router.from_args(parse_router_args(json.load(sys.stdin))).start()
