"""The `tilewright` command."""

import sys

from tilewright.cli import records  # noqa: F401 (it adds its commands)
from tilewright.cli.commands import app
from tilewright.errors import Error


def main() -> None:
    try:
        app()
    except Error as error:
        sys.exit(f"error: {error}")
