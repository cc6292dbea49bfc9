"""The `lstmdoctor` command."""

import os
import signal
import sys
import traceback
from typing import Annotated

import typer

from lstmdoctor.cli import check, check_init, explain, fix, gates, history
from lstmdoctor.errors import InputError
from lstmdoctor.report.text import plain

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (gates.gates, check_init.check_init, check.check, history.history, fix.fix, explain.explain):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("lstmdoctor"))
        raise typer.Exit


@app.callback()
def lstmdoctor(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tells you what is wrong with your trained LSTM.

    Exit status: 0 no fault, 1 findings, 2 could not examine.
    """


def run(arguments: list[str] | None = None) -> int:
    """Runs a command and returns its exit status. A crash gives 2, so that CI never takes it for findings."""
    try:
        app(arguments, prog_name="lstmdoctor")
    except SystemExit as stop:
        return int(stop.code or 0)
    except InputError as error:
        print("error:", "\n".join(map(plain, str(error).split("\n"))), file=sys.stderr)
    except Exception:
        traceback.print_exc()
        print("error: lstmdoctor crashed; please report this with the lines above", file=sys.stderr)
    return 2


def main() -> None:
    if hasattr(signal, "SIGPIPE"):  # end as `cat` does when a reader leaves, not with the status for findings
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    status = run()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # an orderly interpreter shutdown with torch loaded costs a quarter of the run
