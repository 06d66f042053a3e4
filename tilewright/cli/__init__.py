"""The `tilewright` command."""

import sys

from tilewright.cli import check, farm, modules, records  # noqa: F401 (they add their commands)
from tilewright.cli.commands import app
from tilewright.errors import Error


def main() -> None:
    try:
        app()
    except Error as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:  # as in a device's install
        sys.exit(f"error: this command needs {error.name}, which the full install has")
