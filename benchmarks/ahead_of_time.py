"""Compiles kernels for cards that are not here.

`compile_launches(function, capability, *arguments)` calls `function(capability, *arguments)` in a process without the
interpreter. There a launch runs nothing: it is compiled for that card, specialised exactly as Triton would for those
arguments. So the function simply uses the real code, on CPU or meta tensors. It must be at the top level of its file,
and its arguments must fit JSON.
"""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# The most that one block may ask for, by compute capability (CUDA C++ Programming Guide, technical specifications).
SHARED_BYTES = {61: 48 << 10, 70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10}
SHARED_BYTES |= {90: 227 << 10, 120: 99 << 10}


class Compiled(NamedTuple):
    name: str
    constants: dict
    shared: int  # bytes
    registers: int  # of a thread
    stack: int  # bytes of a thread, which is where registers spill
    uses_tensor_cores: bool


def compile_launches(function, capability, *arguments):
    """Returns each distinct kernel that was launched. Fails if one does not compile, or overfills shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        job = json.dumps([inspect.getfile(function), function.__name__, capability, arguments, str(report)])
        child = subprocess.run(
            [sys.executable, "-m", "benchmarks.ahead_of_time", job],
            cwd=Path(__file__).parents[1],
            env={"TRITON_CACHE_DIR": folder, **os.environ, "TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
        )
        assert child.returncode == 0, f"compiling for sm_{capability} failed:\n{child.stderr[-6000:]}"
        kernels = [Compiled(*fields) for fields in json.loads(report.read_text())]
    assert kernels, "nothing was launched"
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[capability], f"too much shared memory for sm_{capability}: {kernel}"
    return kernels


def compile_instead_of_launching(capability):
    """Returns a dict that fills with each distinct kernel and its constants."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend, kernels = make_backend(target), {}

    def run(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = bind(*args, **kwargs)
        key = repr((kernel, specialisation, options))
        if key not in kernels:
            options, signature, constants, attributes = kernel._pack_args(
                backend, kwargs, bound, specialisation, options
            )
            compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
            kernels[key] = compiled, {p.name: bound[p.name] for p in kernel.params if p.is_constexpr}

    JITFunction.run = run
    return kernels


def _describe(kernel, constants):
    from triton import knobs

    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    uses_tensor_cores = bool(re.search(r"mma\.sync|wgmma\.|tcgen05\.mma", kernel.asm["ptx"]))
    return Compiled(kernel.name, constants, kernel.metadata.shared, registers, stack, uses_tensor_cores)


def _main(path, name, capability, arguments, report):
    kernels = compile_instead_of_launching(capability)
    runpy.run_path(path)[name](capability, *arguments)
    Path(report).write_text(json.dumps([_describe(*kernel) for kernel in kernels.values()], default=str))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
