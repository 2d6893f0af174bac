"""Renders the chart, and stands in for a cluster by running its pods' commands on loopback."""

import json
import socket
import struct
import threading
from contextlib import ExitStack
from socketserver import UDPServer

import yaml
from processes import Process, get, new_host
from programs import DEPLOY, attempt, run

CHART = DEPLOY / "chart"
NAMESPACE = "serving"
FLEET = {"enabled": True, "secretName": "fleet", "maxReplicas": 4}
GATEWAY = {"enabled": True, "image": "rondo:gateway", "secretName": "gateway"}
FLEET_SECRET = {"peer-secret": "secret-of-the-replicas\n", "valkey-password": "pass $word\n"}


def as_input(values):
    return json.dumps({"image": "rondo:test", "allowUnauthenticated": True, **values})


def template(values):
    command = ["helm", "template", "rondo", CHART, "--namespace", NAMESPACE, "--values", "-"]
    return attempt(*command, input=as_input(values))


def render(values):
    """Returns the objects by KIND/NAME."""
    result = template(values)
    assert result.returncode == 0, result.stderr
    return {f"{o['kind']}/{o['metadata']['name']}": o for o in yaml.safe_load_all(result.stdout)}


class Dns(UDPServer):
    """Answers queries for the addresses in `records`."""

    def __init__(self):
        super().__init__((new_host(), 0), None)
        self.records = {}
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, request, client):
        query, labels, end = request[0], [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        address = self.records.get(".".join(labels))
        answer = b""
        if address and query[end + 1 : end + 3] == b"\0\1":  # Type A.
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(address)
        flags = 0x8180 if address else 0x8183  # Or no such name.
        header = query[:2] + struct.pack("!5H", flags, 1, bool(answer), 0, 0)
        self.socket.sendto(header + query[12 : end + 5] + answer, client)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Release(ExitStack):
    """Runs a rendered chart's pods as processes, with only their paths and addresses changed.

    Each persistent volume claim is a folder in `folder`, under the claim's name.
    """

    def __init__(self, folder, values, secrets):
        super().__init__()
        self.folder, self.secrets = folder, secrets
        self.objects = render({"device": "cpu", **values})
        self.dns = self.enter_context(Dns())
        self.valkey_address = new_host()

    def start_valkey(self):
        valkey = self._start("StatefulSet/rondo-valkey", self.valkey_address)
        ping = ["valkey-cli", "-h", valkey.address, "ping"]
        valkey.wait_for(lambda: "NOAUTH" in attempt(*ping).stdout)
        return valkey

    def start_server(self, ordinal=0, address=None):
        server = self._start("StatefulSet/rondo", address or new_host())
        service = self.objects["StatefulSet/rondo"]["spec"]["serviceName"]
        assert self.objects[f"Service/{service}"]["spec"]["clusterIP"] == "None"
        name = f"rondo-{ordinal}.{service}.{NAMESPACE}.svc.cluster.local"
        self.dns.records[name] = server.address

        def probe(kind):
            target = f"{server.address}:{server.container[kind]['grpc']['port']}"
            return "rondo", "status", "--quiet", "--server", target

        server.wait_for(lambda: attempt(*probe("startupProbe")).returncode == 0)
        run(*probe("readinessProbe"))
        run(*probe("livenessProbe"))
        return server

    def start_proxy(self, address=None):
        return self._start("Deployment/rondo-proxy", address or new_host())

    def start_gateway(self):
        address, pod = new_host(), self.objects["Deployment/rondo-gateway"]["spec"]["template"]
        self._start("Deployment/rondo-gateway", address, pod["spec"]["initContainers"])
        gateway = self._start("Deployment/rondo-gateway", address)
        for kind in "readinessProbe", "livenessProbe":
            probe = gateway.container[kind]["httpGet"]
            gateway.wait_for(lambda: get(f"http://{gateway.at[probe['port']]}{probe['path']}"))  # noqa: B023
        return gateway

    def _start(self, workload, address, containers=None):
        pod = self.objects[workload]["spec"]["template"]["spec"]
        (container,) = containers or pod["containers"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        changes = {
            "127.0.0.1": address,
            "0.0.0.0": address,
            "$(POD_IP)": address,
            "rondo-valkey": self.valkey_address,
            "parse-resolv-conf": "nameserver test {}:{}".format(*self.dns.server_address),
        }
        files = {}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if "emptyDir" in volume:
                continue
            claim = volume.get("persistentVolumeClaim")
            folder = self.folder / (claim["claimName"] if claim else f"{address}/{mount['name']}")
            folder.mkdir(parents=True, exist_ok=True)
            changes[mount["mountPath"]] = str(folder)
            files |= {folder / name: text for name, text in self._files(volume).items()}

        def change(text):
            for old, new in changes.items():
                text = text.replace(old, new)
            return text

        for path, text in files.items():
            path.write_text(change(text))
        variables = [f"{v['name']}={v['value']}" for v in container.get("env", []) if "value" in v]
        command = map(change, ["env", *variables, *container["command"], *container["args"]])
        daemon = self.enter_context(Process(*command, cwd=self.folder))
        daemon.address, daemon.container = address, container
        # The HOST:PORT of each named port.
        daemon.at = {
            p["name"]: f"{address}:{p['containerPort']}" for p in container.get("ports", [])
        }
        return daemon

    def _files(self, volume):
        if "configMap" in volume:
            return self.objects[f"ConfigMap/{volume['configMap']['name']}"]["data"]
        if not (secret := volume.get("secret")):
            return {}
        files = self.secrets[secret["secretName"]]
        return {i["path"]: files[i["key"]] for i in secret["items"]} if "items" in secret else files
