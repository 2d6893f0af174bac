import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
from servers import serve
from vectors import ROOT

import rondo
from rondo.v1 import rondo_pb2


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_tests_use_the_installed_wheel():
    package = Path(rondo.__file__).parent
    assert package.is_relative_to(sys.prefix)
    assert (package / "py.typed").exists()


def test_requires_the_protobuf_that_its_generated_code_does():
    version = re.search(r"Protobuf Python Version: (\S+)", Path(rondo_pb2.__file__).read_text())[1]
    assert f"protobuf>={version}" in requires("rondo-client")


@pytest.mark.parametrize("name", ["Client", "Generation", "Pipeline", "Session", "SharedBatch"])
def test_a_plain_class_has_all_that_its_asyncio_class_has(name):
    plain, other = getattr(rondo, name), getattr(rondo, f"Async{name}")
    assert [each for each in dir(other) if each[0] != "_" and not hasattr(plain, each)] == []


def test_works_beside_tritonclient():
    run(sys.executable, "-c", "import rondo, tritonclient.grpc")


def test_works_beside_stubs_generated_from_the_protos(tmp_path, address):
    plugin = f"--plugin=protoc-gen-grpc_python={shutil.which('grpc_python_plugin')}"
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    run("protoc", f"--proto_path={ROOT / 'proto'}", plugin, *outputs, "rondo/v1/rondo.proto")
    program = f"""
import grpc, rondo
from rondo.v1 import rondo_pb2, rondo_pb2_grpc
channel = grpc.insecure_channel({address!r}, [("grpc.enable_http_proxy", 0)])
models = rondo_pb2_grpc.RondoServiceStub(channel).ListModels(rondo_pb2.ListModelsRequest()).models
print(len(models) == len(rondo.Client({address!r}).info().models))
"""
    assert run(sys.executable, "-c", program, cwd=tmp_path) == "True\n"


def test_the_readmes_example_runs_without_importing_torch(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert len(example.splitlines()) < 10
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    with serve() as address:
        printed = run(
            sys.executable, "-c", example.replace("127.0.0.1:50051", address), cwd=tmp_path
        )
    assert printed == "100 100\n101 1\n102 1\n"


def test_installs_from_a_git_url(tmp_path, address):
    repository, site = tmp_path / "repository", tmp_path / "site"
    for folder in ("client/python", "proto"):
        shutil.copytree(ROOT / folder, repository / folder)
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "Add the package")
    assert "_pb2" not in run(*git, "ls-files")

    url = f"git+{repository.as_uri()}#subdirectory=client/python"
    pip = ["python", "-m", "pip", "--python", sys.executable]
    run(*pip, "install", "--quiet", "--no-deps", "--target", site, url)
    program = f"import rondo; print(rondo.__file__, rondo.Client({address!r}).open('kda').position)"
    printed = run(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": str(site)})
    assert printed == f"{site}/rondo/__init__.py 0\n"
