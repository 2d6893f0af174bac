"""Runs rondo-serve on loopback."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request

import anthropic
import openai
from processes import Process, get
from servers import program

os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1," + os.environ.get("no_proxy", "")


def serve_command(*arguments):
    launcher = Path(sys.executable).with_name("rondo-serve")
    return [launcher, "--port=0", "--server-program", program("rondo-server"), *arguments]


def fetch(url, body=None, key=None):
    """Returns the status and the text."""
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {key}"} if key else {}
    )
    try:
        return 200, get(Request(url, body, headers))
    except HTTPError as error:
        with error:
            return error.status, error.read().decode()


class Served(Process):
    def __init__(self, *arguments, key="unused"):
        super().__init__(*serve_command(*arguments), stdout=subprocess.PIPE, text=True)
        announced = re.fullmatch(r"Serving (.*) at (http://.*)/v1\n", self.stdout.readline())
        assert announced, f"rondo-serve exited with {self.wait()}:\n{self.log}"
        self.model, self.url = announced.groups()
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def __exit__(self, *exception):
        self.openai.close()
        self.anthropic.close()
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait(0.3)
        self.terminate()  # Spares the seconds for which SMG goes on listening.
        self.exit_code()
        super().__exit__(*exception)

    def chat(self, text, **options):
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        options = {"temperature": 0, **options}
        return self.openai.chat.completions.create(model=self.model, messages=messages, **options)

    def children(self):
        """The ids of the server, unless it is another's, and of the gateway."""
        pid = self.pid
        return [int(id) for id in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
