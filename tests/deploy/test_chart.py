"""The chart's values, and its objects as a real API server judges them."""

import json
import ssl
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest
from chart import CHART, FLEET, GATEWAY, NAMESPACE, as_input, render, template
from processes import Process, new_host
from programs import make_certificate, run

SECURED = {
    "config": {"models": [{"name": "chat", "language_model": {"checkpoint": "/checkpoints/a"}}]},
    "checkpoints": {"existingClaim": "checkpoints"},
    "tls": {"secretName": "tls"},
    "identities": {"secretName": "identities"},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"accelerator": "h100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
}
RELEASES = {
    "plain": {},
    "mutual": SECURED | {"tls": {"secretName": "tls", "clientCaSecretName": "clients"}},
    "fixed": {"fleet": FLEET, "replicas": 3, "device": "cpu", "state": {"existingClaim": "1"}},
    "scaled": SECURED | {"fleet": FLEET, "replicas": 2, "autoscaling": {"enabled": True}},
    "gateway": SECURED | {"fleet": FLEET, "replicas": 2, "gateway": GATEWAY},
}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": ""}, "/image"),
        ({"replica": 2}, "'replica' not allowed"),
        ({"device": "auto"}, "/device"),
        ({"replicas": -1}, "/replicas"),
        ({"tls": {"secret": "tls"}}, "'secret' not allowed"),
        ({"tls": {"secretName": "My TLS"}}, "/tls/secretName"),
        ({"state": {"size": "200GB"}}, "/state/size"),
        ({"config": {"limits": {"lanes": 2}}}, "'models' required"),
        ({"config": SECURED["config"] | {"limits": {"staging_bytes": "1Gi"}}}, "staging_bytes"),
        ({"terminationGracePeriodSeconds": 5}, "/terminationGracePeriodSeconds"),
        ({"autoscaling": {"stateOccupancy": 70}}, "/autoscaling/stateOccupancy"),
        ({"fleet": {"enabled": "false"}}, "/fleet/enabled"),
        ({"allowUnauthenticated": False}, "nothing authenticates"),
        ({"replicas": 2}, "needs fleet.enabled"),
        ({"autoscaling": {"enabled": True}}, "needs fleet.enabled"),
        ({"fleet": {"enabled": True}}, "needs fleet.secretName"),
        ({"fleet": FLEET, "replicas": 5}, "above fleet.maxReplicas"),
        ({"fleet": FLEET, "autoscaling": {"enabled": True}}, "needs monitoring.enabled"),
        (SECURED | {"gateway": {"enabled": True}}, "needs gateway.image"),
        ({"gateway": GATEWAY}, "a language_model in config.models"),
        ({"tls": {"clientCaSecretName": "clients"}}, "needs tls.secretName"),
        (RELEASES["mutual"] | {"fleet": FLEET}, "does not pass a fleet's proxy"),
    ],
)
def test_bad_values_are_refused(values, complaint):
    result = template(values)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_one_replica_has_one_gpu_and_neither_proxy_nor_valkey():
    objects = render({"resources": {"limits": {"memory": "32Gi", "nvidia.com/gpu": 2}}})
    assert objects.keys() == {
        "StatefulSet/rondo",
        "Service/rondo",
        "Service/rondo-server",
        "PersistentVolumeClaim/rondo-state",
        "PodDisruptionBudget/rondo",
    }
    (container,) = objects["StatefulSet/rondo"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"memory": "32Gi", "nvidia.com/gpu": 1}
    assert {"--device=cuda:0", "--allow-unauthenticated"} <= set(container["args"])


def test_a_frozen_server_is_killed_within_two_minutes():
    pod = render({})["StatefulSet/rondo"]["spec"]["template"]["spec"]
    probe = pod["containers"][0]["livenessProbe"]
    grace = (pod | probe)["terminationGracePeriodSeconds"]
    assert probe["periodSeconds"] * probe["failureThreshold"] + grace <= 120


@pytest.mark.parametrize(
    ("release", "front"),
    [("plain", "rondo"), ("scaled", "rondo-proxy"), ("gateway", "rondo-proxy")],
)
def test_selectors_find_the_right_pods_and_ports(release, front):
    objects = render(RELEASES[release])
    pods = {
        key.split("/")[1]: o["spec"]["template"]
        for key, o in objects.items()
        if "template" in o.get("spec", {})
    }

    def select(labels, candidates):
        (name,) = (
            n for n, c in candidates.items() if labels.items() <= c["metadata"]["labels"].items()
        )
        return name

    behind = {"rondo": front, "rondo-server": "rondo"}
    for key, item in objects.items():
        kind, name = key.split("/")
        spec = item.get("spec")
        if kind == "Service":
            pod = select(spec["selector"], pods)
            assert pod == behind.get(name, name)
            ports = {port["name"] for port in pods[pod]["spec"]["containers"][0]["ports"]}
            assert {port["targetPort"] for port in spec["ports"]} <= ports
        elif kind in ("PodDisruptionBudget", "NetworkPolicy"):
            assert (
                select(spec.get("selector", spec.get("podSelector"))["matchLabels"], pods) == name
            )
        elif kind == "ServiceMonitor":
            services = {key: o for key, o in objects.items() if key.startswith("Service/")}
            service = services[select(spec["selector"]["matchLabels"], services)]
            assert spec["endpoints"][0]["port"] in {p["name"] for p in service["spec"]["ports"]}


class Cluster:
    """An API server with no controllers and no nodes, so that no pod runs."""

    def __init__(self, folder, address):
        self.url = f"https://{address}:6443"
        self.folder = folder
        context = ssl.create_default_context(cafile=folder / "ca.crt")
        self.opener = build_opener(ProxyHandler({}), HTTPSHandler(context=context))

    def call(self, path, body=None):
        headers = {"Authorization": "Bearer admin", "Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        with self.opener.open(Request(self.url + path, data, headers), timeout=30) as response:
            return response.read()

    def list(self, kind, group="/apis/apps/v1"):
        return json.loads(self.call(f"{group}/namespaces/{NAMESPACE}/{kind}"))["items"]

    def admit(self, pod):
        pod["metadata"]["name"] = "pod"
        self.call(f"/api/v1/namespaces/{NAMESPACE}/pods?dryRun=All", pod)

    def helm(self, *arguments, **options):
        flags = [f"--kube-apiserver={self.url}", f"--kube-ca-file={self.folder}/ca.crt"]
        flags += ["--kube-token=admin", "--kubeconfig=/dev/null", f"--namespace={NAMESPACE}"]
        return run("helm", *flags, *arguments, **options)

    def define(self, kind):
        """Stands in for one of the Prometheus Operator's kinds, and takes any fields."""
        group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        return lambda: plural.encode() in self.call(f"/apis/{group}/v1")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("cluster"), new_host()
    files = make_certificate(f"IP:{address}") | {"tokens": "admin,admin,1,system:masters"}
    for name, text in files.items():
        (folder / name).write_text(text)
    clients, peers = f"http://{address}:2379", f"http://{address}:2380"
    etcd = f"""etcd --listen-client-urls={clients} --advertise-client-urls={clients}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
        --initial-cluster=default={peers}"""
    api = f"""kube-apiserver --etcd-servers={clients} --bind-address={address}
        --advertise-address={address} --endpoint-reconciler-type=none
        --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens
        --service-account-issuer=test --service-account-key-file=tls.crt
        --service-account-signing-key-file=tls.key --disable-admission-plugins=ServiceAccount
        --service-cluster-ip-range=10.0.0.0/24"""
    with Process(*etcd.split(), cwd=folder), Process(*api.split(), cwd=folder) as server:
        cluster = Cluster(folder, address)
        server.wait_for(lambda: cluster.call("/readyz"))
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.call("/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        for kind in "ServiceMonitor", "PrometheusRule":
            server.wait_for(cluster.define(kind))
        yield cluster


def install(cluster, release, values):
    """Returns the templates of the release's pods, by name."""
    cluster.helm("upgrade", "--install", release, CHART, "--values=-", input=as_input(values))
    workloads = cluster.list("statefulsets") + cluster.list("deployments")
    pods = {w["metadata"]["name"]: w["spec"]["template"] for w in workloads}
    return {name: pod for name, pod in pods.items() if name.startswith(release)}


@pytest.mark.parametrize("release", RELEASES)
def test_a_restricted_namespace_admits_every_pod(cluster, release):
    values = RELEASES[release]
    run("helm", "lint", "--strict", CHART, "--values=-", input=as_input(values))
    pods = install(cluster, release, values)
    assert len(pods) == 1 + 2 * ("fleet" in values) + ("gateway" in values)
    for pod in pods.values():
        cluster.admit(pod)

    del pod["spec"]["securityContext"]["seccompProfile"]
    with pytest.raises(HTTPError) as refusal:
        cluster.admit(pod)
    assert b"violates PodSecurity" in refusal.value.read()


def test_an_upgrade_restarts_only_what_changed_and_the_state_outlives_the_release(cluster):
    def upgrade(before, values):
        after = install(cluster, "kept", values)
        return after, {name for name in after if after[name] != before.get(name)}

    values = SECURED | {"fleet": FLEET, "replicas": 2}
    pods, _ = upgrade({}, values)
    pods, changed = upgrade(pods, values | {"replicas": 4})
    assert not changed
    pods, changed = upgrade(pods, values | {"config": values["config"] | {"limits": {"lanes": 2}}})
    assert changed == {"kept-rondo"}

    cluster.helm("uninstall", "kept")
    claims = [claim["metadata"] for claim in cluster.list("persistentvolumeclaims", "/api/v1")]
    (claim,) = (claim for claim in claims if claim["name"] == "kept-rondo-state")
    assert "deletionTimestamp" not in claim
