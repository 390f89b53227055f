"""The `pippin` command.

Each command is the function of that name in the module of that name. A module imports anything
heavy inside its function, so that `pippin --help` stays quick.
"""

import io
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from pippin.cli import startup
from pippin.cli.output import printable
from pippin.errors import Mismatch, PippinError, Refused
from pippin.garbage import rare_full_collections

COMMANDS = [
    "convert",
    "compress",
    "generate",
    "chat",
    "transcribe",
    "run",
    "verify",
    "explain",
    "check",
    "inspect",
]


def start() -> None:
    """The installed command."""
    # Python makes a closed stream None. Filling its place keeps a new file from becoming it.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    # Bytes that are not text then get the prompt's own error, and no reply is too odd to print.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    startup.run_and_leave(main)


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit: 0 fine, 1 a refusal, finding or mismatch, 2 bad usage or input."""
    try:
        try:
            with rare_full_collections():
                build_app()(arguments, prog_name="pippin")
        finally:
            sys.stdout.flush()
    except (Refused, Mismatch) as error:
        _fail(str(error), 1)
    except PippinError as error:
        _fail(str(error), 2)
    except BrokenPipeError:
        # Python flushes once more on exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 2)
    except MemoryError:
        _fail("This needs more memory than the machine can give.", 2)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get("PIPPIN_TRACEBACK"):
            raise
        advice = "This is a fault in Pippin. Run with PIPPIN_TRACEBACK=1 to see where it is."
        _fail(f"{type(error).__name__}: {error}\n{advice}", 70)


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in COMMANDS:
        app.command(name)(getattr(import_module(f"{__name__}.{name}"), name))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pippin {version('pippin')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Turn PyTorch models into Core ML packages, and prove them right on any machine."""


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
