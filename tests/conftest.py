import sys

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["portable", "coreml"],
        default="portable",
        help="the runtime that runs the packages; coreml needs a Mac",
    )


def pytest_configure(config):
    if config.getoption("--backend") == "coreml" and sys.platform != "darwin":
        raise pytest.UsageError("--backend coreml needs a Mac")


@pytest.fixture(scope="session")
def backend(request):
    return request.config.getoption("--backend")
