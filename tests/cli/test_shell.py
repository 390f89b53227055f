import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from pippin import Mismatch, PippinError, Refusal, Refused
from pippin.cli import COMMANDS
from pippin.cli.output import emit
from pippin.package import reader
from tests.package import models

HEAVY = {"coremltools", "numpy", "pydantic", "torch", "transformers"}


def test_help_lists_every_command_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pippin", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert set(COMMANDS) <= set(result.stdout.split())
    assert not HEAVY & set(result.stderr.split())


def test_version(cli):
    assert cli("--version").out == f"pippin {version('pippin')}\n"


def test_bad_usage(cli):
    assert cli("inspect").status == cli("no-such-command").status == 2


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (PippinError("[/red] is \x1b odd"), 2, "Error: [/red] is \\x1b odd\n"),
        (Mismatch("off by 1"), 1, "off by 1"),
        (Refused([Refusal("aten.fft", "no such op")]), 1, "aten.fft: no such op"),
        (PermissionError(13, "Permission denied", "a.npy"), 2, "a.npy: Permission denied."),
        (MemoryError(), 2, "more memory"),
        (KeyboardInterrupt(), 130, ""),
        (KeyError("oops"), 70, "PIPPIN_TRACEBACK=1"),
    ],
)
def test_errors_are_one_message_and_a_status(error, status, message, cli, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(reader, "read_parts", fail)
    monkeypatch.delenv("PIPPIN_TRACEBACK")
    result = cli("inspect", "any")
    assert (result.status, result.out) == (status, "")
    assert message in result.err


def test_a_closed_pipe_is_quiet(tmp_path):
    closed, pipe = os.pipe()
    os.close(closed)
    command = [sys.executable, "-m", "pippin", "inspect", models.written(models.linear(), tmp_path)]
    result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    os.close(pipe)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_stream_is_no_fault(tmp_path, closing):
    command = [sys.executable, "-m", "pippin", "inspect", models.written(models.linear(), tmp_path)]
    result = subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *command], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_json_is_strict_about_numbers_that_are_not_finite(capsys):
    emit({"errors": [float("inf"), float("nan"), 0.5]}, "", as_json=True)
    assert json.loads(capsys.readouterr().out) == {"errors": ["Infinity", "NaN", 0.5]}
