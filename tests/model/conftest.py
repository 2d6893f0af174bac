import sys

import pytest
import served


@pytest.fixture(autouse=True)
def servers_use_a_required_gpu(pytestconfig, monkeypatch):
    """Left to choose, a server that cannot use the GPU would pass on the CPU."""
    if pytestconfig.getoption("require_gpu"):
        monkeypatch.setattr(served, "DEVICE", "cuda:0")


@pytest.fixture
def without_gpu_kernels(monkeypatch):
    """If it can import these, transformers calls them even for tensors on the CPU."""
    for package in "fla", "mamba_ssm", "causal_conv1d":
        monkeypatch.setitem(sys.modules, package, None)
