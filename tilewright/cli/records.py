"""The commands that read and move tuning records."""

from pathlib import Path
from typing import Annotated

import typer

from tilewright import tuner
from tilewright.cli.arguments import check_writable
from tilewright.cli.commands import Database, app

records = typer.Typer(help="Move tuning records between databases.", no_args_is_help=True)
app.add_typer(records, name="records")


@app.command()
def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
    model: Annotated[
        str | None, typer.Option(help="Only the runs of the file or function with this name.")
    ] = None,
    database: Database = None,
) -> None:
    """Write one HTML page about what tuning has found."""
    check_writable(output)
    tuner.write_report(output, database, model)
    print(f"wrote {output}")


@records.command()
def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON Lines file to write.")],
    database: Database = None,
) -> None:
    """Write all runs and records as JSON Lines."""
    check_writable(output)
    print(f"wrote {tuner.export_records(output, database)} lines to {output}")


@records.command("import")
def import_(
    files: Annotated[list[Path], typer.Argument(help="Exported files.", show_default=False)],
    database: Database = None,
) -> None:
    """Add exported records to a database. Those that it has already are left out."""
    for file in files:
        print(f"{file}: {tuner.import_records(file, database)} new")


@records.command()
def merge(
    others: Annotated[list[Path], typer.Argument(help="Tuning databases.", show_default=False)],
    database: Database = None,
) -> None:
    """Add the records of other databases to a database."""
    for other in others:
        print(f"{other}: {tuner.merge_records(other, database)} new")
