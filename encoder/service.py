"""Does what the calls ask, with the loaded models: which lane each piece of work runs in, and in what batches."""

import hashlib
import io
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from encoder.interface import TextEncoder, TextInput, VisionTower
from encoder.lanes import Lane
from encoder.row_cache import RowCache, Rows
from ktcore.encoder_messages import (
    Call,
    Describe,
    Embed,
    Encode,
    EncoderInfo,
    ImageLayout,
    Rerank,
    TextEncoderKind,
)
from ktcore.errors import UserError

# The engine's threads spin, so a busy engine never yields its cores. At this niceness the kernel gives us a quarter
# of a core that both want: a step takes a third longer, and an image four times as long. At 19 we would get 1.4%.
_NICENESS = 5
_BATCH_TOKENS_ON_CPU, _BATCH_TOKENS_ON_CARD = 2048, 16384  # padding included; clients take turns batch by batch
_TOKENIZING_SECONDS = 0.02  # in one turn
_WARM_UP_PIXELS = (64, 64)


class Computed(NamedTuple):
    rows: Rows
    num_tokens: int = 0
    was_cached: bool = False


class Service:
    """Owns the models, the lanes and the cache. A model is in `models` only once it has run."""

    def __init__(self, cache_bytes: int) -> None:
        self.models: dict[str, EncoderInfo] = {}
        self._towers: dict[str, VisionTower] = {}
        self._text_encoders: dict[str, TextEncoder] = {}
        self._cache = RowCache(cache_bytes)
        self._describing, self._tokenizing = Lane("describe"), Lane("tokenize")
        self._images, self._texts = Lane("images", _NICENESS), Lane("texts", _NICENESS)

    async def add_tower(self, name: str, tower: VisionTower, device: str) -> None:
        file = io.BytesIO()
        Image.linear_gradient("L").resize(_WARM_UP_PIXELS).save(file, "PNG")
        layout = await self._describing.run((), partial(_describe, tower, file.getvalue()))
        rows = await self._images.run((), partial(_encode, tower, Encode(file.getvalue(), layout.digest)))
        if len(rows) != layout.num_rows:
            raise UserError(f"its vision tower gave {len(rows)} rows for an image of {layout.num_rows} tokens")
        self._towers[name] = tower
        self.models[name] = EncoderInfo("tower", device, rows.shape[1], identity=tower.identity)

    async def add_text_encoder(self, name: str, kind: TextEncoderKind, model: TextEncoder, device: str) -> None:
        task = Embed(["Hello"], truncate=True) if kind == "embedder" else Rerank("Hello", ["Hello"], truncate=True)
        computed = await self._run_texts(model, task, (), device)
        self._text_encoders[name] = model
        self.models[name] = EncoderInfo(kind, device, computed.rows.shape[1], model.context_length)

    async def answer(self, call: Call) -> ImageLayout | Computed:
        task, client = call.task, call.client
        if call.model not in (self._towers if isinstance(task, Describe | Encode) else self._text_encoders):
            raise UserError("it has not loaded this model; give it the gateway's settings, and restart it")
        if isinstance(task, Embed | Rerank):
            return await self._run_texts(self._text_encoders[call.model], task, client, self.models[call.model].device)
        tower = self._towers[call.model]
        if isinstance(task, Describe):
            return await self._describing.run(client, partial(_describe, tower, task.image))
        encode = partial(self._images.run, client, partial(_encode, tower, task))
        rows, was_cached = await self._cache.get(task.digest, encode)
        return Computed(rows, was_cached=was_cached)

    def has_advanced(self) -> bool:
        """False while any lane is stuck where it was at the last call."""
        verdicts = [lane.has_advanced() for lane in (self._describing, self._tokenizing, self._images, self._texts)]
        return all(verdicts)

    async def _run_texts(
        self, model: TextEncoder, task: Embed | Rerank, client: Sequence[str], device: str
    ) -> Computed:
        """Calls never share a batch, so that a text's last bits do not depend on who else is asking."""
        inputs, pending = [], _tokenize(model, task)
        while some := await self._tokenizing.run(client, partial(_for_one_turn, pending)):
            inputs += some
        order, parts = [], []
        for batch in _batches(inputs, _BATCH_TOKENS_ON_CPU if device == "cpu" else _BATCH_TOKENS_ON_CARD):
            parts.append(_checked(await self._texts.run(client, partial(model.run, [inputs[i] for i in batch]))))
            order += batch
        rows = np.concatenate(parts)[np.argsort(order)] if parts else np.empty((0, 1), np.float32)
        return Computed(rows, sum(len(each.tokens) for each in inputs))


def _tokenize(model: TextEncoder, task: Embed | Rerank) -> Iterator[TextInput]:
    """A generator, so that none of the work is done before its first turn."""
    yield from model.tokenize(task)


def _for_one_turn(pending: Iterator[TextInput]) -> list[TextInput]:
    inputs, deadline = [], time.monotonic() + _TOKENIZING_SECONDS
    for each in pending:
        inputs.append(each)
        if time.monotonic() > deadline:
            break
    return inputs


def _batches(inputs: Sequence[TextInput], max_tokens: int) -> Iterator[list[int]]:
    """Indices of inputs of like length, which need little padding."""
    order, start = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].tokens)), 0
    while start < len(order):
        count = max(1, max_tokens // max(1, len(inputs[order[start]].tokens)))
        yield order[start : start + count]
        start += count


def _digest(tower: VisionTower, image: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(image).digest() + tower.identity).digest()


def _describe(tower: VisionTower, image: bytes) -> ImageLayout:
    return ImageLayout(_digest(tower, image), *tower.describe(image))


def _encode(tower: VisionTower, task: Encode) -> Rows:
    if _digest(tower, task.image) != task.digest:
        raise UserError("the vision tower has been replaced since the request began; send it again")
    return _checked(tower.encode(task.image))


def _checked(rows: Rows) -> Rows:
    if not np.isfinite(rows).all():
        raise UserError("the model gave NaN or infinite values; its weights may be damaged")
    return np.ascontiguousarray(rows, np.float32)
