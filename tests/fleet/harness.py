"""Runs Valkey, HAProxy and replicas on loopback, with the programs that are on PATH."""

import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import rondo

HAPROXY_CONFIG = Path(__file__).parents[2] / "deploy/chart/files/haproxy.cfg"
SHAPE = {"key_heads": 1, "value_heads": 2, "key_dim": 16, "value_dim": 16}
MODEL = {"name": "op", "operator": {"family": "gdn", "gate": "log", "dtype": "fp32", **SHAPE}}
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, patience=60):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false: {condition}"
        time.sleep(0.02)
    return value


def scrape(port):
    with _http.open(f"http://127.0.0.1:{port}/metrics") as page:
        lines = page.read().decode().splitlines()
    return {k: float(v) for k, v in (line.rsplit(" ", 1) for line in lines if line[:1].isalpha())}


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


class Process:
    def __init__(self, log, command, **environment):
        self._log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=os.environ | environment
            )

    @property
    def log(self):
        return self._log.read_text()

    def await_log(self, pattern):
        def found():
            exited = self._process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not exited, f"it has stopped:\n{self.log}"
            return match

        return wait_for(found)

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def wait(self):
        return self._process.wait(60)

    def stop(self):
        self._process.terminate()
        assert self.wait() == 0, self.log

    def kill(self):
        self._process.kill()
        self._process.wait()


class Replica(Process):
    def ready(self):
        serving = self.await_log(r"serving gRPC on ([^,]+), metrics on 127.0.0.1:(\d+)")
        self.address, self._metrics_port = serving.groups()
        return self

    def metric(self, name):
        return scrape(self._metrics_port)[name]

    def claims(self, result):
        return self.metric(f'rondo_fleet_claims_total{{result="{result}"}}')


class Fleet:
    """Ends every process that it started when its `with` block does."""

    PASSWORD = "valkey-password"

    def __init__(self, folder):
        self.folder = folder
        self.state = folder / "state"
        self._cleanup = ExitStack()
        self._started = 0
        self.valkey_port = self._reserve_port()
        self._seats = []
        self.configure([MODEL])
        (folder / "secret").write_text("0123456789abcdef0123\n")
        (folder / "password").write_text(self.PASSWORD + "\n")
        self.start_valkey()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _reserve_port(self):
        """While a socket is bound but not listening, the kernel gives its port to nobody else."""
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def _run(self, kind, command, **environment):
        self._started += 1
        process = kind(self.folder / f"{self._started}-{command[0]}.log", command, **environment)
        self._cleanup.callback(process.kill)
        return process

    def configure(self, models, **limits):
        limits = {"state_pool_bytes": 8 << 20, "staging_bytes": 128 << 20} | limits
        limits.setdefault("save_interval_seconds", 0)  # The tests decide what a kill finds saved.
        (self.folder / "config.json").write_text(json.dumps({"models": models, "limits": limits}))

    def start_valkey(self):
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", self.valkey_port]
        command += ["--dir", self.folder, "--save", "", "--requirepass", self.PASSWORD]
        self.valkey = self._run(Process, command)
        self.valkey.await_log("Ready to accept connections")

    def ask_valkey(self, *words):
        command = ["valkey-cli", "-h", "127.0.0.1", "-p", str(self.valkey_port), *words]
        environment = os.environ | {"REDISCLI_AUTH": self.PASSWORD}
        return subprocess.check_output(command, env=environment, text=True).split()

    def start_proxy(self, seats):
        """HAProxy, with the chart's own config and room for so many replicas."""
        self._seats = [(self._reserve_port(), self._reserve_port()) for _ in range(seats)]
        config = self.folder / "haproxy.cfg"
        lines = [
            f"  server r{seat} 127.0.0.1:{port} port {health}\n"
            for seat, (port, health) in enumerate(self._seats)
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

    def await_route(self, seat, up=True):
        series = f'haproxy_server_status{{proxy="replicas",server="r{seat}",state="UP"}}'
        wait_for(lambda: scrape(self._stats_port)[series] == up)

    def launch(self, seat=None, **flags):
        """Starts a replica. A flag that is None is left out."""
        port, health = (0, 0) if seat is None else self._seats[seat]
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
        return self._run(Replica, ["rondo-server", *given])

    def launch_alone(self, **flags):
        no_fleet = dict.fromkeys(["valkey", "valkey_password_file", "peer_listen", "peer_secret"])
        return self.launch(**no_fleet | flags)

    def add(self, seat=None, **flags):
        replica = self.launch(seat, **flags).ready()
        if seat is not None:
            self.await_route(seat)
        return replica

    def client(self, server, token=None, **policy):
        credentials = rondo.Credentials(token=token)
        client = rondo.Client(server.address, rondo.RetryPolicy(**policy), credentials=credentials)
        return self._cleanup.enter_context(client)
