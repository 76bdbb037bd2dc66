"""Counts the machine instructions of the decode matvecs, as the installed Triton compiles them. It needs no card.

    python -m benchmarks.matvec_counts [--capability 89] [--formats Q4_K ...] [--shapes dense ...] [--tokens 4]

The real operations are called at real shapes, and each launch is read from its SASS. `instructions` is the main loop's
for each weight that it takes. `executed` is the whole launch's for each weight of the matrices, and so also counts the
set-up, the reduction, and lanes past a row's end. Both are for all the tokens together.
"""

import argparse
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
    executed: float  # by the whole launch, for each real weight; code that a branch skips counts too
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
    capability: int = 89, cases: Sequence[tuple[str, str]] | None = None, *, tokens: int = 1, is_general: bool = False
) -> list[Counts]:
    """For each (format, shape) whose rows are whole blocks. Each takes a few seconds to compile, in another process."""
    cases = list(itertools.product(FORMATS, SHAPES)) if cases is None else cases
    fitting = [(format, shape) for format, shape in cases if SHAPES[shape].columns % block_of(format)[0] == 0]
    return [Counts(*fields) for fields in call_without_interpreter(_count_all, capability, fitting, tokens, is_general)]


def _count_all(capability: int, cases: Sequence[tuple[str, str]], tokens: int, is_general: bool) -> list[Counts]:
    from engine.backends.cuda.matmul.matvec import MatvecMatmul
    from engine.backends.cuda.matmul.triton_matmul import TritonMatmul

    launches, counts = compile_instead_of_launching(capability), []
    for format, name in cases:
        launches.clear()
        _call(TritonMatmul() if is_general else MatvecMatmul(), format, SHAPES[name], tokens)
        launch = next(launch for launch in launches if _reads_blocks(launch, format))
        counts.append(_count(launch, format, name, tokens))
    return counts


def _call(matmul: Matmul, format: str, shape: Shape, tokens: int) -> None:
    """An MLP's other matrices are float32, which is quick to compile and shows which launch is not the one wanted."""
    stacks = [_stack(format, shape.matrices, rows, shape.columns) for rows in shape.rows]
    stack, other = stacks[0], _stack("F32", shape.matrices, shape.columns, shape.rows[0])
    x, routing = _empty(tokens, shape.columns), (_empty(tokens, _CHOICES, dtype=torch.int32), _empty(tokens, _CHOICES))
    calls: dict[str, Callable[[], object]] = {
        "linears": lambda: matmul.linears(x, [(each, None) for each in stacks]),
        "to_float16": lambda: matmul.linear(
            _empty(tokens, stack.count * (stack.columns + _ROTATED)), stack, None, torch.float16
        ),
        "from_float16": lambda: matmul.linear(_empty(tokens, stack.count * stack.columns, dtype=torch.float16), stack),
        "gate_up": lambda: matmul.feed_forward(x, stack, stack, other),
        "routed_gate_up": lambda: matmul.experts(x, stack, stack, other, *routing),
        "routed_down": lambda: matmul.experts(_empty(tokens, stack.rows), other, other, stack, *routing),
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


def _count(launch: Launch, format: str, name: str, tokens: int) -> Counts:
    constants, threads, shape = launch.constants, 32 * launch.kernel.metadata.num_warps, SHAPES[name]
    is_general, together = "LANES" not in constants, constants["TOKENS"]
    inputs = 16 if is_general else 16 * _format_of(launch).groups  # of a thread in a turn of the loop, for each token
    columns = inputs * constants["GROUPS" if is_general else "LANES"]
    weights = constants["ROWS"] * (columns // threads if is_general else inputs)
    code = MachineCode.of(launch.dump("-sass"))
    # A loop that ptxas has unrolled shows it by its multiplications. Of gate's and up's loops, the worse counts.
    unrolling = {loop: round(_count_of(code.within(loop), "FFMA") / (weights * together)) for loop in code.inner_loops}
    main = max((loop for loop in unrolling if unrolling[loop]), key=lambda loop: len(loop) / unrolling[loop])
    loop, loaded = code.within(main), loaded_bytes(code.within(main))
    input_size = 2 if shape.operation == "from_float16" and not is_general else 4
    loaded[32 * input_size] -= unrolling[main] * together * inputs * input_size  # inputs are loaded four at a time
    # The only loop around a main loop is that over a token's experts.
    turns = {loop: math.ceil(shape.columns / (columns * times)) if times else 1 for loop, times in unrolling.items()}
    executed = code.executed(dict.fromkeys(code.loops, _CHOICES) | turns) * threads * math.prod(launch.grid)
    usage = launch.describe()
    return Counts(
        format,
        name,
        round(len(loop) / (unrolling[main] * weights), 3),
        round(executed / _weights_read(shape, tokens, is_general), 3),
        loaded.most_common(1)[0][0],
        usage.stack,
        _count_of(loop, "BAR"),
        usage.registers,
        math.prod(launch.grid),
        threads,
    )


def _weights_read(shape: Shape, tokens: int, is_general: bool) -> int:
    """By one launch. The general kernel has one for each matrix."""
    rows = shape.rows[0] if is_general else sum(shape.rows) * (2 if shape.operation.endswith("gate_up") else 1)
    return rows * shape.columns * (tokens * _CHOICES if shape.operation.startswith("routed") else shape.matrices)


class MachineCode(NamedTuple):
    opcodes: dict[int, str]  # by address, without the padding
    loops: list[range]  # of addresses, from a backward branch's target to that branch

    @classmethod
    def of(cls, sass: str) -> "MachineCode":
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)(.*?);", sass)
        jumps = [(int(rest.split()[-1], 16), int(at, 16)) for at, opcode, rest in lines if opcode.startswith("BRA")]
        opcodes = {int(address, 16): opcode for address, opcode, _ in lines if opcode != "NOP"}
        return cls(opcodes, [range(start, end + 1) for start, end in jumps if start < end])

    @property
    def inner_loops(self) -> list[range]:
        return [loop for loop in self.loops if not any(other[-1] in loop for other in self.loops if other != loop)]

    def within(self, loop: range) -> list[str]:
        return [opcode for address, opcode in self.opcodes.items() if address in loop]

    def executed(self, turns: Mapping[range, int]) -> int:
        """The instructions of one thread, if each loop takes so many turns."""
        return sum(math.prod(turns[loop] for loop in self.loops if address in loop) for address in self.opcodes)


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
    parser.add_argument("--tokens", type=int, default=1, choices=(1, 4))
    parser.add_argument("--general", action="store_true", help="count the general kernel, which is the fallback")
    options = parser.parse_args()
    if options.capability < _OLDEST_DISASSEMBLED:
        parser.error(f"Triton's disassembler reads sm_{_OLDEST_DISASSEMBLED} and later")
    cases = list(itertools.product(options.formats, options.shapes))
    print(f"sm_{options.capability}, Triton {triton.__version__}")
    counts = count_matvecs(options.capability, cases, tokens=options.tokens, is_general=options.general)
    for row in (Counts._fields, *counts):
        print(f"{row[0]:<8}{row[1]:<15}", *(f"{value:>13}" for value in row[2:]))


if __name__ == "__main__":
    main()
