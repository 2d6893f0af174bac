"""What every Python suite shares."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail tests that cannot use a GPU")


@pytest.fixture(scope="session")
def no_gpu(pytestconfig):
    """Call it with the reason. It skips the test, or fails it under --require-gpu."""
    return pytest.fail if pytestconfig.getoption("require_gpu") else pytest.skip
