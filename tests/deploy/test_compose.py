"""The Compose file as docker-compose reads it. Without an engine, only its commands run."""

import json
from pathlib import Path

import pytest
import yaml
from processes import Process, new_host
from programs import DEPLOY, complete, run, write_checkpoint

KEY = "key-of-the-compose-test"


def services(*names):
    files = [f"--file={DEPLOY}/compose/{name}.yaml" for name in names]
    return json.loads(run("docker-compose", *files, "config", "--format=json"))["services"]


@pytest.mark.parametrize(("names", "target"), [(["compose"], "cpu"), (["compose", "gpu"], "gpu")])
def test_it_names_a_dockerfile_target_and_publishes_only_on_loopback(names, target):
    found = services(*names)
    assert found.keys() == {"rondo", "prometheus", "grafana"}
    assert {port["host_ip"] for one in found.values() for port in one["ports"]} == {"127.0.0.1"}
    assert "--allow-unauthenticated" in found["rondo"]["command"]
    build = found["rondo"]["build"]
    assert build["target"] == target
    assert f" AS {target}\n" in Path(build["context"], build["dockerfile"]).read_text()


def test_the_gateway_serves_the_servers_checkpoint(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "model")
    (tmp_path / "keys").write_text(KEY)
    monkeypatch.setenv("RONDO_CHECKPOINT", str(tmp_path / "model"))
    monkeypatch.setenv("RONDO_API_KEY_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("RONDO_MODEL_NAME", "chat")
    found, address = services("compose", "gpu", "gateway"), new_host()
    [port] = found["gateway"]["ports"]
    assert (port["host_ip"], found["gateway"]["build"]["target"]) == ("127.0.0.1", "gateway")

    def start(service, *entry_point):
        """With the host's paths for the container's, and an address for the server's name."""
        mounts = {volume["target"]: volume["source"] for volume in found[service]["volumes"]}
        words = [mounts.get(word, word) for word in found[service]["command"]]
        return Process(*entry_point, *(word.replace("rondo:", f"{address}:") for word in words))

    listeners = f"--listen={address}:50051", f"--metrics-listen={address}:9464", "--no-state-dir"
    with (
        start("gateway", "rondo-serve", f"--host={address}") as gateway,
        start("rondo", "rondo-server", *listeners),
    ):
        usage = gateway.wait_for(lambda: complete(f"{address}:{port['target']}", KEY, "hello"))
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 3)
        gateway.stop()


def test_grafana_prometheus_and_the_server_are_wired_together():
    found = services("compose")

    def mounted(service, folder):
        paths = [v["source"] for v in found[service]["volumes"] if v["target"].startswith(folder)]
        (path,) = paths
        return yaml.safe_load(Path(path).read_text())

    (provider,) = mounted("grafana", "/etc/grafana/provisioning/dashboards/")["providers"]
    assert mounted("grafana", provider["options"]["path"])["title"] == "Rondo"
    (source,) = mounted("grafana", "/etc/grafana/provisioning/datasources/")["datasources"]
    assert source["url"] == f"http://prometheus:{found['prometheus']['ports'][0]['target']}"

    config = mounted("prometheus", "/etc/prometheus/prometheus.yml")
    assert mounted("prometheus", f"/etc/prometheus/{config['rule_files'][0]}")["groups"]
    (job,) = config["scrape_configs"]
    host, port = job["static_configs"][0]["targets"][0].split(":")
    assert (job["job_name"], host) == ("rondo", "rondo")
    assert f'"--metrics-listen", "0.0.0.0:{port}"' in (DEPLOY.parent / "Dockerfile").read_text()
