"""Runs the commands that these tests share, and makes their checkpoints and certificates."""

import json
import subprocess
from pathlib import Path
from urllib.request import Request

from processes import PATIENCE_SECONDS, get

DEPLOY = Path(__file__).parents[2] / "deploy"


def attempt(*command, **options):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, **options
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def complete(address, key, prompt):
    """Asks a gateway for three tokens from the model `chat`, and returns the usage."""
    body = json.dumps({"model": "chat", "prompt": prompt, "max_tokens": 3}).encode()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    return json.loads(get(Request(f"http://{address}/v1/completions", body, headers)))["usage"]


def write_checkpoint(folder):
    """A random model, with a token for each ASCII character."""
    run("rondo-random-checkpoint", folder, "--vocabulary-size=128")
    model = {"type": "BPE", "vocab": {chr(id): id for id in range(128)}, "merges": []}
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": model, "decoder": {"type": "Fuse"}})
    )


def make_certificate(*names):
    """Returns the files of a TLS secret, for a certificate that is its own authority."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    pem = run(*command.split(), "-keyout", "-", "-addext", f"subjectAltName={','.join(names)}")
    start = pem.index("-----BEGIN CERTIFICATE")
    return {"tls.key": pem[:start], "tls.crt": pem[start:], "ca.crt": pem[start:]}
