"""Runs a model in this process, and says how far rounding may move its logits."""

import json
import re
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine.backends.interface import Chunk
from engine.backends.reference.operations import ReferenceOperations
from engine.model import open_model
from engine.model.lookups import MAX_PRECEDING
from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.startup.backend import load_backend
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from tests.tiny_models import WINDOW

BACKENDS = ("reference", "cpu")

# The error that rounding can add to a logit, as a share of the largest logit. A tiny model's matrices keep the
# size of their input, so the errors of the roundings on a token's path add up and are not amplified.
# Float32: two layers of about eight sums, each of about 64 terms.
FLOAT32_ERROR = 2 * 8 * 64 * 2.0**-24
# The cpu backend also rounds a key and a value to float16 in each of two layers.
FLOAT16_CACHE_ERROR = FLOAT32_ERROR + 2 * 2 * 2.0**-11
FLOAT_ERRORS = {"reference": FLOAT32_ERROR, "cpu": FLOAT16_CACHE_ERROR}


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


PROMPT = random_tokens(56)  # well beyond the tiny models' original RoPE context


def open_path(path, **flags):
    settings = Settings(model=str(path), **flags)
    return open_model(settings, locate_model(settings))


def load(path, backend="cpu", *, pages=8, tokens=64, outputs=16, states=4, threads=1, **flags):
    """Window pages and state slots start out full of NaN."""
    settings, model = Settings(backend=backend, cpu_infer=threads, **flags), open_path(path, **flags)
    capacity = RigCapacity(pages, tokens, outputs, states=states)
    return poisoned(load_backend(settings, model, capacity, None))


@dataclass(frozen=True)
class RigCapacity(Capacity):
    """Enough for `chunk_of`."""

    states: int = 4

    def pool_size(self, spec):
        return {"paged": self.pages, "window": self.pages + 1, "state": self.states}[spec.kind]


def poisoned(backend):
    for spec, pool in backend.pools.items():
        for index in range(backend.capacity.pool_size(spec)) if spec.kind != "paged" else ():
            pool.write(index, np.full(pool.nbytes, 0xFF, np.uint8))
    return backend


def pools_of(backend, kind):
    return [pool for spec, pool in backend.pools.items() if spec.kind == kind]


def pages_of(backend):
    (pool,) = pools_of(backend, "paged")
    return pool


def copy_pages(source, target, moves):
    """`moves` has for each kind of cache the new number of each page."""
    for spec, pool in source.pools.items():
        for old, new in moves[spec.kind].items():
            pool.read(old, contents := np.empty(pool.nbytes, np.uint8))
            target.pools[spec].write(new, contents)


def chunk_of(tokens, start, pages, state=0, preceding=()):
    """A chunk for any tiny model, once `fitted` has picked its tables. It advances the state in its slot.

    Its window pages are its pages plus one, and each that is behind the window is page 0, which nothing writes.
    """
    first_needed = max(start + 1 - WINDOW, 0) // PAGE_SIZE
    window_pages = [0] * first_needed + [page + 1 for page in pages[first_needed:]]
    tables = {"paged": pages, "window": window_pages, "state": [state]}
    return Chunk(tokens, start, tables, [(len(tokens), state)], preceding[-MAX_PRECEDING:])


def fitted(backend, chunks):
    return [chunk._replace(tables=[chunk.tables[spec.kind] for spec in backend.pools]) for chunk in chunks]


def step_logits(backend, chunks):
    """For each chunk, the logits of all its tokens."""
    lengths = [len(chunk.tokens) for chunk in chunks]
    rows = np.array([row.copy() for row in backend.run(fitted(backend, chunks), list(range(sum(lengths))))])
    return np.split(rows, np.cumsum(lengths)[:-1])


def logits_in_chunks(backend, tokens, starts, pages=None):
    pages = pages or list(range(-(-len(tokens) // PAGE_SIZE)))
    spans = zip(starts, [*starts[1:], len(tokens)], strict=True)
    chunks = [chunk_of(tokens[start:end], start, pages, preceding=tokens[:start]) for start, end in spans]
    return np.concatenate([step_logits(backend, [chunk])[0] for chunk in chunks])


def prompt_logits(path, backend="cpu", **flags):
    """Two chunks of prefill, and then four steps of decode."""
    return logits_in_chunks(load(path, backend, **flags), PROMPT, [0, 21, 52, 53, 54, 55])


def assert_close(logits, expected, error):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=error * np.abs(expected).max(), equal_nan=False)


def assert_within_int8_rounding(path, expected, **flags):
    """The cpu backend rounds to int8 whatever meets a quantised weight. The reference shows what that costs."""
    multiply = ReferenceOperations.multiply

    def multiply_rounded(operations, x, weight, matrix):
        if weight.block_size > 1:
            blocks = x.unflatten(1, (-1, 32))
            steps = blocks.abs().amax(-1, keepdim=True) / 127
            x = ((blocks / steps).round() * steps).flatten(1)
        return multiply(operations, x, weight, matrix)

    def typical_error(logits):
        """A median, since rounding may tip a router's near tie, which changes that token's logits by any amount."""
        return np.median(np.abs(logits - expected).max(axis=1))

    with mock.patch.object(ReferenceOperations, "multiply", multiply_rounded):
        from_int8 = typical_error(prompt_logits(path, "reference", **flags))
    # Each side's roundings are a draw of the same noise, so their errors agree only roughly.
    limit = 1.5 * from_int8 + FLOAT16_CACHE_ERROR * np.abs(expected).max()
    assert typical_error(prompt_logits(path, "cpu", **flags)) <= limit


def assert_refused(path, cause, **flags):
    with pytest.raises(UserError) as refusal:
        open_path(path, **flags)
    message = str(refusal.value)
    assert str(path) in message
    assert re.search(cause, message), message
    assert "\n" not in message


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("engine")]


def edit_config(folder, *, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))


def read_weights(folder):
    return load_file(folder / "model.safetensors")


def write_weights(folder, weights):
    save_file({name: np.ascontiguousarray(values) for name, values in weights.items()}, folder / "model.safetensors")
