"""Writing the files of an exported library."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tilewright.codegen.linking import Binding, join_objects
from tilewright.errors import ArgumentError, ModelError
from tilewright.export.header import header_text
from tilewright.export.interface import Routine, routines
from tilewright.export.routines import FIXED_ROUTINES, PUBLIC, function_prefix, library_ir
from tilewright.export.weights import WeightsFile, is_weights_file
from tilewright.runtime.abi import PARALLEL_FOR, RESET
from tilewright.runtime.files import FilePath, replacing, user_path
from tilewright.runtime.machine import assemble
from tilewright.runtime.manifest import Manifest
from tilewright.runtime.model import Model
from tilewright.runtime.module import Module
from tilewright.target import Target, host


def export(
    model: Model,
    folder: FilePath,
    name: str = "model",
    shared: bool = False,
    linker: str | None = None,
) -> list[Path]:
    """Write NAME.h, NAME.weights and NAME.o, or if `shared` libNAME.so, and give their paths.

    `linker` is the command of a C compiler for the target. Only a shared library needs one.
    """
    if not isinstance(model, Model):
        raise ArgumentError(f"only a compiled model can be exported, not {type(model).__name__}")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise ArgumentError(f"the name must be a C identifier that starts with a letter: {name!r}")
    if linker is not None and not shared:
        raise ArgumentError("only a shared library is linked, so give `shared` with `linker`")
    manifest = model.manifest
    if manifest.target.gpu:
        raise ArgumentError(
            "only a model for a CPU can be exported to C; save this one as a module"
        )
    _check_coverage(manifest)
    command = _linker_command(linker, manifest.target) if shared else None
    interface, weights = routines(manifest), WeightsFile(model.module)
    code = _object_file(model.module, name, interface, weights)
    library = f"lib{name}.so" if command else f"{name}.o"
    header = header_text(name, interface, manifest.target, manifest.threads).encode()
    contents = {f"{name}.h": header, library: _link(command, code, library) if command else code}
    try:
        (folder := user_path(folder)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot make the folder {folder}: {error.strerror}") from error
    if (weights_path := folder / f"{name}.weights").is_file() and not is_weights_file(weights_path):
        raise ArgumentError(f"{weights_path} is not from an earlier export, and would be lost")
    with replacing(weights_path) as file:
        weights.write(file)
    for file_name, data in contents.items():
        with replacing(folder / file_name) as file:
            file.write(data)
    return [*(folder / file_name for file_name in contents), weights_path]


def _check_coverage(manifest: Manifest) -> None:
    """C callers pass plain tensors, into memory that they have sized beforehand."""
    for name, info in manifest.functions.items():
        for container in info.containers:
            kind = "a sequence" if container.sequence else "optional"
            raise ModelError(f"cannot export {name!r}: {container.name!r} is {kind}")
        for parameter in info.results:
            if not set(info.data_sizes).isdisjoint(parameter.shape or ()):
                raise ModelError(
                    f"cannot export {name!r}: the shape of {parameter.name!r} depends on data"
                )


def _object_file(
    module: Module, name: str, interface: list[Routine], weights: WeightsFile
) -> bytes:
    manifest, pieces = module.manifest, module.pieces
    # It runs on any CPU of the architecture, so that it can refuse one that is too old.
    outer = assemble(library_ir(manifest, interface, weights), manifest.target.baseline)
    objects = [("", outer), ("", pieces[manifest.support].tobytes())]
    for function, info in manifest.functions.items():
        objects.append((function_prefix(manifest, function), pieces[info.code].tobytes()))
    names = [*FIXED_ROUTINES, *(routine.name for routine in interface)]
    public = {PUBLIC + each: (f"{name}_{each}", Binding.GLOBAL) for each in names}
    # Libraries with the same pool share one, or its idle workers would spin against the others'.
    digest = manifest.support.rpartition("/")[2]
    public |= {each: (f"{each}_{digest}", Binding.WEAK) for each in (PARALLEL_FOR, RESET)}
    return join_objects(objects, public)


def _linker_command(linker: str | None, target: Target) -> list[str]:
    if target.architecture == host().architecture:
        usual = os.environ.get("CC") or "cc"
    else:
        usual = f"{target.architecture}-linux-gnu-gcc"
    try:
        command = shlex.split(linker or usual)
    except ValueError as error:
        raise ArgumentError(f"cannot read the linker's command: {error}") from error
    if not command or not shutil.which(command[0]):
        raise ArgumentError(
            f"a shared library needs a linker for {target.architecture}, and {linker or usual!r} "
            "was not found. Install it, name another C compiler, or export the object file"
        )
    return command


def _link(command: list[str], code: bytes, library: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "code.o"), Path(scratch, library)
        source.write_bytes(code)
        # Workers outlive every instance, so the library must never be unloaded.
        options = ["-shared", "-lm", "-pthread", f"-Wl,-soname,{library},-z,nodelete,-z,defs"]
        try:
            done = subprocess.run(
                [*command, source, "-o", result, *options], capture_output=True, errors="replace"
            )
            if done.returncode:
                raise ArgumentError(
                    f"{command[0]} could not link {library}:\n{done.stderr.strip()}"
                )
            return result.read_bytes()
        except OSError as error:
            raise ArgumentError(f"{command[0]} could not link {library}: {error}") from error
