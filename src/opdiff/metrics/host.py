"""The processor that the kernels are compiled for."""

import platform
from functools import cache
from typing import Any

import llvmlite.binding as llvm

ENTRY = "opdiff_entry"  # every compiled object's one symbol


@cache
def description() -> tuple[str, str, str]:
    """The triple, CPU name and features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def target_machine() -> Any:
    triple, cpu, features = description()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


def converts_float16() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64") or "+f16c" in description()[2]


def vector_bits() -> int:
    features = description()[2].split(",")
    return 512 if "+avx512f" in features else 256 if "+avx" in features else 128
