"""Runs replicas on loopback, with the Valkey and the HAProxy that are on PATH."""

import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from processes import Process, reserved_address, scrape, wait_for
from servers import ServerProcess, program, write_config

import rondo

HAPROXY_CONFIG = Path(__file__).parents[2] / "deploy/chart/files/haproxy.cfg"
SHAPE = {"key_heads": 1, "value_heads": 2, "key_dim": 16, "value_dim": 16}
MODEL = {"name": "op", "operator": {"family": "gdn", "gate": "log", "dtype": "fp32", **SHAPE}}


def tokens(model, seed, count=1):
    """Random inputs, within the model's bounds, that depend only on the seed."""
    random = np.random.default_rng(seed)
    return {
        info.name: random.uniform(
            max(-0.25, info.min if info.min is not None else -1),
            min(0.25, info.max if info.max is not None else 1),
            (count, *info.shape),
        ).astype(np.float32)
        for info in model.inputs
    }


class Replica(ServerProcess):
    def pause(self):
        self.send_signal(signal.SIGSTOP)
        # Its threads go on answering until the signal has reached them all.
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def claims(self, result):
        return self.metric(f'rondo_fleet_claims_total{{result="{result}"}}')


class Fleet:
    """Ends every process that it started when its `with` block does."""

    PASSWORD = "valkey-password"

    def __init__(self, folder):
        self.folder = folder
        self.state = folder / "state"
        self._cleanup = ExitStack()
        self.valkey_port = self._reserve_port()
        self._backends = []
        self.configure([MODEL])
        (folder / "secret").write_text("0123456789abcdef0123\n")
        (folder / "password").write_text(self.PASSWORD + "\n")
        self.start_valkey()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _reserve_port(self):
        return int(self._cleanup.enter_context(reserved_address()).rpartition(":")[2])

    def _run(self, kind, command, **environment):
        return self._cleanup.enter_context(kind(*command, env=os.environ | environment))

    def configure(self, models, **limits):
        limits = {"state_pool_bytes": 8 << 20, "staging_bytes": 128 << 20} | limits
        limits.setdefault("save_interval_seconds", 0)  # The tests decide what a kill finds saved.
        write_config(self.folder, models, **limits)

    def start_valkey(self):
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", self.valkey_port]
        command += ["--dir", self.folder, "--save", "", "--requirepass", self.PASSWORD]
        self.valkey = self._run(Process, command)
        self.valkey.await_log("Ready to accept connections")

    def ask_valkey(self, *words):
        command = ["valkey-cli", "-h", "127.0.0.1", "-p", str(self.valkey_port), *words]
        environment = os.environ | {"REDISCLI_AUTH": self.PASSWORD}
        return subprocess.check_output(command, env=environment, text=True).split()

    def start_proxy(self, replicas):
        """HAProxy, with the chart's own config and room for so many replicas."""
        self._backends = [(self._reserve_port(), self._reserve_port()) for _ in range(replicas)]
        config = self.folder / "haproxy.cfg"
        lines = [
            f"  server r{backend} 127.0.0.1:{port} port {health}\n"
            for backend, (port, health) in enumerate(self._backends)
        ]
        config.write_text(HAPROXY_CONFIG.read_text() + "".join(lines))
        self.address, self._stats_port = f"127.0.0.1:{self._reserve_port()}", self._reserve_port()
        proxy = self._run(
            Process,
            ["haproxy", "-db", "-f", config],
            RONDO_LISTEN=self.address,
            RONDO_STATS_LISTEN=f"127.0.0.1:{self._stats_port}",
        )
        proxy.await_log("has no server available")

    def await_route(self, backend, up=True):
        series = f'haproxy_server_status{{proxy="replicas",server="r{backend}",state="UP"}}'
        wait_for(lambda: scrape(f"127.0.0.1:{self._stats_port}")[series] == up)

    def launch(self, backend=None, **flags):
        """Starts a replica. A flag that is None is left out."""
        port, health = (0, 0) if backend is None else self._backends[backend]
        flags = {
            "config": self.folder / "config.json",
            "device": "cpu",
            "listen": f"127.0.0.1:{port}",
            "health_listen": f"127.0.0.1:{health}",
            "metrics_listen": "127.0.0.1:0",
            "state_dir": self.state,
            "valkey": f"127.0.0.1:{self.valkey_port}",
            "valkey_password_file": self.folder / "password",
            "peer_listen": "127.0.0.1:0",
            "peer_secret": self.folder / "secret",
        } | flags
        given = [f"--{k.replace('_', '-')}={v}" for k, v in flags.items() if v is not None]
        return self._run(Replica, [program("rondo-server"), *given])

    def launch_alone(self, **flags):
        no_fleet = dict.fromkeys(["valkey", "valkey_password_file", "peer_listen", "peer_secret"])
        return self.launch(**no_fleet | flags)

    def add(self, backend=None, **flags):
        replica = self.launch(backend, **flags).ready()
        if backend is not None:
            self.await_route(backend)
        return replica

    def client(self, server, token=None, **policy):
        credentials = rondo.Credentials(token=token)
        client = rondo.Client(server.address, rondo.RetryPolicy(**policy), credentials=credentials)
        return self._cleanup.enter_context(client)
