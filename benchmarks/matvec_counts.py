"""Counts the machine instructions of the decode matvecs, as the installed Triton compiles them. It needs no card.

    python -m benchmarks.matvec_counts [--capability 89] [--formats Q4_K ...] [--shapes dense ...] [--general]

The real operations are called at real shapes, for one token, and the main loop of each launch is read from its SASS.
"""

import argparse
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from benchmarks.ahead_of_time import Launch, call_without_interpreter, compile_instead_of_launching
from engine.backends.cuda.matmul.interface import Matmul
from engine.backends.cuda.matmul.weights import DeviceMatrices, view
from engine.weights.formats import block_of, row_bytes

FORMATS = ("Q4_K", "Q6_K", "Q8_0", "MXFP4")
MOST_INSTRUCTIONS = 4.5  # for each weight, on sm_89


class Shape(NamedTuple):
    operation: str
    matrices: int  # heads or experts
    rows: tuple[int, ...]  # of each projection
    columns: int


# DeepSeek-V3's, but for the routed gate and up of Qwen3-30B.
SHAPES = {
    "dense": Shape("linears", 1, (576,), 7168),
    "projections": Shape("linears", 1, (1536, 576), 7168),
    "lm_head": Shape("linears", 1, (129280,), 7168),
    "k_b": Shape("to_float16", 128, (512,), 128),
    "v_b": Shape("from_float16", 128, (128,), 512),
    "gate_up": Shape("gate_up", 1, (2048,), 7168),
    "routed_gate_up": Shape("routed_gate_up", 128, (768,), 2048),
    "routed_down": Shape("routed_down", 256, (7168,), 2048),
}
_CHOICES, _ROTATED = 8, 64
_OLDEST_DISASSEMBLED = 75


class Counts(NamedTuple):
    format: str
    shape: str
    instructions: float  # in the main loop, for each weight
    load_bits: int  # the width of the loads that bring most of the weights' bytes
    spilled_bytes: int
    barriers: int  # in the main loop
    registers: int
    programs: int
    threads: int  # of a program

    @property
    def meets_the_bar(self) -> bool:
        return self.instructions <= MOST_INSTRUCTIONS and self.load_bits == 128 and not self.spilled_bytes


def count_matvecs(
    capability: int = 89, cases: Sequence[tuple[str, str]] | None = None, *, is_general: bool = False
) -> list[Counts]:
    """For each (format, shape) whose rows are whole blocks. Each takes a few seconds to compile, in another process."""
    cases = list(itertools.product(FORMATS, SHAPES)) if cases is None else cases
    fitting = [(format, shape) for format, shape in cases if SHAPES[shape].columns % block_of(format)[0] == 0]
    return [Counts(*fields) for fields in call_without_interpreter(_count_all, capability, fitting, is_general)]


def _count_all(capability: int, cases: Sequence[tuple[str, str]], is_general: bool) -> list[Counts]:
    from engine.backends.cuda.matmul.matvec import MatvecMatmul
    from engine.backends.cuda.matmul.triton_matmul import TritonMatmul

    launches, counts = compile_instead_of_launching(capability), []
    for format, name in cases:
        launches.clear()
        _call(TritonMatmul() if is_general else MatvecMatmul(), format, SHAPES[name])
        launch = next(launch for launch in launches if _reads_blocks(launch, format))
        counts.append(_count(launch, format, name))
    return counts


def _call(matmul: Matmul, format: str, shape: Shape) -> None:
    """An MLP's other matrices are float32, which is quick to compile and shows which launch is not the one wanted."""
    stacks = [_stack(format, shape.matrices, rows, shape.columns) for rows in shape.rows]
    stack, other = stacks[0], _stack("F32", shape.matrices, shape.columns, shape.rows[0])
    x, routing = _empty(1, shape.columns), (_empty(1, _CHOICES, dtype=torch.int32), _empty(1, _CHOICES))
    calls: dict[str, Callable[[], object]] = {
        "linears": lambda: matmul.linears(x, [(each, None) for each in stacks]),
        "to_float16": lambda: matmul.linear(
            _empty(1, stack.count * (stack.columns + _ROTATED)), stack, None, torch.float16
        ),
        "from_float16": lambda: matmul.linear(_empty(1, stack.count * stack.columns, dtype=torch.float16), stack),
        "gate_up": lambda: matmul.feed_forward(x, stack, stack, other),
        "routed_gate_up": lambda: matmul.experts(x, stack, stack, other, *routing),
        "routed_down": lambda: matmul.experts(_empty(1, stack.rows), other, other, stack, *routing),
    }
    calls[shape.operation]()


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _stack(format: str, count: int, rows: int, columns: int) -> DeviceMatrices:
    return view(_empty(count * rows * row_bytes(format, columns), dtype=torch.uint8), format, count, rows, columns)


def _format_of(launch: Launch) -> Any:
    return launch.constants.get("FORMAT") or launch.constants.get("GATE_FORMAT")


def _reads_blocks(launch: Launch, format: str) -> bool:
    return bool(constant := _format_of(launch)) and (constant.codes == "F32") == (format == "F32")


def _count(launch: Launch, format: str, shape: str) -> Counts:
    constants, threads = launch.constants, 32 * launch.kernel.metadata.num_warps
    if "LANES" in constants:
        inputs = 16 * _format_of(launch).groups
        weights = constants["ROWS"] * inputs
    else:
        inputs, weights = 16, 16 * constants["ROWS"] * constants["GROUPS"] // threads
    # A loop that ptxas has unrolled shows it by its multiplications. Of gate's and up's loops, the worse counts.
    loops = [(loop, round(_count_of(loop, "FFMA") / weights)) for loop in innermost_loops(launch.dump("-sass"))]
    loop, unrolled = max(((loop, times) for loop, times in loops if times), key=lambda pair: len(pair[0]) / pair[1])
    loaded = loaded_bytes(loop)
    input_size = 2 if SHAPES[shape].operation == "from_float16" and "LANES" in constants else 4
    loaded[32 * input_size] -= unrolled * inputs * input_size  # inputs are loaded four at a time
    usage = launch.describe()
    return Counts(
        format,
        shape,
        round(len(loop) / (unrolled * weights), 3),
        loaded.most_common(1)[0][0],
        usage.stack,
        _count_of(loop, "BAR"),
        usage.registers,
        math.prod(launch.grid),
        threads,
    )


def innermost_loops(sass: str) -> list[list[str]]:
    """The opcodes of each loop that contains no other. A loop runs from a backward branch's target to that branch."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+\{?\s*(?:@\S+\s+)?([A-Z][\w.]*)(.*?)[;}]", sass)
    opcodes = {int(address, 16): opcode for address, opcode, _ in lines}
    branches = [(int(rest.split()[-1], 16), int(at, 16)) for at, opcode, rest in lines if opcode.startswith("BRA")]
    loops = [(start, end) for start, end in branches if start < end]
    return [
        [opcode for address, opcode in opcodes.items() if start <= address <= end]
        for start, end in loops
        if not any(start <= inner[0] and inner[1] <= end and inner != (start, end) for inner in loops)
    ]


def loaded_bytes(opcodes: Sequence[str]) -> Counter[int]:
    """From global memory, by the width of the load in bits."""
    loaded = Counter[int]()
    for opcode in opcodes:
        if opcode.startswith("LDG."):
            bits = int(width[1]) if (width := re.search(r"\.[US]?(\d+)\b", opcode)) else 32
            loaded[bits] += bits // 8
    return loaded


def _count_of(opcodes: Sequence[str], *names: str) -> int:
    return sum(opcode.split(".")[0] in names for opcode in opcodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capability", type=int, default=89, help="such as 89 for sm_89")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--general", action="store_true", help="count the general kernel, which is the fallback")
    options = parser.parse_args()
    if options.capability < _OLDEST_DISASSEMBLED:
        parser.error(f"Triton's disassembler reads sm_{_OLDEST_DISASSEMBLED} and later")
    cases = list(itertools.product(options.formats, options.shapes))
    print(f"sm_{options.capability}, Triton {triton.__version__}")
    for row in (Counts._fields, *count_matvecs(options.capability, cases, is_general=options.general)):
        print(f"{row[0]:<8}{row[1]:<15}", *(f"{value:>13}" for value in row[2:]))


if __name__ == "__main__":
    main()
