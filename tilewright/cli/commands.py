"""The commands. Each imports what it needs, so that running a module loads no compiler."""

import json
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tilewright as tw
from tilewright.cli.arguments import (
    check_writable,
    parse_budget,
    parse_functions,
    parse_pairs,
    parse_shapes,
    read_arrays,
    write_arrays,
)
from tilewright.cli.bench import benchmark, describe_benchmark, made_up_inputs
from tilewright.cli.show import Stage, show_stage, show_stored
from tilewright.errors import ArgumentError
from tilewright.runtime.call import Inputs
from tilewright.runtime.model import Model
from tilewright.runtime.module_file import is_module
from tilewright.target import GPU_APIS, NAMED, NAMED_GPUS

if TYPE_CHECKING:
    from tilewright.rpc import RemoteModel

app = typer.Typer(
    help="Compile ONNX models to machine code, and tune that code by measuring it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Onnx = Annotated[Path, typer.Argument(help="An ONNX file.", show_default=False)]
Runnable = Annotated[
    Path, typer.Argument(help="A module (.twm) or an ONNX file.", show_default=False)
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="An input's shape, as in ids=1x128. Repeat it for each."),
]
Database = Annotated[
    Path | None, typer.Option(help="Tuning records. By default, one in your data folder.")
]
Threads = Annotated[int | None, typer.Option(help="By default, every core that may be used.")]
Target = Annotated[
    str | None, typer.Option(help=f"One of host, {', '.join([*GPU_APIS, *NAMED, *NAMED_GPUS])}.")
]
Gpu = Annotated[
    str | None, typer.Option("--target", help=f"{' or '.join(GPU_APIS)}, in place of the CPU.")
]
State = Annotated[
    list[str] | None,
    typer.Option(help="An input and the output that is kept for it, as in past=present."),
]
Function = Annotated[str | None, typer.Option(help="One of a module's functions.")]
Strip = Annotated[bool, typer.Option("--strip", help="Leave out the IR and the traces.")]
Device = Annotated[
    str | None, typer.Option(help="The key of a tracker's devices, in place of this machine.")
]
Examples = Annotated[
    Path | None,
    typer.Option(help="Real inputs, from numpy.savez, where values decide sizes or axes."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@app.command()
def tune(
    model: Onnx,
    budget: Annotated[str, typer.Option(help="Wall-clock time, as in 90s, 2m or 1h.")] = "120s",
    shape: Shapes = None,
    typical: Annotated[
        list[str] | None, typer.Option(help="A shape to measure at, while its sizes stay symbolic.")
    ] = None,
    state: State = None,
    inputs: Examples = None,
    database: Database = None,
    threads: Threads = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also compile, to this module.")
    ] = None,
    target: Target = None,
    device: Device = None,
    cluster: Annotated[
        str | None, typer.Option(help="The address of a Dask scheduler, to build on its workers.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Measure at most this many.")] = None,
    as_json: Json = False,
) -> None:
    """Search for fast schedules, and keep them for `compile`."""
    from tilewright.driver.tuning import TuningInterrupted

    check_writable(output)
    shapes, seconds, status = parse_shapes(shape), parse_budget(budget), 0
    arrays, pairs = read_arrays(inputs) if inputs else None, parse_pairs(state)
    workload = {"typical": parse_shapes(typical), "inputs": arrays, "state": pairs}
    places = {"target": target, "device": device, "cluster": cluster}
    try:
        result = tw.tune(
            model, shapes, seconds, database, threads, trials=trials, **workload, **places
        )
    except TuningInterrupted as interruption:
        result, status = interruption.result, 128 + signal.SIGINT
    facts, text = asdict(result), str(result)
    if output:
        threads = result.threads if device else threads
        compiled = tw.compile(model, shapes, database, threads, result.target, state=pairs)
        saved, line = _save(compiled, output, arrays)
        facts, text = facts | saved, f"{text}\n{line}"
    print_result(facts, text, as_json)
    raise typer.Exit(status)


@app.command()
def compile(
    models: Annotated[
        list[str],
        typer.Argument(help="An ONNX file, or NAME=FILE for each function.", show_default=False),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The module to write.")],
    shape: Shapes = None,
    state: State = None,
    strip: Strip = False,
    inputs: Examples = None,
    database: Database = None,
    threads: Threads = None,
    target: Target = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Compile a model, with tuned schedules where there are any."""
    check_writable(output)
    arrays = read_arrays(inputs) if inputs else None
    sources, shapes = parse_functions(models, parse_shapes(shape))
    pairs = parse_pairs(state)
    compiled = tw.compile(sources, shapes, database, threads, target, device=device, state=pairs)
    print_result(*_save(compiled, output, arrays, strip), as_json)


@app.command()
def run(
    model: Runnable,
    inputs: Annotated[Path, typer.Option(help="Arrays by input name, from numpy.savez.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .npz file to write.")
    ] = None,
    shape: Shapes = None,
    database: Database = None,
    threads: Threads = None,
    target: Gpu = None,
    device: Device = None,
    function: Function = None,
    as_json: Json = False,
) -> None:
    """Run a model once."""
    check_writable(output)
    arrays = read_arrays(inputs)
    shapes = parse_shapes(shape)
    place = database, threads, target, device
    with _opened(model, function, shapes, *place, arrays) as (opened, remote):
        outputs = (remote or opened).run_tensors(arrays)
    if output:
        write_arrays(output, outputs)
    facts = {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in outputs.items()}
    print_result(
        facts,
        "\n".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in outputs.items()),
        as_json,
    )


@app.command()
def bench(
    model: Runnable,
    inputs: Annotated[
        Path | None, typer.Option(help="Arrays from numpy.savez. By default, made up.")
    ] = None,
    shape: Shapes = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each kernel.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2,
    database: Database = None,
    threads: Threads = None,
    target: Gpu = None,
    device: Device = None,
    function: Function = None,
    as_json: Json = False,
) -> None:
    """Time a model on this machine, or on a device."""
    shapes, given = parse_shapes(shape), read_arrays(inputs) if inputs else None
    place = database, threads, target, device
    with _opened(model, function, shapes, *place, given) as (opened, remote):
        arrays = made_up_inputs(opened, shapes) if given is None else given
        facts = benchmark(opened, arrays, seconds, profile, remote)
    print_result(facts, describe_benchmark(facts), as_json)


@app.command()
def show(
    model: Runnable,
    stage: Annotated[Stage, typer.Option(help="How far down to go.")] = Stage.GRAPH,
    shape: Shapes = None,
    database: Database = None,
    threads: Threads = None,
    target: Target = None,
    state: State = None,
    function: Function = None,
) -> None:
    """Print a model at one stage of compilation."""
    from tilewright.driver.compiling import prepare

    if is_module(model):
        module = tw.load(model)
        print(show_stored(module if function is None else module[function], stage))
    else:
        shapes, pairs = parse_shapes(shape), parse_pairs(state)
        print(show_stage(prepare(model, shapes, database, threads, target, pairs), stage))


@contextmanager
def _opened(
    path: Path,
    function: str | None,
    shapes: dict[str, tuple[int, ...]],
    database: Path | None,
    threads: int | None,
    target: str | None,
    device: str | None,
    inputs: Inputs | None,
) -> Iterator[tuple[Model, "RemoteModel | None"]]:
    """The model, and its copy on `device`, which is leased only once the model is compiled."""
    if is_module(path):
        if target is not None:
            raise ArgumentError(f"{path} is compiled already, so it takes no --target")
        model = tw.load(path, threads)
    else:
        model = tw.compile(path, shapes, database, threads, target, device=device)
    model = model if inputs is None else model.specialize(inputs)
    model = model if function is None else model[function]
    if device is None:
        yield model, None
        return
    with tw.rpc.connect_tracker() as farm, farm.request(device) as session:
        yield model, session.load_module(model, threads)


def _save(
    model: Model, path: Path, inputs: Inputs | None, strip: bool = False
) -> tuple[dict[str, Any], str]:
    model = model if inputs is None else model.specialize(inputs)
    model.save(path, strip)
    functions = model.manifest.functions.items()
    kernels = {(name, s.kernel): s for name, info in functions for s in info.steps}.values()
    counts = Counter(step.origin for step in kernels)
    facts = {f"{origin}_kernels": counts[origin] for origin in ("tuned", "borrowed", "default")}
    line = (
        f"wrote {path}: {counts['tuned']} kernels tuned, {counts['borrowed']} borrowed from "
        f"similar ones, {counts['default']} with default schedules"
    )
    if skipped := sum(step.skipped_records for step in kernels):
        line += f"; skipped {skipped} records that no longer replay"
    return {"module": str(path), **facts, "skipped_records": skipped}, line


def print_result(facts: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(facts) if as_json else text)
