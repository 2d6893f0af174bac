"""Fails unless the table of folders in docs/architecture.md matches the includes and the build."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOPS = ("server", "client", "safetensors", "kernels", "proto")
# A row need not list these, though they too must be below it.
FOUNDATIONS = {"server/base", "kernels", "proto"}
# It wires the others together, so its row lists none.
PROGRAM = "server"


def layer_of(path: Path) -> str:
    """The server's folders are layers of their own."""
    return "/".join(path.parent.parts[: 2 if path.parts[0] == "server" else 1])


def read_table() -> dict[str, set[str]]:
    """Each folder, from the top, with those that its last column names."""
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.partition("## Layout")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w/]+)` \|.*\|(.*)\|$", section, re.MULTILINE)
    return {
        folder: {
            name if name in TOPS else f"server/{name}" for name in re.findall(r"`(\w+)`", uses)
        }
        for folder, uses in rows
    }


def files(*patterns: str) -> dict[Path, str]:
    paths = (path for top in TOPS for pattern in patterns for path in (ROOT / top).rglob(pattern))
    return {path.relative_to(ROOT): path.read_text() for path in sorted(paths)}


def includes() -> Iterator[tuple[Path, str]]:
    """Each source file, with each layer that it includes."""
    for path, text in files("*.h", "*.cc", "*.cu", "*.cuh").items():
        for header in map(Path, re.findall(r'^#include "(.+)"', text, re.MULTILINE)):
            if header.parts[0] in TOPS:
                yield path, layer_of(header)


def links() -> Iterator[tuple[Path, str]]:
    """Each CMake file, with each layer whose library it names."""
    builds = files("CMakeLists.txt")
    layers = {
        library: layer_of(path)
        for path, text in builds.items()
        for library in re.findall(r"add_library\(\s*(rondo_\w+)", text)
    }
    for path, text in builds.items():
        yield from (
            (path, layers[name]) for name in re.findall(r"rondo_\w+", text) if name in layers
        )


def faults() -> Iterator[str]:
    table = read_table()
    order = list(table)
    yield from (
        f"the table's {name} does not exist" for name in order if not (ROOT / name).is_dir()
    )

    used: defaultdict[str, set[str]] = defaultdict(set)
    for path, other in sorted({*includes(), *links()}):
        layer = layer_of(path)
        used[layer].add(other)
        if layer not in table:
            yield f"{path}: the table has no row for its folder"
        elif other in order[: order.index(layer)]:
            yield f"{path} uses {other}, which is above it"
        elif layer != PROGRAM and other not in {layer, *table[layer], *FOUNDATIONS}:
            yield f"{path} uses {other}, which the table does not list for {layer}"
    for layer, listed in table.items():
        yield from (f"{layer} does not use {other}" for other in sorted(listed - used[layer]))


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
