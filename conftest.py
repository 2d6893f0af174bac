"""What every Python suite shares."""

import os
import sys

import pytest

# The suites start Python hundreds of times, and pip has left their packages uncompiled. Without
# cached bytecode, which some hosts turn off, each start would compile them again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail tests that cannot use a GPU")


@pytest.fixture(scope="session")
def no_gpu(pytestconfig):
    """Call it with the reason. It skips the test, or fails it under --require-gpu."""
    return pytest.fail if pytestconfig.getoption("require_gpu") else pytest.skip
