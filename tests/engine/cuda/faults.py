"""Kernels with the faults that kernels really have."""

import copy
from dataclasses import replace

import torch

from engine.backends.cuda.attention import TorchAttention, torch_attention
from engine.backends.cuda.fused.triton_fused import TritonFused
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.recurrence import TorchRecurrence
from engine.backends.cuda.rowwise.torch_rowwise import TorchRowwise
from engine.backends.cuda.sampling import TorchPicker
from engine.backends.cuda.self_check.libraries import Libraries
from engine.backends.cuda.sparse import TorchSparse
from engine.placement.capacity import PAGE_SIZE
from ktcore.description import Clamp


class WithFault(Libraries):
    """The given libraries' kernels are torch's with a fault, and the others' are torch's own."""

    def __init__(self, faulty, libraries=("FlashInfer", "Triton", "general Triton")):
        self._faulty, self._libraries = faulty, libraries

    def _build(self, library, sound, *arguments):
        return (self._faulty if library in self._libraries and issubclass(self._faulty, sound) else sound)(*arguments)

    def attention(self, library, heads):
        return self._build(library, TorchAttention, heads)

    def sparse(self, library):
        return self._build(library, TorchSparse)

    def recurrence(self, library):
        return self._build(library, TorchRecurrence)

    def matmul(self, library):
        return self._build(library, TorchMatmul)

    def fused(self, library):
        return None if library == "torch" else self._build(library, TritonFused)

    def picker(self, library):
        return self._build(library, TorchPicker)

    def rowwise(self, library):
        return self._build(library, TorchRowwise)


class DoesNotCompile(TorchAttention):
    def plan(self, metadata):
        raise RuntimeError("Could not find nvcc\n" + "and more\n" * 1000)


class ReadsWholePages(TorchAttention):
    """Masks the scores, but still multiplies the stale values by their weight of zero."""

    def attend(self, metadata, *arguments):
        lengths = metadata.device.lengths.clone()
        metadata.device.lengths.copy_(-(-lengths // PAGE_SIZE) * PAGE_SIZE)
        out = super().attend(metadata, *arguments)
        metadata.device.lengths.copy_(lengths)
        return out


class SeesOneTokenAhead(TorchAttention):
    def _attend_block(self, metadata, cache, block, *inputs):
        metadata.device.positions[block.rows][:-1] += not metadata.is_decode
        return super()._attend_block(metadata, cache, block, *inputs)


class LosesLongContexts(TorchAttention):
    def _attend_block(self, metadata, cache, block, *inputs):
        return super()._attend_block(metadata, cache, torch_attention._Block(*block[:2], block.pages[:16]), *inputs)


class KeepsABucketsFirstLengths(TorchAttention):
    first = None

    def plan(self, metadata):
        if metadata.is_bucket:
            self.first = metadata.device.positions.clone() if self.first is None else self.first
            metadata.device.positions.copy_(self.first)


class ForgetsTheSinks(TorchAttention):
    def attend(self, *arguments):
        return super().attend(*arguments[:-1])


class HasAWiderWindow(TorchAttention):
    def _attend_block(self, metadata, cache, *rest):
        wider = copy.copy(cache)
        wider.shape = replace(cache.shape, window=cache.shape.window and cache.shape.window + 1)
        return super()._attend_block(metadata, wider, *rest)


class SharesKeysAmongNeighbours(TorchRecurrence):
    def delta_rule(self, metadata, states, net, *rest):
        return super().delta_rule(metadata, states, replace(net, heads_are_tiled=False), *rest)


class ReadsTheSlotOfAFreshChunk(TorchRecurrence):
    def delta_rule(self, metadata, *rest):
        metadata.device.sources.clamp_(min=0)
        return super().delta_rule(metadata, *rest)


class ConvolvesWithTheSlotOfAFreshChunk(TorchRecurrence):
    def convolve(self, metadata, *rest):
        sources = metadata.device.sources.clone()
        metadata.device.sources.clamp_(min=0)
        out = super().convolve(metadata, *rest)
        metadata.device.sources.copy_(sources)
        return out


class KeepsPaddingInTheLastSlot(TorchRecurrence):
    def delta_rule(self, metadata, states, *rest):
        return super().delta_rule(metadata, states[:-1], *rest)


class IgnoresTheLimit(TorchMatmul):
    def experts(self, *arguments):
        return super().experts(*arguments[:-1], arguments[-1]._replace(clamp=Clamp(1e9, 1.702)))


class ForgetsTheLastBias(TorchMatmul):
    def experts(self, *arguments):
        return super().experts(*arguments[:-1], arguments[-1]._replace(down_bias=None))


class GatesBySigmoid(TorchRowwise):
    def gate(self, x, gates, function):
        return super().gate(x, gates, "sigmoid")


class DropsTheLastColumn(TorchMatmul):
    def linear(self, x, matrices, bias=None, dtype=torch.float32):
        x = x.clone()
        x[:, matrices.columns - 1] *= len(x) == 1  # only when tiled
        return super().linear(x, matrices, bias, dtype)


class ForgetsTheBias(TorchMatmul):
    def linear(self, x, matrices, bias=None, dtype=torch.float32):
        return super().linear(x, matrices, None, dtype)


class ReadsTheRowBefore(TorchMatmul):
    def embed(self, table, tokens):
        return super().embed(table, (tokens - 1).clamp(min=0))


class SwapsGateAndUp(TorchMatmul):
    def feed_forward(self, x, gate, up, down, extras):
        return super().feed_forward(x, up, gate, down, extras)


class RunsAbsentExperts(TorchMatmul):
    def experts(self, x, gate, up, down, ids, shares, extras):
        return super().experts(x, gate, up, down, ids.clamp(min=0), shares, extras)


class NormalisesOnlyOneHead(TorchRowwise):
    def rms_norm(self, x, weight, epsilon, head_size=None):
        return super().rms_norm(x, weight, epsilon)


class PairsTheWrongValues(TorchRowwise):
    def rope(self, x, positions, frequencies, rope, *where):
        return super().rope(x, positions, frequencies, replace(rope, interleaved=False), *where)


class IgnoresGroups(TorchRowwise):
    def route(self, logits, rule, *others):
        return super().route(logits, replace(rule, active_groups=rule.groups), *others)


class LosesARow(TorchRowwise):
    def add(self, x, y, scale):
        return super().add(x, y, scale)[:1]


class PrefersLaterTies(TorchSparse):
    def _scores(self, *arguments):
        scores = super()._scores(*arguments)
        return scores + torch.arange(scores.shape[2]) / 1024


class ForgetsThePositionBias(TorchSparse):
    def compress(self, view, compressor, position_bias):
        return super().compress(view, compressor, 0 * position_bias)


class AttendsDensely(TorchSparse):
    def attend_sparse(self, views, *rest):
        return super().attend_sparse([view._replace(selection=None) for view in views], *rest)


class HasOnlyFourTaps(TorchRecurrence):
    def convolve(self, metadata, states, weights, x):
        taps = weights.view(x.shape[1], -1).clone()
        taps[:, :-4] = 0
        return super().convolve(metadata, states, taps.flatten(), x)


class AveragesTheStreams(TorchRowwise):
    def merge_streams(self, streams, count, weights):
        return super().merge_streams(streams, count, None)


class TransposesTheMixing(TorchRowwise):
    def spread(self, x, count, weights, streams, mixing):
        return super().spread(x, count, weights, streams, mixing.view(-1, count, count).mT.flatten(1))


class StopsSinkhornEarly(TorchRowwise):
    def stream_weights(self, logits, rule, *vectors):
        return super().stream_weights(logits, replace(rule, iterations=1), *vectors)


class ForgetsTheKeysNorm(TritonFused):
    def rope_and_cache(self, queries, keys, *rest):
        return super().rope_and_cache(queries, keys._replace(norm=None), *rest)


class DropsTheLastTerm(TritonFused):
    def add_and_norm(self, total, norm=None):
        return super().add_and_norm(total._replace(terms=total.terms[:2]), norm)


class CountsPadding(TritonFused):
    def divide(self, ids, is_real, places, load):
        return super().divide(ids, None, places, load).where(is_real, -1)


class ForgetsTopP(TorchPicker):
    def pick(self, logits, adjusted, settings):
        return super().pick(logits, adjusted, settings.index_fill(1, torch.tensor(2), 1))


class MissesANan(TorchPicker):
    def pick(self, logits, adjusted, settings):
        return super().pick(logits.nan_to_num(), adjusted, settings)


FAULTS = [
    ("sampling", ForgetsTopP, "picked token"),
    ("sampling", MissesANan, "for finite"),
    ("fused", ForgetsTheKeysNorm, "off by"),
    ("fused", DropsTheLastTerm, "off by"),
    ("fused", CountsPadding, "miscounts"),
    ("sparse_attention", PrefersLaterTies, "other entries"),
    ("sparse_attention", ForgetsThePositionBias, "off by"),
    ("sparse_attention", AttendsDensely, "off by"),
    ("delta_net", HasOnlyFourTaps, "off by"),
    ("merge_streams", AveragesTheStreams, "off by"),
    ("spread", TransposesTheMixing, "off by"),
    ("stream_weights", StopsSinkhornEarly, "off by"),
    ("attention", DoesNotCompile, "RuntimeError: Could not find nvcc"),
    ("attention", ReadsWholePages, "not finite"),
    ("attention", SeesOneTokenAhead, "off by"),
    ("attention", LosesLongContexts, "off by"),
    ("attention", KeepsABucketsFirstLengths, "off by"),
    ("attention", ForgetsTheSinks, "off by"),
    ("attention", HasAWiderWindow, "off by"),
    ("delta_net", SharesKeysAmongNeighbours, "off by"),
    ("delta_net", ReadsTheSlotOfAFreshChunk, "not finite"),
    ("delta_net", KeepsPaddingInTheLastSlot, "no chunk named"),
    ("delta_net", ConvolvesWithTheSlotOfAFreshChunk, "not finite"),
    ("experts", IgnoresTheLimit, "off by"),
    ("experts", ForgetsTheLastBias, "off by"),
    ("gate", GatesBySigmoid, "off by"),
    ("linear", DropsTheLastColumn, "off by"),
    ("linear", ForgetsTheBias, "off by"),
    ("embed", ReadsTheRowBefore, "off by"),
    ("feed_forward", SwapsGateAndUp, "off by"),
    ("experts", RunsAbsentExperts, "off by"),
    ("rms_norm", NormalisesOnlyOneHead, "off by"),
    ("rope", PairsTheWrongValues, "off by"),
    ("route", IgnoresGroups, "off by"),
    ("add", LosesARow, "shape"),
]
