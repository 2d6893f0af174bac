"""TLS and tokens, from the package and from the `rondo` command."""

import os
import subprocess

import pytest
import vectors
from servers import Server, program, serve, write_config, write_identities
from vectors import tokens

from rondo import Credentials, Step, errors

TOKENS = {"alice": "alice-0123456789abcdef", "bob": "bob-0123456789abcdef"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with NAME.pem and NAME.key, which `ca` has signed, and a server's other files."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ("ca", "other-ca", "server", "alice"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
        if not name.endswith("ca"):
            command += " -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    identities = [{"name": name, "tokens": [token]} for name, token in TOKENS.items()]
    identities[1]["max_sessions"] = 1
    write_identities(folder, identities)
    (folder / "token").write_text(TOKENS["alice"] + "\n")
    write_config(folder, [vectors.model("kda")])
    return folder


def tls_flags(keys):
    tls = ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    return ["--config", keys / "config.json", *tls]


@pytest.fixture(scope="module")
def with_tokens(keys):
    with serve(*tls_flags(keys), "--identities", keys / "identities.json") as address:
        yield address


@pytest.fixture(scope="module")
def with_certificates(keys):
    with serve(*tls_flags(keys), "--tls-client-ca", keys / "ca.pem") as address:
        yield address


def test_every_kind_of_call_carries_the_token(connect, with_tokens, keys):
    alice = connect(with_tokens, Credentials(ca_file=keys / "ca.pem", token_file=keys / "token"))
    bob = connect(with_tokens, Credentials(ca_file=keys / "ca.pem", token=TOKENS["bob"]))
    alice.wait_until_ready(5)
    assert alice.info().identity == "alice"
    with alice.open("kda", "s") as session, alice.pipeline() as pipeline:
        pipeline.send([Step(session, tokens(0, 1))])
        assert pipeline.receive()[0].position == 1
        assert bob.sessions() == []
        copy = bob.import_snapshot("kda", session.export(), id="s")
    with copy, pytest.raises(errors.QuotaExceededError):
        copy.fork()


def test_a_certificate_is_an_identity(connect, with_certificates, keys):
    files = {"certificate_file": keys / "alice.pem", "key_file": keys / "alice.key"}
    client = connect(with_certificates, Credentials(ca_file=keys / "ca.pem", **files))
    assert client.info().identity == "alice"


def test_a_token_file_may_come_from_windows(connect, with_tokens, keys, tmp_path):
    (tmp_path / "token").write_text(TOKENS["bob"] + "\r\n", "utf-8-sig")
    credentials = Credentials(ca_file=keys / "ca.pem", token_file=tmp_path / "token")
    assert connect(with_tokens, credentials).info().identity == "bob"


def test_wrong_credentials_are_named(connect, with_tokens, keys):
    for token in (None, "not-anyones-0123456789"):
        with pytest.raises(errors.UnauthenticatedError):
            connect(with_tokens, Credentials(ca_file=keys / "ca.pem", token=token)).info()
    for untrusting in (Credentials(ca_file=keys / "other-ca.pem"), Credentials(tls=True)):
        with pytest.raises(errors.TransportError, match=r"(?i)certificate.verify"):
            connect(with_tokens, untrusting, first_contact=0).info()
    for fields, cause in [
        ({"ca_file": keys / "ca.key"}, "no PEM CERTIFICATE"),
        ({"key_file": keys / "alice.key"}, "both"),
        ({"token": "two words"}, "one word"),
    ]:
        with pytest.raises(ValueError, match=cause):
            connect(with_tokens, Credentials(**fields))
    assert "secret" not in repr(Credentials(token="secret"))


@pytest.mark.parametrize(
    ("server", "flags", "token", "code", "printed"),
    [
        ("with_tokens", "--tls-ca ca.pem --token-file token", "bob", 0, "you are 'alice'"),
        ("with_tokens", "--tls-ca ca.pem", "bob", 0, "you are 'bob'"),
        ("with_tokens", "--tls-ca ca.pem", None, 1, "UNAUTHENTICATED"),
        ("with_tokens", "--tls-ca other-ca.pem", "bob", 1, "certificate verify failed"),
        ("with_tokens", "--tls", "bob", 1, "certificate verify failed"),
        ("with_tokens", "--tls-ca ca.key", "bob", 1, "ca.key holds no PEM CERTIFICATE"),
        ("with_tokens", "--token-file absent", None, 1, "cannot read absent"),
        ("with_tokens", "--token-file ca.pem", None, 1, "one word"),
        (
            "with_certificates",
            "--tls-ca ca.pem --tls-cert alice.pem --tls-key alice.key",
            None,
            0,
            "you are 'alice'",
        ),
        ("with_certificates", "--tls-ca ca.pem --tls-cert alice.pem", None, 1, "and its key"),
    ],
)
def test_the_command_takes_the_same_credentials(request, keys, server, flags, token, code, printed):
    command = [program("rondo"), "status", "--wait", "0", *flags.split()]
    command += ["--server", request.getfixturevalue(server)]
    environment = os.environ | {"RONDO_TOKEN": TOKENS.get(token, "")}
    done = subprocess.run(command, cwd=keys, env=environment, capture_output=True, text=True)
    assert (done.returncode, printed in done.stdout + done.stderr) == (code, True), done


def test_openssl_outlives_grpcs_threads(keys, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "libopenssl_exit_probe.so")  # A path here can have no spaces.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(program("rondo").parent), prepend=":")
    with Server(*tls_flags(keys)) as server:
        for flags in (["--tls"], ["--tls-ca", keys / "ca.pem"]):
            command = [program("rondo"), "status", "--wait", "0", "--server", server.address]
            done = subprocess.run([*command, *flags], capture_output=True, text=True)
            assert "OpenSSL is usable at exit" in done.stderr
        server.stop(clean=True)
        assert "OpenSSL is usable at exit" in server.process.log
