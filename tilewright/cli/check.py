"""The command that says whether a model can be compiled."""

import json
from dataclasses import asdict

import typer

from tilewright.cli.arguments import parse_shapes
from tilewright.cli.commands import Json, Onnx, Shapes, app


@app.command()
def check(model: Onnx, shape: Shapes = None, as_json: Json = False) -> None:
    """List a model's inputs, its outputs, and everything in it that is not supported."""
    from tilewright.relay_import.report import check_model

    report = check_model(model, parse_shapes(shape))
    lines = [f"opset {domain}: {version}" for domain, version in report.opsets.items()]
    lines += [f"input {name!r}: {kind}" for name, kind in report.inputs.items()]
    lines += [f"output {name!r}: {kind}" for name, kind in report.outputs.items()]
    lines += [f"unsupported ({count}): {problem}" for problem, count in report.problems.items()]
    if report.specializes:
        lines.append(f"compiled on first use, and checked further then: {report.specializes}")
    elif not report.problems:
        lines.append("everything is supported")
    print(json.dumps(asdict(report)) if as_json else "\n".join(lines))
    if report.problems:
        raise typer.Exit(1)
