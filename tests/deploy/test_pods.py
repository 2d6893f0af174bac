"""Real servers, HAProxy and Valkey, started from what the chart renders."""

import json
import re
import socket
from collections import Counter
from urllib.error import HTTPError

import pytest
from chart import FLEET, FLEET_SECRET, GATEWAY, NAMESPACE, Release
from processes import get, new_host
from programs import attempt, complete, make_certificate, run, write_checkpoint

TOKEN = "token-of-the-chart-test"
KEY = "key-of-the-chart-test"
IDENTITIES = {"identities.json": json.dumps({"identities": [{"name": "a", "tokens": [TOKEN]}]})}
# Helm reads every number as a float, and could print a large one with an exponent.
CONFIG = {
    "models": [{"name": "chat", "language_model": {"checkpoint": "/checkpoints/small"}}],
    "limits": {"disk_tier_bytes": 2**37},
}


def secured(folder, **values):
    (folder / "checkpoints").mkdir()
    write_checkpoint(folder / "checkpoints/small")
    (folder / "token").write_text(TOKEN)
    return {
        "config": CONFIG,
        "checkpoints": {"existingClaim": "checkpoints"},
        "identities": {"secretName": "identities"},
        **values,
    }


def replicas_with(proxy, metric, state):
    pattern = rf'haproxy_server_{metric}\{{.*"rondo-(\d+)",state="{state}"\}} 1'
    return set(map(int, re.findall(pattern, get(f"http://{proxy.at['metrics']}/metrics"))))


def wait_for_replicas(proxy, *ordinals):
    """A replica also counts as up before its first check."""
    proxy.wait_for(lambda: replicas_with(proxy, "check_status", "L7OK") == set(ordinals))
    proxy.wait_for(lambda: replicas_with(proxy, "status", "UP") == set(ordinals))


def test_one_server_keeps_a_session_across_a_restart_under_mutual_tls(tmp_path):
    address = new_host()
    values = secured(tmp_path, tls={"secretName": "tls", "clientCaSecretName": "clients"})
    tls, clients = make_certificate(f"IP:{address}"), make_certificate("DNS:client")
    for name, text in (clients | {"ca.crt": tls["ca.crt"]}).items():
        (tmp_path / name).write_text(text)
    secrets = {"tls": tls, "clients": clients, "identities": IDENTITIES}
    certificate, token = ["--tls-cert=tls.crt", "--tls-key=tls.key"], ["--token-file=token"]

    def append(server, position, *flags):
        command = f"rondo append --session=a --token-ids=1,2,3 --position={position}".split()
        command += [f"--server={server.at['grpc']}", "--tls-ca=ca.crt", *flags]
        return attempt(*command, cwd=tmp_path)

    with Release(tmp_path, values, secrets) as release:
        server = release.start_server(address=address)
        assert "UNAUTHENTICATED" in append(server, 0, *certificate).stderr
        assert "UNAVAILABLE" in append(server, 0, *token).stderr
        assert append(server, 0, *certificate, *token).returncode == 0
        server.stop()
        server = release.start_server(address=address)
        assert append(server, 3, *certificate, *token).returncode == 0


def test_a_fleet_under_tls_keeps_its_sessions_while_each_replica_is_replaced(tmp_path):
    address = new_host()
    values = secured(tmp_path, tls={"secretName": "tls"}, fleet=FLEET, replicas=2)
    tls = make_certificate(f"IP:{address}", f"DNS:rondo.{NAMESPACE}.svc")
    (tmp_path / "ca.crt").write_text(tls["ca.crt"])
    secrets = {"tls": tls, "identities": IDENTITIES, "fleet": FLEET_SECRET}

    def append_all(position):
        for session in range(6):
            command = f"rondo append --session={session} --token-ids=1 --position={position}"
            flags = [f"--server={proxy.at['grpc']}", "--tls-ca=ca.crt", "--token-file=token"]
            run(*command.split(), *flags, cwd=tmp_path)

    with Release(tmp_path, values, secrets) as release:
        release.start_valkey()
        servers = [release.start_server(ordinal) for ordinal in (0, 1)]
        proxy = release.start_proxy(address)
        wait_for_replicas(proxy, 0, 1)
        append_all(0)
        for ordinal, server in enumerate(servers):
            server.stop()
            append_all(2 * ordinal + 1)
            wait_for_replicas(proxy, 1 - ordinal)
            release.start_server(ordinal)  # At a new address, which only DNS tells.
            wait_for_replicas(proxy, 0, 1)
            append_all(2 * ordinal + 2)


def test_proxies_agree_and_a_stop_moves_only_that_replicas_sessions(tmp_path):
    def routes(proxy):
        """Asks for each session, and sees whose count of unknown sessions rises."""

        def counts():
            pattern = r'rondo_refusals_total\{reason="unknown_session"\} (\d+)'
            texts = {n: get(f"http://{s.at['metrics']}/metrics") for n, s in servers.items()}
            return Counter({n: int(re.search(pattern, text)[1]) for n, text in texts.items()})

        found, before = [], counts()
        for session in range(24):
            command = f"rondo save --model=example-kda --session=user-{session}"
            assert "NOT_FOUND" in attempt(*command.split(), f"--server={proxy.at['grpc']}").stderr
            (ordinal,) = (after := counts()) - before
            found.append(ordinal)
            before = after
        return found

    with Release(tmp_path, {"fleet": FLEET, "replicas": 3}, {"fleet": FLEET_SECRET}) as release:
        release.start_valkey()
        servers = {2: release.start_server(2)}
        early = release.start_proxy()
        wait_for_replicas(early, 2)
        servers |= {ordinal: release.start_server(ordinal) for ordinal in (0, 1)}
        late = release.start_proxy()
        for proxy in early, late:
            wait_for_replicas(proxy, 0, 1, 2)
        before = routes(early)
        assert set(before) == {0, 1, 2}
        assert routes(late) == before

        # A client that reads nothing keeps the replica's ports open for its shutdown grace period.
        draining = servers.pop(1)
        with socket.create_connection(draining.at["grpc"].split(":")) as client:
            client.sendall(
                b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000")
            )
            client.recv(1)
            draining.terminate()
            draining.wait_for(lambda: replicas_with(early, "check_status", "L7RSP") == {1})
        wait_for_replicas(early, 0, 2)
        assert all(old in (1, new) for old, new in zip(before, routes(early), strict=True))


def test_a_gateway_shows_its_certificate_to_a_server_that_asks(tmp_path):
    values = secured(tmp_path, gateway=GATEWAY, identities={}, allowUnauthenticated=False)
    values["tls"] = {"secretName": "tls", "clientCaSecretName": "clients"}
    clients = make_certificate("DNS:gateway")
    secrets = {"tls": make_certificate(f"DNS:rondo.{NAMESPACE}.svc"), "clients": clients}
    with Release(tmp_path, values, secrets | {"gateway": clients | {"api-keys": KEY}}) as release:
        release.start_server()
        gateway = release.start_gateway()
        assert complete(gateway.at["http"], KEY, "hello")["completion_tokens"] == 3
        with pytest.raises(HTTPError, match="401"):
            complete(gateway.at["http"], TOKEN, "hello")


def test_a_gateway_routes_by_prefix_among_replicas_that_come_and_go(tmp_path):
    values = secured(tmp_path, tls={"secretName": "tls"}, fleet=FLEET, replicas=2, gateway=GATEWAY)
    secrets = {"tls": make_certificate(f"DNS:rondo.{NAMESPACE}.svc"), "identities": IDENTITIES}
    secrets |= {"fleet": FLEET_SECRET, "gateway": {"api-keys": KEY, "token": f"{TOKEN}\n"}}

    def await_replicas(count):
        readiness = f"http://{gateway.at['http']}/readiness"
        gateway.wait_for(lambda: json.loads(get(readiness))["healthy_workers"] == count)

    def cached_tokens(question):
        """For each of 16 conversations."""
        usages = (complete(gateway.at["http"], KEY, c * 150 + question) for c in "abcdefghijklmnop")
        return {usage["prompt_tokens_details"]["cached_tokens"] for usage in usages}

    def has_generated(server):
        pattern = r"^rondo_finished_generations_total{.*} [1-9]"
        return re.search(pattern, get(f"http://{server.at['metrics']}/metrics"), re.M)

    with Release(tmp_path, values, secrets) as release:
        release.start_valkey()
        first = release.start_server(0)
        gateway = release.start_gateway()
        second = release.start_server(1)
        await_replicas(2)
        assert [cached_tokens(question) for question in "123"] == [{0}, {128}, {128}]
        assert has_generated(first) and has_generated(second)

        second.stop()
        assert cached_tokens("4") == {0, 128}
        release.start_server(1)  # At a new address, which only DNS tells.
        first.stop()
        gateway.wait_for(lambda: cached_tokens("5"))  # Until every request succeeds again.
