import os
import subprocess
from contextlib import closing

import pytest
import vectors
from safetensors.numpy import load_file, save_file
from sequences import Sequence, Stream, Unary
from servers import language_model, program, serve, write_config, write_random_checkpoint


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    """A server with models of each kind, and a state folder, which makes a close take a while."""
    folder = tmp_path_factory.mktemp("server")
    checkpoint = write_random_checkpoint(folder / "checkpoint")
    models = [vectors.model(name) for name in ("kda", "gdn", "simple-gla", "diagonal")]
    layer = {"checkpoint": str(checkpoint), "index": 1, "same_bits": True}
    models += [language_model(checkpoint), {"name": "layer", "layer": layer}]
    config = write_config(folder, models, max_message_bytes=1 << 20)
    with serve("--config", config, "--state-dir", folder / "state", "--shared-memory") as address:
        yield address


@pytest.fixture(params=[Unary, Stream])
def connect(request):
    return lambda *args: closing(request.param(*args))


@pytest.fixture
def caller(connect, address):
    with connect(address) as caller:
        yield caller


@pytest.fixture
def stream(address):
    with closing(Stream(address)) as stream:
        yield stream


@pytest.fixture
def client(address):
    with closing(Unary(address)) as caller:
        yield caller.client


@pytest.fixture
def sequence(caller):
    return Sequence(caller)


@pytest.fixture(scope="session")
def rondo(address, tmp_path_factory):
    """Runs the `rondo` command, which speaks the native protocol."""
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path_factory.mktemp("state-home"))}

    def run(command, model, session, *flags):
        names = ["--server", address, "--model", model, "--session", str(session)]
        subprocess.run([program("rondo"), command, *names, *flags], check=True, env=environment)

    return run


@pytest.fixture(scope="session")
def native(rondo, tmp_path_factory):
    """The outputs of a native append."""
    folder = tmp_path_factory.mktemp("native")
    given, taken = folder / "in.safetensors", folder / "out.safetensors"

    def append(model, session, inputs, *flags):
        save_file(inputs, given)
        rondo("append", model, session, "--input", given, "--output", taken, *flags)
        return load_file(taken)

    return append


@pytest.fixture(scope="session")
def decoded(native):
    """The output of `kda` from a zero state, one undisturbed token at a time."""
    return native("kda", "decoded", vectors.tokens(0, 83), "--split", "1")["output"]
