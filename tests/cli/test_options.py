"""Each option of `convert` is declared once, and reaches Python and the command."""

import inspect

import pytest
import typer

import pippin
from pippin.cli import build_app, main
from pippin.options import OPTIONS


def test_every_option_is_in_the_signature_the_help_and_the_command():
    parameters = inspect.signature(pippin.convert).parameters
    flags = {each.name for each in typer.main.get_command(build_app()).commands["convert"].params}
    for name, option in OPTIONS.items():
        assert parameters[name].default == option.default
        assert f"\n    {name}: " in pippin.convert.__doc__
        assert (name in flags) == (option.metadata["flag"] is not None)


def test_flags_arrive_as_python_takes_them(monkeypatch):
    given = {}
    monkeypatch.setattr("pippin.conversion.convert", lambda source, **rest: given.update(rest))
    flags = "--sizes n=1,2 --sizes m=3 --no-verify --fallback --allow-pickle --compress int4"
    with pytest.raises(SystemExit, match="0"):
        main(["convert", "model", "-o", "out.mlpackage", *flags.split()])
    assert given["sizes"] == {"n": [1, 2], "m": [3]}
    assert (given["verify"], given["fallback"], given["allow_pickle"]) == (False, True, True)
    assert (given["samples"], given["compress"].format) == (None, "int4")


@pytest.mark.parametrize("name", ["precison", "attachments", "compression"])
def test_an_unknown_option_is_named(name, tmp_path):
    with pytest.raises(pippin.PippinError, match=f"no option {name}"):
        pippin.convert("model", path=tmp_path / "m.mlpackage", **{name: 1})
