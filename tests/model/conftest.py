import sys

import pytest


@pytest.fixture
def without_gpu_kernels(monkeypatch):
    """If it can import these, transformers calls them even for tensors on the CPU."""
    for package in "fla", "mamba_ssm", "causal_conv1d":
        monkeypatch.setitem(sys.modules, package, None)
