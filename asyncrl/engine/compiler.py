"""A program that compiles the kernels, and writes one object file to its standard output."""

import sys

from llvmlite import binding as llvm
from numba import cfunc, types

from asyncrl.engine.kernels import adam, dense, loops, normalization, recurrent, threads
from asyncrl.engine.kernels.vectors import OPTIONS, TARGET

_ENTRIES = (
    dense.dense_forward,
    dense.dense_backward,
    recurrent.recurrent_forward,
    recurrent.recurrent_backward,
    normalization.normalize_forward,
    normalization.normalize_backward,
    adam.adam_step,
    loops.loop,
    loops.product,
    loops.run_program,
    threads.be_helper,
    threads.share_call,
)
_OF_LIBC = ("llvm.", "memset", "memcpy", "memmove", "pow", "sqrt")


def compile_kernels() -> bytes:
    """Return an object file that has each entry under its own name, and needs only libc."""
    module = llvm.parse_assembly("")
    module.triple = llvm.get_process_triple()
    names = {}
    for entry in _ENTRIES:
        compiled = cfunc(types.void(types.CPointer(types.int64)), **OPTIONS)(entry)
        module.link_in(llvm.parse_assembly(compiled.inspect_llvm()))
        names[compiled.native_name] = entry.__name__
    for function in module.functions:
        if function.name in names:
            function.name = names[function.name]
        elif not function.is_declaration:
            function.linkage = "internal"

    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        cpu=TARGET.cpu, features=TARGET.features, opt=3, jit=True
    )
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = False  # The kernels are written in vectors.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    needed = [function.name for function in module.functions if function.is_declaration]
    missing = [name for name in needed if not name.startswith(_OF_LIBC)]
    if missing:
        raise RuntimeError(f"the kernels call {missing}, which only Numba's runtime has")
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_kernels())
