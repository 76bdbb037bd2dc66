"""The Triton kernels of the row operations. A program takes a few heads, or a few tokens, whole."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from engine.backends.cuda.rowwise import torch_rowwise

LOWEST_RANK = tl.constexpr(torch_rowwise.LOWEST_RANK)
EXCLUDED = tl.constexpr(float("-inf"))


@triton.jit(do_not_specialize=["heads"])
def rms_norm(
    out, x, weight, heads, head_size, size, epsilon, WEIGHT_ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr
):
    head = tl.program_id(0) * HEADS + tl.arange(0, HEADS).to(tl.int64)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, mask = head * head_size + column, (head < heads) & (column < head_size)
    values = tl.load(x + at, mask, other=0).to(tl.float32)
    mean_square = tl.sum(tl.where(column < size, values * values, 0), 1, keep_dims=True) / size
    if WEIGHT_ROWS > 1:
        weight += head % WEIGHT_ROWS * size
    normal = values * tl.rsqrt(mean_square + epsilon) * tl.load(weight + column, column < size, other=0)
    tl.store(out + at, tl.where(column < size, normal, values), mask)


@triton.jit
def rope_partners(place, pairs, INTERLEAVED: tl.constexpr):
    """For places in a head's rotated part: whether each is within it, its pair, and how far on its partner lies."""
    if INTERLEAVED:
        pair, distance = place >> 1, 1 - 2 * (place & 1)
    else:
        pair, distance = tl.where(place >= pairs, place - pairs, place), tl.where(place >= pairs, -pairs, pairs)
    return (place >= 0) & (place < 2 * pairs), pair, distance


@triton.jit
def rope_angles(positions, token, lag, frequencies, pair, pairs, is_turned, MROPE: tl.constexpr):
    """With M-RoPE a token has three positions, and each pair's axis, which picks one, follows the frequencies."""
    if MROPE:
        axis = tl.load(frequencies + pairs + pair, is_turned, other=0).to(tl.int32)
        position = tl.load(positions + 3 * token + axis)
    else:
        position = (tl.load(positions + token) - lag).to(tl.float32)
    return position * tl.load(frequencies + pair, is_turned, other=0)


@triton.jit
def turn(values, partners, distance, angle):
    return values * tl.cos(angle) + tl.where(distance < 0, partners, -partners) * tl.sin(angle)


@triton.jit(do_not_specialize=["positions", "lag", "heads"])
def rope(
    out,
    x,
    positions,
    lag,
    frequencies,
    magnitude,
    heads,
    head_size,
    offset,
    pairs,
    INTERLEAVED: tl.constexpr,
    MROPE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Programs are (token, heads), so that an angle is worked out once for several heads."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    is_turned, pair, distance = rope_partners(column - offset, pairs, INTERLEAVED)
    angle = rope_angles(positions, token, lag, frequencies, pair, pairs, is_turned, MROPE)
    at, mask = (token * heads + head) * head_size + column, (head < heads) & (column < head_size)
    values = tl.load(x + at, mask, other=0).to(tl.float32)
    partners = tl.load(x + at + distance, mask & is_turned, other=0).to(tl.float32)
    tl.store(out + at, tl.where(is_turned, turn(values, partners, distance, angle) * magnitude, values), mask)


@triton.jit
def _softplus(x):
    """A small term's logarithm comes from its series, because adding 1 to it would round it away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _best(ranks, index, axis: tl.constexpr):
    """The highest rank along an axis, and the first index that has it."""
    peak = tl.max(ranks, axis, keep_dims=True)
    return peak, tl.min(tl.where(ranks == peak, index, 1 << 30), axis, keep_dims=True)


@triton.jit
def _exclude_weak_groups(ranks, member, group, voters, active_groups):
    group_scores, unused = tl.full((ranks.shape[0], ranks.shape[1], 1), 0, tl.float32), ranks
    for _ in range(voters):
        peak, voter = _best(unused, member, 2)
        group_scores += peak
        unused = tl.where(member == voter, EXCLUDED, unused)
    for _ in range(active_groups):
        group_scores = tl.where(group == _best(group_scores, group, 1)[1], EXCLUDED, group_scores)
    return tl.where(group_scores == EXCLUDED, ranks, EXCLUDED)


@triton.jit(do_not_specialize=["tokens"])
def route(
    ids,
    topk_weights,
    logits,
    bias,
    expert_scales,
    hashed,
    tokens,
    groups,
    members,
    voters,
    active_groups,
    active,
    scale,
    SCORING: tl.constexpr,
    NORMALISE: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    ACTIVE: tl.constexpr,
):
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    place = tl.arange(0, GROUPS * MEMBERS)[None, :]
    expert = place // MEMBERS * members + place % MEMBERS
    exists = (place // MEMBERS < groups) & (place % MEMBERS < members)
    scores = tl.load(logits + tl.minimum(token, tokens - 1) * groups * members + expert, exists, other=EXCLUDED)
    scores = scores.to(tl.float32)
    if SCORING == "sigmoid":
        scores = 1 / (1 + tl.exp(-scores))
    elif SCORING == "sqrt_softplus":
        scores = tl.sqrt(_softplus(scores))
    else:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    ranks = scores if bias is None else scores + tl.load(bias + expert, exists, other=0)
    ranks = tl.where(exists, tl.where(ranks > LOWEST_RANK, ranks, LOWEST_RANK), EXCLUDED)
    if GROUPS > 1:
        member, group = tl.arange(0, MEMBERS)[None, None, :], tl.arange(0, GROUPS)[None, :, None]
        grouped = tl.reshape(ranks, (TOKENS, GROUPS, MEMBERS))
        ranks = tl.reshape(_exclude_weak_groups(grouped, member, group, voters, active_groups), ranks.shape)
    slot = tl.arange(0, ACTIVE)[None, :]
    chosen, weights = tl.full((TOKENS, ACTIVE), 0, tl.int32), tl.full((TOKENS, ACTIVE), 0, tl.float32)
    for choice in range(active):
        if hashed is None:
            best = _best(ranks, expert, 1)[1]
        else:
            best = tl.load(hashed + tl.minimum(token, tokens - 1) * active + choice).to(tl.int32)
        is_best = exists & (expert == best)
        chosen = tl.where(slot == choice, best, chosen)
        weights = tl.where(slot == choice, tl.sum(tl.where(is_best, scores, 0), 1, keep_dims=True), weights)
        ranks = tl.where(is_best, EXCLUDED, ranks)
    if NORMALISE:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + chosen)
    at, mask = token * active + slot, (token < tokens) & (slot < active)
    tl.store(ids + at, chosen, mask)
    tl.store(topk_weights + at, weights * scale, mask)


@triton.jit
def gate(out, x, gates, count, SILU: tl.constexpr, WIDTH: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    logits = tl.load(gates + at, at < count, other=0).to(tl.float32)
    factors = (logits if SILU else 1.0) / (1 + tl.exp(-logits))
    tl.store(out + at, tl.load(x + at, at < count, other=0).to(tl.float32) * factors, at < count)


@triton.jit
def add(out, x, y, scale, count, WIDTH: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    total = tl.load(x + at, at < count).to(tl.float32) + scale * tl.load(y + at, at < count).to(tl.float32)
    tl.store(out + at, total, at < count)
