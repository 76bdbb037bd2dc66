"""The card's end of the expert hand-off: kernels that write to, and poll, the channel in mapped host memory.

The card's caches do not see the host's writes, so every read of the channel is volatile. No barrier may depend on such
a read, because a program's warps each make it at their own time.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _fence():
    """Orders this thread's earlier accesses before its later ones, as the host sees them."""
    if not _IS_INTERPRETED:
        tl.inline_asm_elementwise("membar.sys; mov.u32 $0, 0;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _load_choices(ids, is_real, first, tokens, choices, TOKENS: tl.constexpr, CHOICES: tl.constexpr):
    """A tile's tokens, the ranks of their choices, and their experts, which are -1 for padding."""
    token, rank = first + tl.arange(0, TOKENS)[:, None], tl.arange(0, CHOICES)[None, :]
    exists = (token < tokens) & (rank < choices)
    if is_real is not None:
        exists &= tl.load(is_real + token, token < tokens, other=0) != 0
    return token, rank, tl.load(ids + token * choices + rank, exists, other=-1)


@triton.jit(do_not_specialize=["tokens", "layer"])
def divide(
    on_card, ids, is_real, places, load, tokens, choices, experts,
    channel, ticket, layer, x, topk_weights, width, input_stride, id_stride,
    TOKENS: tl.constexpr, CHOICES: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One program, so that it knows whether any token missed, and when all that the workers need has been written."""
    if channel is not None:
        number = tl.load(channel.submitted, volatile=True) + 1
        is_open = tl.load(channel.lost, volatile=True) == 0  # otherwise a survivor may still be reading the last job
    misses = tl.zeros((TOKENS, CHOICES), tl.int32)
    for first in range(0, tokens, TOKENS):
        token, rank, expert = _load_choices(ids, is_real, first, tokens, choices, TOKENS, CHOICES)
        pair, is_pair = token * choices + rank, (token < tokens) & (rank < choices)
        is_held = tl.load(places + expert, expert >= 0, other=-1) >= 0
        tl.store(on_card + pair, tl.where(is_held, expert, -1), is_pair)
        if channel is not None:
            missed, is_sent = tl.where(is_held, -1, expert), (token < tokens) & (rank < id_stride) & is_open
            tl.store(channel.ids + token * id_stride + rank, missed, is_sent)
            tl.store(channel.topk_weights + token * id_stride + rank, tl.load(topk_weights + pair, is_pair, 0), is_sent)
            misses += (missed >= 0).to(tl.int32)
    if channel is not None:
        has_misses = tl.max(misses) > 0
        if has_misses:
            _submit(channel, number, is_open, layer, x, tokens, width, input_stride, WIDTH)
        tl.store(ticket, (has_misses & is_open).to(tl.int32))
        tl.store(ticket + 1, number)
    _count(load, ids, is_real, tokens, choices, experts, TOKENS, CHOICES, EXPERTS)  # last, since nothing waits for it


@triton.jit
def _submit(channel, number, is_open, layer, x, tokens, width, input_stride, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    for token in range(tokens):
        row = tl.load(x + token * width + column, column < width)
        tl.store(channel.inputs + token * input_stride + column, row, column < width)
    tl.store(channel.job, layer, is_open)
    tl.store(channel.job + 1, tokens, is_open)
    _fence()
    tl.debug_barrier()
    _fence()
    tl.store(channel.submitted, number, is_open, cache_modifier=".wt")


@triton.jit
def _count(
    load, ids, is_real, tokens, choices, experts, TOKENS: tl.constexpr, CHOICES: tl.constexpr, EXPERTS: tl.constexpr
):
    counts = tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, tokens, TOKENS):
        chosen = tl.ravel(_load_choices(ids, is_real, first, tokens, choices, TOKENS, CHOICES)[2])
        counts += tl.histogram(tl.maximum(chosen, 0), EXPERTS, chosen >= 0)
    expert = tl.arange(0, EXPERTS)
    tl.store(load + expert, tl.load(load + expert, expert < experts) + counts, expert < experts)


@triton.jit
def collect(channel, ticket, most_polls, workers, worker_stride, report_stride, at, mask):
    """The workers' sums at these offsets, once they are ready. They mean nothing if a worker is lost."""
    total = tl.zeros(at.shape, tl.float32)
    if tl.load(ticket) != 0:
        number = tl.load(ticket + 1)
        for worker in range(workers):
            polls, is_waiting = tl.zeros((), tl.int64), True
            while is_waiting:
                finished = tl.load(channel.finished + worker * report_stride, volatile=True)
                lost = tl.load(channel.lost, volatile=True)
                polls += 1
                is_waiting = (finished != number) & (lost == 0) & (polls < most_polls)
            _fence()
            total += tl.load(channel.sums + tl.cast(worker, tl.int64) * worker_stride + at, mask, 0, volatile=True)
    return total
