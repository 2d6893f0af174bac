"""The guide's call from grpcurl, which knows the service only by reflection."""

import json
import re
import shlex

from processes import Process, new_host
from programs import DEPLOY, run, write_checkpoint


def test_the_guides_command_generates(tmp_path):
    [command] = re.findall(r"^grpcurl .*", (DEPLOY.parent / "docs/guide.md").read_text(), re.M)
    write_checkpoint(tmp_path / "model")
    host = new_host()
    flags = f"--listen={host}:50051", f"--metrics-listen={host}:9464", "--no-state-dir"
    with Process("rondo-server", f"--checkpoint={tmp_path}/model", *flags) as server:
        server.await_log("serving gRPC")
        printed = run(*shlex.split(command.replace("127.0.0.1", host)))

    responses = [json.loads(each) for each in re.findall(r"^{.*?^}", printed, re.M | re.S)]
    assert sum(len(response.get("token_ids", [])) for response in responses) == 5
    assert responses[-1]["finish_reason"] == "FINISH_REASON_LENGTH"
