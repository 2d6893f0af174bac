"""perf_analyzer, with the input files that docs/triton.md offers."""

import itertools
import os
import re
import shlex
import subprocess
from contextlib import closing

import pytest
from processes import PATIENCE_SECONDS
from sequences import Sequence, Unary, refused
from servers import serve
from vectors import ROOT

KDA = ["-m", "example-kda", "--input-data", ROOT / "docs/triton/example-kda.json"]
IDS = ["-m", "lm", "--input-data", ROOT / "docs/triton/token-ids.json"]
FIRST_IDS = itertools.count(1000, 1000)


def analyze(address, *flags):
    command = [*shlex.split(os.environ["PERF_ANALYZER"]), "-i", "grpc", "-u", address, *flags]
    command += ["--concurrency-range", "2", "--sequence-length", "8", "--request-count", "100"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    return run.returncode, run.stdout + run.stderr


@pytest.fixture(scope="module")
def examples():
    with serve("--shared-memory") as address:
        yield address


@pytest.mark.parametrize(
    "flags",
    [
        [*KDA, "--sync"],
        [*KDA, "--streaming"],
        [*KDA, "--streaming", "--shared-memory", "system"],
        [*IDS, "--streaming"],
    ],
    ids=["unary", "streaming", "shared", "language"],
)
def test_it_drives_sequences(address, examples, flags):
    model = flags[1]
    address = address if model == "lm" else examples
    first_id = next(FIRST_IDS)
    status, log = analyze(address, *flags, "--sequence-id-range", str(first_id))
    assert status == 0 and "error" not in log.lower(), log
    assert int(re.search(r"Request count: (\d+)", log)[1]) >= 100, log
    assert int(re.search(r"Sequence count: (\d+)", log)[1]) >= 10, log
    with closing(Unary(address)) as caller, refused("REASON_SESSION_CLOSED"):
        Sequence(caller, model, first_id).position()


def test_it_reports_a_refusal(address):
    status, log = analyze(address, "-m", "lm", "--shape", "token_ids:8", "--streaming")
    assert status != 0 and "REASON_BAD_VALUE" in log, log
