"""Times Rondo's kernels and the public kernels that do the same job, in one run on one GPU.

Needs PyTorch, Triton, and the `fla` and `mamba_ssm` packages. docs/speed.md has the method.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from peers import GROUPS, Call, Case

ROTATION_BYTES = 400 << 20
WARM_UPS, REPLAYS = 3, 12


def microseconds(calls: list[Call]) -> float:
    """The median time of one call, when all of them are replayed as a CUDA graph."""
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times: list[float] = []
    for _ in range(WARM_UPS + REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times[WARM_UPS:])


def copy_bytes_per_microsecond() -> float:
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    return float(2 * source.nbytes / microseconds([lambda: torch.neg(source, out=target)]))


def time_case(case: Case, copy_rate: float) -> None:
    copies = min(200, ROTATION_BYTES // case.least_bytes + 1)
    took = microseconds([case.make() for _ in range(copies)])
    floor = case.least_bytes / copy_rate
    print(f"{case.name}\t{case.peer}\t{took:.1f}\t{floor:.1f}\t{took / floor:.2f}", flush=True)
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"all by default: {', '.join(GROUPS)}")
    parser.add_argument("--rondo-bench", type=Path, default=Path("build/bin/rondo-bench"))
    parser.add_argument("--filter", default="", help="only cases whose name contains this")
    parser.add_argument(
        "--compile-only",
        action="store_true",
        help="fill Triton's cache and time nothing, so that several groups can run at once",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown groups: {', '.join(sorted(unknown))}")
    cases = {
        group: [case for case in GROUPS[group]() if arguments.filter in case.name]
        for group in arguments.groups or GROUPS
    }

    if arguments.compile_only:
        for group_cases in cases.values():
            for case in group_cases:
                case.make()()
                torch.cuda.empty_cache()
        return

    copy_rate = copy_bytes_per_microsecond()
    print(f"# {torch.cuda.get_device_name()}, copy {copy_rate / 1e6:.2f} TB/s")
    print("case\tpeer\tus\tfloor_us\tover_floor", flush=True)
    for group, group_cases in cases.items():
        command = [arguments.rondo_bench, group, "--copy-rate", str(copy_rate / 1e6)]
        if subprocess.run([*command, "--filter", arguments.filter], check=False).returncode != 0:
            sys.exit(f"rondo-bench failed in {group}")
        for case in group_cases:
            time_case(case, copy_rate)


if __name__ == "__main__":
    with torch.no_grad():
        main()
