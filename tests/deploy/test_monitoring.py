"""The dashboard and the rules, against a real Prometheus that scrapes a loaded fleet."""

import json
import math
import re
from urllib.parse import urlencode

import pytest
import yaml
from chart import FLEET, FLEET_SECRET, Release
from processes import Process, get, new_host
from programs import DEPLOY, attempt, run

FILES = DEPLOY / "chart/files"
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
RULES = [
    r for g in yaml.safe_load((FILES / "rules.yaml").read_text())["groups"] for r in g["rules"]
]
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}

# States of 128 KiB, and room for few of them, so that the load reaches every tier.
OPERATOR = {"family": "gla", "dtype": "fp32", "key_heads": 2, "value_heads": 2}
CONFIG = {
    "models": [
        {"name": "mixer", "operator": OPERATOR | {"key_dim": 128, "value_dim": 128}},
        {"name": "chat", "language_model": {"checkpoint": "/checkpoints/small"}},
    ],
    "limits": {"state_pool_bytes": 2 << 20, "host_tier_bytes": 1 << 19},
}
VALUES = {
    "config": CONFIG,
    "checkpoints": {"existingClaim": "checkpoints"},
    "fleet": FLEET,
    "monitoring": {"enabled": True},
    "autoscaling": {"enabled": True},
}


class Prometheus(Process):
    """Has the config of the Compose file, with the job and the rules of a release."""

    def __init__(self, release, servers):
        (endpoint,) = release.objects["ServiceMonitor/rondo"]["spec"]["endpoints"]
        self.job = endpoint["relabelings"][0]["replacement"]
        self.objects = release.objects
        self.rules = release.objects["PrometheusRule/rondo"]["spec"]
        self.address = f"{new_host()}:9090"
        self.time = ""  # The moment that queries are about, if not the present.

        config = yaml.safe_load((DEPLOY / "compose/prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["scrape_configs"][0] |= {
            "static_configs": [{"targets": [server.at[endpoint["port"]] for server in servers]}],
            "relabel_configs": [{"target_label": "job", "replacement": self.job}],
        }
        (release.folder / "prometheus.yaml").write_text(json.dumps(config))
        (release.folder / config["rule_files"][0]).write_text(json.dumps(self.rules))
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=tsdb", "--log.level=warn"]
        super().__init__(
            "prometheus", *flags, f"--web.listen-address={self.address}", cwd=release.folder
        )

    def query(self, expression):
        """Fills in the variables as Grafana would."""
        variables = {"job": self.job, "instance": ".*", "model": ".*", "__rate_interval": "5m"}
        expression = re.sub(r"\$(\w+)", lambda match: variables[match[1]], expression)
        parameters = urlencode({"query": expression, "time": self.time})
        answer = get(f"http://{self.address}/api/v1/query?{parameters}")
        return json.loads(answer)["data"]["result"]


def load(first, second):
    def rondo(server, command, how=run):
        return how("rondo", *command.split(), f"--server={server.at['grpc']}")

    rondo(first, "bench --model=mixer --sessions=24 --rate=100 --prefill-tokens=16 --duration=1")
    for server in first, second:  # The second takes the session over.
        rondo(server, "generate --model=chat --session=a --token-ids=1,2,3 --max-tokens=4")
    rondo(second, "append --model=chat --session=a --token-ids=1,2,3,4,5,6,7,8,9")
    assert "NOT_FOUND" in rondo(first, "save --model=chat --session=b", attempt).stderr


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "checkpoints").mkdir()
    run("rondo-random-checkpoint", folder / "checkpoints/small")
    with Release(folder, VALUES, {"fleet": FLEET_SECRET}) as release:
        release.start_valkey()
        servers = [release.start_server(ordinal) for ordinal in (0, 1)]
        prometheus = release.enter_context(Prometheus(release, servers))
        prometheus.wait_for(lambda: len(prometheus.query("up == 1")) == 2)
        load(*servers)
        now = prometheus.query("time()")[1]
        # A scrape that takes longer than its interval leaves a gap in every series. So the tests
        # all ask about one moment, at which both replicas have been scraped and recorded.
        records = [rule["record"] for rule in RULES if "record" in rule]
        ready = ["up == 1", f"timestamp(up) > {now}", *records]
        both = f"count({' and on (instance) '.join(ready)}) == 2"
        [moment] = prometheus.wait_for(lambda: prometheus.query(both))
        prometheus.time = moment["value"][0]
        yield prometheus


@pytest.mark.parametrize("name", QUERIES)
def test_every_panel_has_data(prometheus, name):
    """On the CPU, the series for the GPU's memory exists but is 0."""
    series = prometheus.query(QUERIES[name]["expr"])
    assert any(math.isfinite(float(one["value"][1])) for one in series), series
    legend = set(re.findall(r"{{(\w+)}}", QUERIES[name]["legendFormat"]))
    assert all(legend <= one["metric"].keys() for one in series)


def test_every_variable_has_values(prometheus):
    _, *variables = DASHBOARD["templating"]["list"]
    assert [variable["name"] for variable in variables] == ["job", "instance", "model"]
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus.query(selector)[0]["metric"][label]


def test_every_rule_reads_series_of_its_own_release(prometheus):
    rules = [rule for group in prometheus.rules["groups"] for rule in group["rules"]]
    assert len(rules) == len(RULES)
    for rule in rules:
        selectors = re.findall(r"\b((?:rondo[\w:]+|up)\b(?:{.*?})?)", rule["expr"])
        assert selectors
        for selector in selectors:
            assert f'job="{prometheus.job}"' in selector
            assert prometheus.query(selector), selector


def test_the_autoscaler_reads_recorded_series(prometheus):
    metrics = prometheus.objects["HorizontalPodAutoscaler/rondo"]["spec"]["metrics"]
    assert metrics
    for metric in metrics:
        assert len(prometheus.query(metric["pods"]["metric"]["name"])) == 2


def test_the_rules_pass_their_tests():
    run("promtool", "check", "config", DEPLOY / "compose/prometheus.yaml", "--syntax-only")
    run("promtool", "test", "rules", DEPLOY.parent / "tests/deploy/rules_test.yaml")


@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES if "alert" in rule])
def test_every_alert_has_a_test_and_a_row_in_the_docs(alert):
    assert f'alertname="{alert}"' in (DEPLOY.parent / "tests/deploy/rules_test.yaml").read_text()
    assert f"| `{alert}` |" in (DEPLOY.parent / "docs/operations.md").read_text()
