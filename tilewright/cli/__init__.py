"""The `tilewright` command. A subcommand imports what it needs, so running loads no compiler."""

import atexit
import gc
import os
import signal
import sys
from typing import TYPE_CHECKING

from tilewright.errors import Error

if TYPE_CHECKING:
    import typer

INTERRUPTED = 128 + signal.SIGINT


def application() -> "typer.Typer":
    """The modules add their commands as they are imported, which Ctrl-C may cut short."""
    from tilewright.cli import commands, farm, modules, options, records  # noqa: F401

    return options.app


def main() -> None:
    atexit.register(gc.freeze)  # collecting every module at exit takes a quarter of a short command
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            application()()
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Error as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}")
    except ModuleNotFoundError as error:  # as in a device's install
        sys.exit(f"error: this command needs {error.name}, which the full install has")
    except OSError as error:  # as when the output's disk is full, or its reader has gone
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes it once more
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: {error}")
