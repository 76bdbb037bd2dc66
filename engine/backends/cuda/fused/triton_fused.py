"""Launches the fused kernels, on torch's current device and stream."""

from typing import Any

import torch
from triton import cdiv, next_power_of_2

from engine.backends.cuda.attention.cache import LayerCache, Placed
from engine.backends.cuda.fused import kernels, signal_kernels
from engine.backends.cuda.fused.interface import Job, MappedChannel, Norm, RopeRows, Sum
from engine.backends.cuda.rowwise.triton_rowwise import VALUES, warps_for
from ktcore.description import Rope

_DIVIDED_TOKENS = 16  # at a time
_FEWEST_BINS = 32  # of a histogram, which has a bin for each thread of a warp


class TritonFused:
    def rope_and_cache(
        self,
        queries: RopeRows,
        keys: RopeRows,
        values: torch.Tensor | None,
        rope: Rope,
        frequencies: torch.Tensor,
        positions: torch.Tensor,
        metadata: Placed,
        cache: LayerCache,
    ) -> torch.Tensor:
        is_dense_gqa = not (cache.shape.latent or cache.shape.is_sparse)
        out = queries.values.new_empty(queries.values.shape, dtype=torch.float16 if is_dense_gqa else torch.float32)
        (query_tiles, *query_tile), (key_tiles, *key_tile) = _tiling(queries), _tiling(keys)
        angles = positions.contiguous(), rope.lag, frequencies if rope.size else None, float(rope.magnitude)
        tables = metadata.device
        kernels.rope_and_cache[len(out), query_tiles + key_tiles](
            *(out, _rope_arguments(queries), _rope_arguments(keys), None if values is None else values.contiguous()),
            *(
                (*angles, rope.size // 2),
                cache.data,
                cache.data.stride(0),
                tables.row_pages,
                tables.row_slots,
                query_tiles,
            ),
            *(cache.entries, keys.values.shape[1], rope.interleaved, bool(rope.axes), *query_tile, *key_tile),
        )
        return out

    def add_and_norm(self, total: Sum, norm: Norm | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        out = total.example.new_empty(total.example.shape, dtype=torch.float32)
        normed, block = torch.empty_like(out) if norm else out, next_power_of_2(out.shape[1])
        terms = tuple(rows.contiguous() for rows, _ in total.terms), tuple(float(each) for _, each in total.terms)
        kernels.add_and_norm[(len(out),)](
            *(out, normed, *terms, *(norm or (None, 0.0)), out.shape[1], *_job_arguments(total), block),
            num_warps=warps_for(block),
        )
        return out, normed

    def divide(
        self, ids: torch.Tensor, is_real: torch.Tensor | None, places: torch.Tensor, load: torch.Tensor
    ) -> torch.Tensor:
        return _divide(ids, is_real, places, load, (None, None, 0, None, None, 0, 0, 0), ids.shape[1], 1)

    def submit(
        self,
        ids: torch.Tensor,
        is_real: torch.Tensor | None,
        places: torch.Tensor,
        load: torch.Tensor,
        channel: MappedChannel,
        layer: int,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
    ) -> tuple[torch.Tensor, Job]:
        ticket, width, choices = ids.new_empty(2), x.shape[1], channel.ids.shape[1]
        job = (
            channel,
            ticket,
            layer,
            x.contiguous(),
            topk_weights.contiguous(),
            width,
            channel.inputs.stride(0),
            choices,
        )
        return _divide(ids, is_real, places, load, job, choices, width), Job(channel, ticket, x)


def _divide(
    ids: torch.Tensor,
    is_real: torch.Tensor | None,
    places: torch.Tensor,
    load: torch.Tensor,
    job: tuple[Any, ...],
    choices: int,
    width: int,
) -> torch.Tensor:
    on_card, bins = ids.new_empty(ids.shape), max(_FEWEST_BINS, next_power_of_2(len(load)))
    signal_kernels.divide[(1,)](
        *(on_card, ids.contiguous(), is_real, places, load, *ids.shape, len(load), *job),
        *(_DIVIDED_TOKENS, next_power_of_2(choices), bins, next_power_of_2(width)),
        num_warps=8,
    )
    return on_card


def _tiling(rows: RopeRows) -> tuple[int, int, int]:
    """The number of tiles in a token's row, and a tile's heads and columns."""
    heads, block = rows.values.shape[1] // rows.head_size, next_power_of_2(rows.head_size)
    at_once = min(max(1, VALUES // block), next_power_of_2(heads))
    return cdiv(heads, at_once), at_once, block


def _rope_arguments(rows: RopeRows) -> tuple[Any, ...]:
    norm = (rows.norm.weight, len(rows.norm.weight), rows.norm.epsilon) if rows.norm else (None, 0, 0.0)
    return rows.values.contiguous(), rows.values.shape[1] // rows.head_size, rows.head_size, rows.offset, *norm


def _job_arguments(total: Sum) -> tuple[Any, ...]:
    if total.job is None:
        return None, None, 0.0, 0, 0, 0, 0, 0
    channel, ticket, _, most_polls = total.job
    strides = channel.sums.stride(0), channel.finished.stride(0), channel.sums.stride(1)
    return channel, ticket, float(total.job_factor), most_polls, len(channel.sums), *strides
