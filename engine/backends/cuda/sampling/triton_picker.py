"""Picks tokens in one launch, with a program for each row and no sort.

Think of a row's tokens lined up best first, each as wide as its weight. Top-k, top-p and min-p each cut the line short,
and the pick is the token at a uniform point of what is left. All four need only the token at some distance along the
line, which a radix select finds. The select runs on a shortlist, so the whole row is read only three or four times.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl

from engine.backends.cuda.sampling import interface

_LANES = 4096
_TILE = 256
_WARPS = 16

NOT_FINITE = tl.constexpr(interface.NOT_FINITE)
UNITS_PER_WEIGHT = tl.constexpr(interface.UNITS_PER_WEIGHT)
NO_LOGIT = tl.constexpr(float("-inf"))
LOWEST_KEY = tl.constexpr(-(2**31))


class TritonPicker:
    def __init__(self, lanes: int = _LANES, tile: int = _TILE) -> None:
        self._lanes, self._tile = lanes, tile

    def pick(self, logits: torch.Tensor, adjusted: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
        rows, size = logits.shape
        tokens = torch.empty(rows, dtype=torch.int64, device=logits.device)
        shortlists = logits.new_empty(rows, max(size, self._lanes))
        pick_tokens[(rows,)](
            *(logits, adjusted, settings, shortlists, tokens, size, shortlists.stride(0)),
            LANES=self._lanes,
            TILE=self._tile,
            num_warps=_WARPS,
        )
        return tokens


@triton.jit(do_not_specialize_on_alignment=["logits", "adjusted"])  # they may start at any row of a graph's
def pick_tokens(logits, adjusted, settings, shortlists, tokens, size, stride, LANES: tl.constexpr, TILE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row, shortlist, settings = adjusted + index * size, shortlists + index * stride, settings + index * 5
    temperature, top_k = tl.load(settings).to(tl.float32), tl.load(settings + 1).to(tl.int64)
    top_p, min_p, uniform = tl.load(settings + 2), tl.load(settings + 3).to(tl.float32), tl.load(settings + 4)

    lane_peaks, num_allowed, num_spoilt = _survey(logits + index * size, row, size, LANES)
    peak, top_k = tl.max(lane_peaks), tl.where(top_k < num_allowed, top_k, 0)
    if num_spoilt > 0:
        token = tl.full((), NOT_FINITE, tl.int32)
    elif temperature == 0:
        token = _find_tie(row, size, peak, tl.zeros((), tl.int64), LANES)
    elif (top_k == 0) & (top_p >= 1):
        total = _weigh(row, size, NO_LOGIT, peak, temperature, min_p, LANES)
        token = _find_by_id(row, size, _point(total, uniform), peak, temperature, min_p, LANES)
    else:
        tl.store(shortlist + tl.arange(0, LANES), lane_peaks)
        tl.debug_barrier()
        count, total = _make_shortlist(row, size, shortlist, top_k, top_p, peak, temperature, LANES, TILE)
        if top_p < 1:
            wanted = _share(total, top_p)
            last, before = _select(shortlist, count, wanted, peak, temperature, False, TILE)
            width = _width(last, peak, temperature)
            total = before + (wanted - before + width - 1) // width * width
        if min_p > 0:
            total = tl.minimum(total, _weigh(shortlist, count, NO_LOGIT, peak, temperature, min_p, LANES))
        point = _point(total, uniform)
        picked, before = _select(shortlist, count, point + 1, peak, temperature, False, TILE)
        token = _find_tie(row, size, picked, (point - before) // _width(picked, peak, temperature), LANES)
    tl.store(tokens + index, token)


@triton.jit
def _survey(logits, row, size, LANES: tl.constexpr):
    """The best of every LANES-th token, how many tokens are not barred, and how many logits are not finite."""
    lane_peaks = tl.full((LANES,), NO_LOGIT, tl.float32)
    allowed, spoilt = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    for first in range(0, size, LANES):
        ids = first + tl.arange(0, LANES)
        values = tl.load(row + ids, ids < size, NO_LOGIT)
        lane_peaks = tl.maximum(lane_peaks, values)
        allowed += (values > NO_LOGIT).to(tl.int32)
        spoilt += tl.where(tl.abs(tl.load(logits + ids, ids < size, 0.0)) < -NO_LOGIT, 0, 1)
    return lane_peaks, tl.sum(allowed), tl.sum(spoilt)


@triton.jit
def _make_shortlist(row, size, shortlist, top_k, top_p, peak, temperature, LANES: tl.constexpr, TILE: tl.constexpr):
    """Replaces the lanes' peaks with the logits that top-k and top-p may keep. Returns their count, and top-k's weight.

    The peaks are some of the row's logits, so a cut that keeps enough of them keeps enough of the row. The best tokens
    seldom share a lane, so it also keeps few more than it must.
    """
    if top_k > 0:
        bound, _ = _select(shortlist, LANES, top_k, peak, temperature, True, TILE)
        count = _copy_from(row, size, bound, shortlist, LANES)
        last, num_before = _select(shortlist, count, top_k, peak, temperature, True, TILE)
        total = _weigh(shortlist, count, last, peak, temperature, 0.0, LANES)
        total += (top_k - num_before) * _units(last, peak, temperature, 0.0)
    else:
        total = _weigh(row, size, NO_LOGIT, peak, temperature, 0.0, LANES)
        bound, _ = _select(shortlist, LANES, _share(total, top_p), peak, temperature, False, TILE)
        count = _copy_from(row, size, bound, shortlist, LANES)
    return count, total


@triton.jit
def _select(values, count, wanted, peak, temperature, BY_COUNT: tl.constexpr, TILE: tl.constexpr):
    """The logit at which the weight or the count of the best first reaches `wanted`, and that of all better ones.

    It settles four bits of the logit's key in each round. If `wanted` is never reached, the logit is minus infinity.
    """
    key, before = tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64)
    for turn in range(8):
        shift = 28 - 4 * turn
        pivots = (key + (tl.arange(0, 16).to(tl.int64) << shift)).to(tl.int32)
        sums = tl.zeros((TILE, 16), tl.int64)
        for first in range(0, count, TILE):
            places = first + tl.arange(0, TILE)
            some = tl.load(values + places, places < count, NO_LOGIT)
            amounts = (some > NO_LOGIT).to(tl.int64) if BY_COUNT else _units(some, peak, temperature, 0.0)
            sums += tl.where(_key_of(some)[:, None] >= pivots[None, :], amounts[:, None], 0)
        reached = tl.sum(sums, 0)
        key += tl.maximum(tl.sum((reached >= wanted).to(tl.int64)) - 1, 0) << shift
        before = tl.maximum(before, tl.max(tl.where(reached < wanted, reached, 0)))
    magnitude = tl.abs(key).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(key == LOWEST_KEY, NO_LOGIT, tl.where(key < 0, -magnitude, magnitude)), before


@triton.jit
def _copy_from(row, size, bound, shortlist, LANES: tl.constexpr):
    """Copies the logits that are not barred and not below the bound, and returns their count."""
    count = tl.zeros((), tl.int32)
    tl.debug_barrier()  # every thread has read what the shortlist held
    for first in range(0, size, LANES):
        ids = first + tl.arange(0, LANES)
        values = tl.load(row + ids, ids < size, NO_LOGIT)
        is_kept = (values >= bound) & (values > NO_LOGIT)
        tl.store(shortlist + count + tl.cumsum(is_kept.to(tl.int32), 0) - 1, values, is_kept)
        count += tl.sum(is_kept.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit
def _weigh(values, count, bound, peak, temperature, min_p, LANES: tl.constexpr):
    """The weight of the logits above the bound that min-p keeps."""
    sums = tl.zeros((LANES,), tl.int64)
    for first in range(0, count, LANES):
        places = first + tl.arange(0, LANES)
        some = tl.load(values + places, places < count, NO_LOGIT)
        sums += tl.where(some > bound, _units(some, peak, temperature, min_p), 0)
    return tl.sum(sums)


@triton.jit
def _find_tie(row, size, logit, num_skipped, LANES: tl.constexpr):
    """Among the tokens with this logit, by id, the one after `num_skipped` others."""
    first, token = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while (first < size) & (num_skipped >= 0):
        ids = first + tl.arange(0, LANES)
        is_tie = (tl.load(row + ids, ids < size, NO_LOGIT) == logit) & (ids < size)
        token, num_skipped = _advance(is_tie.to(tl.int32), ids, token, num_skipped)
        first += LANES
    return token


@triton.jit
def _find_by_id(row, size, point, peak, temperature, min_p, LANES: tl.constexpr):
    """The token at this point, with the tokens lined up by id."""
    first, token = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while (first < size) & (point >= 0):
        ids = first + tl.arange(0, LANES)
        units = _units(tl.load(row + ids, ids < size, NO_LOGIT), peak, temperature, min_p)
        token, point = _advance(units, ids, token, point)
        first += LANES
    return token


@triton.jit
def _advance(widths, ids, token, distance):
    """Walks over some tokens. Returns the last one with a width that starts within the distance, and what is left."""
    total = tl.sum(widths)
    if total > 0:
        token = tl.max(tl.where((widths > 0) & (tl.cumsum(widths, 0) - widths <= distance), ids, 0))
    return token, distance - total


@triton.jit
def _key_of(values):
    """An integer that orders as the float does, with both zeros equal."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _units(values, peak, temperature, min_p):
    weights = tl.exp((values - peak) / temperature)  # the best token's is 1
    return tl.where(weights >= min_p, tl.ceil(weights * UNITS_PER_WEIGHT), 0.0).to(tl.int64)


@triton.jit
def _width(logit, peak, temperature):
    return tl.maximum(_units(logit, peak, temperature, 0.0), 1)


@triton.jit
def _share(total, top_p):
    return tl.minimum(tl.maximum(tl.ceil(total.to(tl.float64) * top_p).to(tl.int64), 1), total)


@triton.jit
def _point(total, uniform):
    return tl.minimum((total.to(tl.float64) * uniform).to(tl.int64), total - 1)
