import json
import os
import sys
from dataclasses import dataclass

import pytest

from pippin.cli import main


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
    os.environ["PIPPIN_BACKEND"] = config.getoption("--backend")


# Findings that no form or choice of units avoids. docs/checking.md gives the reasons.
UNAVOIDABLE = {"W-TIES", "H-DATADEP", "H-MF-RANGE", "W-GROUPCONV"}


@pytest.fixture(scope="session", autouse=True)
def no_known_faults():
    """Holds every package that a test converts to the rules, under the units that it recommends."""
    from pippin.checker.rules import RULES
    from pippin.conversion.report import Report

    report_of = Report.of

    def checked(models, path, *rest, **results):
        # `compress` has no verification, and keeps the forms of the package that it is given.
        if "verification" in results and path.suffix != ".pte":
            faults = [
                str(each)
                for each in results["findings"]
                if RULES[each.rule].section in ("hard", "wrong") and each.rule not in UNAVOIDABLE
            ]
            if faults:
                pytest.fail("\n".join(faults))
        return report_of(models, path, *rest, **results)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Report, "of", checked)
        yield


@pytest.fixture(scope="session")
def backend(request):
    return request.config.getoption("--backend")


@pytest.fixture
def a_mac(monkeypatch):
    """Makes this machine a Mac, with a stand-in for Core ML."""
    from tests.support.core_ml import installed

    machine = installed(monkeypatch)
    yield machine
    machine.go_idle()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the `pippin` command in this process."""
    monkeypatch.setenv("PIPPIN_TRACEBACK", "1")

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def a_hub(tmp_path, monkeypatch):
    """Makes a folder the Hugging Face Hub, with an empty cache."""
    from tests.support.hub import serving

    with serving(tmp_path, monkeypatch) as server:
        yield server
