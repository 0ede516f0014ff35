"""Compiles kernels to object code: `python -m opdiff.metrics.compiler MODULE-VARIANT...`.

It prints one line of hexadecimal for each. As a process of its own, it keeps Numba's memory
and settings apart from the caller's, and several can run at once.
"""

import sys
from importlib import import_module

import llvmlite.binding as llvm

from opdiff.metrics import host


def object_code(name: str) -> bytes:
    module, variant = name.split("-")
    function = import_module(f"opdiff.metrics.{module}").build(variant)
    code = llvm.parse_assembly(function.inspect_llvm())
    for symbol in (*code.functions, *code.global_variables):
        if symbol.name == function.native_name:
            symbol.name = host.ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    # Numba was told not to optimise, as it would do so again for each function that it links.
    # The second round removes its unreachable error paths, which call into its runtime.
    machine = host.target_machine()
    for _ in range(2):
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
        builder.getModulePassManager().run(code, builder)
    needed = [f.name for f in code.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if needed:
        raise RuntimeError(f"{name} must stand alone, but it calls {needed}")
    return bytes(machine.emit_object(code))


if __name__ == "__main__":
    sys.stdout.writelines(f"{object_code(name).hex()}\n" for name in sys.argv[1:])
