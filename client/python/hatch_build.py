"""Generates `rondo.v1.rondo_pb2` and `rondo.errors` from the wire contract, as a wheel is built."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateFromContract(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        protos = Path(self.root).parents[1] / "proto"
        contract = protos / "rondo/v1/rondo.proto"
        out = Path(self.root) / "src"
        flags = [f"--proto_path={protos}", f"--python_out={out}", f"--pyi_out={out}"]
        if protoc.main(["protoc", *flags, str(contract)]) != 0:
            raise RuntimeError(f"cannot compile {contract}: build from a whole checkout of Rondo")
        errors = subprocess.check_output([sys.executable, protos / "tools/reasons.py", "python"])
        (out / "rondo/errors.py").write_bytes(errors)
        generated = (out / "rondo/v1/rondo_pb2.py").read_text()
        [lowest] = re.findall(r"Protobuf Python Version: (\S+)", generated)
        build_data["dependencies"].append(f"protobuf>={lowest}")
