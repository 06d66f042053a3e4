"""LLVM IR to machine code."""

import llvmlite.binding as llvm

from tilewright.errors import ProgramError
from tilewright.runtime.machine import elf_triple, target_machine
from tilewright.target import Target


class NativeCode:
    """One LLVM module, optimized for a target."""

    def __init__(self, ir: str, target: Target) -> None:
        self._ir, self._target = ir, target

    def llvm_ir(self) -> str:
        return str(self._optimized())

    def assembly(self) -> str:
        return str(target_machine(self._target).emit_assembly(self._optimized()))

    def object_file(self) -> bytes:
        return bytes(target_machine(self._target).emit_object(self._optimized()))

    def _optimized(self) -> llvm.ModuleRef:
        machine = target_machine(self._target)
        try:
            # A context of its own, since a shared one keeps every constant that it has seen.
            module = llvm.parse_assembly(self._ir, llvm.create_context())
            module.triple, module.data_layout = elf_triple(self._target), str(machine.target_data)
            module.verify()
        except RuntimeError as error:
            raise ProgramError(f"LLVM refused the program: {error}") from error
        builder = llvm.create_pass_builder(
            machine, llvm.create_pipeline_tuning_options(speed_level=3)
        )
        if "!llvm.loop" in self._ir:
            passes = builder.getModulePassManager()  # the hints are for the full optimizer
        else:
            # Lowering has vectorized, unrolled and hoisted already: what is left is to tidy.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return module
