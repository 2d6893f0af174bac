"""Draws the plots of docs/speed.md beside the tables in a folder. Needs matplotlib."""

import csv
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt

RONDO_COLOUR, PEER_COLOUR = "#c8401e", "#7b8794"
DECODE_LAYERS = (
    "kda decode H=32 HV=128",
    "gdn decode H=16 HV=32",
    "ssd decode H=80",
    "gla decode H=4 HV=4",
)


@dataclass
class Result:
    """Times over the floor."""

    rondo: float
    best_peer: float


def read_results(path: Path) -> dict[str, Result]:
    """The cases that have a peer. A case's name ends with its gate, if it has a choice."""
    rondo: dict[str, float] = {}
    peers: dict[str, list[float]] = {}
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    for row in csv.DictReader(lines, delimiter="\t"):
        name, *variant = row["peer"].split()
        case = f"{row['case']} {variant[0]}" if "gate" in variant else row["case"]
        if name == "rondo":
            rondo[case] = float(row["over_floor"])
        else:
            peers.setdefault(case, []).append(float(row["over_floor"]))
    return {case: Result(rondo[case], min(times)) for case, times in peers.items()}


def plot_decode(results: dict[str, Result], path: Path) -> None:
    figure, panels = plt.subplots(1, 4, figsize=(12, 3.2), sharey=True, layout="constrained")
    for panel, layer in zip(panels, DECODE_LAYERS, strict=True):
        prefix = f"{layer} N="
        rows = {int(c.removeprefix(prefix)): r for c, r in results.items() if c.startswith(prefix)}
        sessions = list(rows)
        panel.plot(sessions, [r.best_peer for r in rows.values()], "o-", color=PEER_COLOUR)
        panel.plot(sessions, [r.rondo for r in rows.values()], "o-", color=RONDO_COLOUR)
        panel.axhline(1, color="black", linewidth=0.7)
        panel.set(title=layer, xlabel="Sessions", xscale="log", ylim=(0, 3))
        panel.set_xticks(sessions, map(str, sessions))
        panel.minorticks_off()
    panels[0].set_ylabel("Time over the floor")
    panels[0].legend(["Best peer", "Rondo"])
    figure.savefig(path)


def plot_prefill(results: dict[str, Result], path: Path) -> None:
    rows = {c.replace(" prefill", ""): r for c, r in results.items() if " prefill " in c}
    figure, panel = plt.subplots(figsize=(9, 9), layout="constrained")
    panel.barh(list(rows), [r.best_peer for r in rows.values()], color=PEER_COLOUR)
    panel.barh(list(rows), [r.rondo for r in rows.values()], color=RONDO_COLOUR, height=0.5)
    panel.legend(["Best peer", "Rondo"])
    panel.axvline(1, color="black", linewidth=0.7)
    panel.set(xlabel="Time over the floor", ylim=(len(rows) - 0.3, -0.7))
    figure.savefig(path)


def plot_wire(table: Path, path: Path) -> None:
    rows = list(csv.DictReader(table.read_text().splitlines(), delimiter="\t"))
    figure, panel = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for server, colour in (("echo", PEER_COLOUR), ("rondo", RONDO_COLOUR)):
        curve = [row for row in rows if row["case"] == "curve" and row["server"] == server]
        rates = [float(row["tokens_per_s"]) / 1e3 for row in curve]
        for quantile, style in (("p50", "o-"), ("p99", "o--")):
            times = [float(row[f"{quantile}_ms"]) for row in curve]
            panel.plot(rates, times, style, color=colour, label=f"{server.title()}, {quantile}")
    panel.set(xlabel="Thousands of tokens a second", ylabel="Latency, ms", ylim=(0, None))
    panel.legend()
    figure.savefig(path)


def plot_models(table: Path, path: Path) -> None:
    """Each point is a number of sessions, with 1,024 tokens of context."""
    curves: dict[str, dict[str, dict[int, float]]] = {}
    lines = [line for line in table.read_text().splitlines() if not line.startswith("#")]
    for row in csv.DictReader(lines, delimiter="\t"):
        found = re.fullmatch(r"(\S+) decode (\d+)x1024", row["case"])
        peer = "vLLM" if row["peer"].startswith("vllm") else row["peer"].title()
        if found and peer in ("Rondo", "vLLM"):
            curves.setdefault(found[1], {}).setdefault(peer, {})[int(found[2])] = float(row["ms"])
    curves = {shape: peers for shape, peers in curves.items() if "vLLM" in peers}
    figure, panels = plt.subplots(
        1, len(curves), figsize=(3 * len(curves), 3.2), layout="constrained"
    )
    for panel, (shape, peers) in zip(panels, curves.items(), strict=True):
        for peer, colour in (("vLLM", PEER_COLOUR), ("Rondo", RONDO_COLOUR)):
            points = sorted(peers[peer].items())
            rates = [sessions / ms for sessions, ms in points]
            panel.plot(rates, [ms for _, ms in points], "o-", color=colour, label=peer)
        panel.set(title=shape, xlabel="Thousands of tokens a second", ylim=(0, None))
    panels[0].set_ylabel("Time between tokens, ms")
    panels[0].legend()
    figure.savefig(path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    plot_decode(read_results(folder / "h100.tsv"), folder / "decode.png")
    plot_prefill(read_results(folder / "h100.tsv"), folder / "prefill.png")
    plot_models(folder / "h100-models.tsv", folder / "models.png")
    plot_wire(folder / "h100-wire.tsv", folder / "wire.png")
