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
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# The most that one block may ask for, by compute capability (CUDA C++ Programming Guide, technical specifications).
SHARED_BYTES = {61: 48 << 10, 70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10}
SHARED_BYTES |= {90: 227 << 10, 120: 99 << 10}


class Compiled(NamedTuple):
    name: str
    constants: dict[str, Any]
    shared: int  # bytes
    registers: int  # of a thread
    stack: int  # bytes of a thread, which is where registers spill
    uses_tensor_cores: bool


class Launch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel, the same object for every launch of one variant
    constants: dict[str, Any]
    grid: tuple[int, ...]

    def dump(self, flag: str) -> str:
        """What cuobjdump says of the machine code."""
        from triton import knobs

        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(self.kernel.asm["cubin"])
            command = [knobs.nvidia.cuobjdump.path, flag, cubin.name]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def describe(self) -> Compiled:
        registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", self.dump("-res-usage"))[0])
        kernel = self.kernel
        uses_tensor_cores = bool(re.search(r"mma\.sync|wgmma\.|tcgen05\.mma", kernel.asm["ptx"]))
        return Compiled(kernel.name, self.constants, kernel.metadata.shared, registers, stack, uses_tensor_cores)


def compile_launches(function: Callable[..., object], capability: int, *arguments: object) -> list[Compiled]:
    """Returns each distinct kernel that was launched. Fails if one does not compile, or overfills shared memory."""
    job = inspect.getfile(function), function.__name__, capability, arguments
    kernels = [Compiled(*fields) for fields in call_without_interpreter(_describe_launches, *job)]
    assert kernels, "nothing was launched"
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[capability], f"too much shared memory for sm_{capability}: {kernel}"
    return kernels


def call_without_interpreter(function: Callable[..., object], *arguments: object) -> Any:
    """Calls a top-level function in a new process. Its arguments and its result go through JSON."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        job = json.dumps([inspect.getfile(function), function.__name__, arguments, str(report)])
        child = subprocess.run(
            [sys.executable, "-m", "benchmarks.ahead_of_time", job],
            cwd=Path(__file__).parents[1],
            env={"TRITON_CACHE_DIR": folder, **os.environ, "TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
        )
        assert child.returncode == 0, f"compiling failed for {arguments}:\n{child.stderr[-6000:]}"
        return json.loads(report.read_text())


def compile_instead_of_launching(capability: int) -> list[Launch]:
    """Returns a list that fills with every launch."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend, kernels, launches = make_backend(target), dict[str, Any](), list[Launch]()

    def run(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = bind(*args, **kwargs)
        key = repr((kernel, specialisation, options))
        if key not in kernels:
            options, signature, constants, attributes = kernel._pack_args(
                backend, kwargs, bound, specialisation, options
            )
            kernels[key] = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
        launches.append(Launch(kernels[key], {p.name: bound[p.name] for p in kernel.params if p.is_constexpr}, grid))

    JITFunction.run = run
    return launches


def _describe_launches(path: str, name: str, capability: int, arguments: list[object]) -> list[Compiled]:
    launches = compile_instead_of_launching(capability)
    runpy.run_path(path)[name](capability, *arguments)
    return [launch.describe() for launch in {id(launch.kernel): launch for launch in launches}.values()]


def _main(path: str, name: str, arguments: list[object], report: str) -> None:
    Path(report).write_text(json.dumps(runpy.run_path(path)[name](*arguments), default=str))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
