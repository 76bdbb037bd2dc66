"""The Python that a card waits for between two decode steps, and the Python that is hidden behind a step.

python -m benchmarks.step_overhead [--contexts 1000 32000] [--steps 300] [--host-embedding]

The engine's own loop, step runner and cuda backend serve one request over a real socket, with n-gram speculation, a
temperature and top-p. The attention is DeepSeek-V3's, planned by FlashInfer's own Python. The card's work costs
nothing, so no GPU is needed, and the figures are the CPU time of the engine's thread. They leave out what CUDA's own
calls take, and the expert cache's refills, since there are no workers.

For the figures of another commit, build a checkout of it, put that on PYTHONPATH, and run this file by its path.
"""

import argparse
import contextlib
import functools
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from unittest import mock

import numpy as np
import torch
import zmq

from engine import daemon
from engine.backends.cuda import graphs, measuring, startup
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.recurrence import TorchRecurrence
from engine.backends.cuda.rowwise.torch_rowwise import TorchRowwise
from engine.backends.cuda.self_check import Kernels, Shapes
from engine.backends.cuda.self_check.samples import SAMPLES, random_model
from engine.backends.cuda.sparse import TorchSparse
from engine.model import Model
from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.placement.routing_counts import RoutingCounts
from engine.speculation.drafters import MAX_DRAFT
from engine.startup.loading import LoadedModel
from ktcore.description import Dense, Experts
from ktcore.files.locate import ModelFiles
from ktcore.files.watch import ModelWatch
from ktcore.link import Connection, Listener
from ktcore.messages import Admission, Sampling, ScheduledChunk, Step, StepResult
from ktcore.settings import Settings

_VOCABULARY = 1024  # small, because here the card's side of sampling would count as the thread's time
_WIDTH = 256  # of all but attention. No width changes the Python of a step, and nor does the number of layers.
_SHARDS = 9  # of DeepSeek-R1's Q4_K_M, each of which is watched
_WARM_UP_STEPS = 40
_STEP_SECONDS = 0.003  # not counted. It is there so that the policy finds drafts worth verifying
_HOST_EMBEDDING = "- {match: {name: embed_tokens}, replace: {kwargs: {generate_device: cpu}}}"
_RTX_4090 = SimpleNamespace(
    major=8,
    minor=9,
    multi_processor_count=128,
    shared_memory_per_multiprocessor=100 << 10,
    shared_memory_per_block_optin=99 << 10,
)


class Overhead(NamedTuple):
    reply: str  # "new" seldom repeats its context, and "copied" repeats it in runs of 50 tokens
    context: int
    tokens_per_step: float
    median_wait_ms: float  # from the end of one step on the card to the launch of the next
    mean_wait_ms: float
    mean_hidden_ms: float  # from a step's launch to its end


class _Finished(Exception):
    pass


class _FreeCard:
    """A card whose graphs do nothing. It calls `on_launch` at a replay, and `while_busy` once before that step ends."""

    name, device = "cuda:0", torch.device("cpu")

    def __init__(self) -> None:
        self.on_launch: Callable[[object], None] = lambda _: None
        self.while_busy: Callable[[], None] = lambda: None
        self.waits: list[float] = []
        self.hidden: list[float] = []
        self._state = "idle"
        self._since = 0.0
        self._timestamp = SimpleNamespace(record=lambda: None, elapsed_time=lambda _: 0.0)

    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *_: 0

    def free_bytes(self) -> int:
        return 2**33

    def new_timestamp(self) -> SimpleNamespace:
        return self._timestamp

    def record_event(self) -> "_Event":
        return _Event(self, len(self.waits))

    def begin_capture(self) -> Callable[[], Callable[[], None]]:
        def replay() -> None:
            self.waits.append(time.thread_time() - self._since)
            self.on_launch(replay)
            self._state, self._since = "launched", time.thread_time()

        return lambda: replay

    def synchronize(self) -> None:
        if self._state != "idle":
            self.query()
            self.hidden.append(time.thread_time() - self._since)
            self._state, self._since = "idle", time.thread_time()

    def query(self) -> bool:
        if self._state != "launched":
            return True
        started = time.thread_time()
        self._state = "idle"  # in case this is the last step, and the call raises
        self.while_busy()
        self._state, self._since = "ending", self._since + time.thread_time() - started
        return False


class _Event(NamedTuple):
    card: _FreeCard
    num_launched: int  # before it was recorded

    def query(self) -> bool:
        return self.num_launched != len(self.card.waits) or self.card.query()

    def synchronize(self) -> None:
        if self.num_launched == len(self.card.waits):
            self.card.synchronize()


class _Scheduler:
    """Keeps a step queued behind the running one, as kt-scheduler does, for a request whose prompt is in the cache."""

    def __init__(self, connection: Connection, listener: Listener, prompt: list[int], steps: int) -> None:
        self._connection, self._listener, self._steps = connection, listener, steps
        self._admitted = [Admission("0", prompt, Sampling(temperature=0.7, top_p=0.95))]
        self._position = len(prompt) - 1
        self._num_sent = self._num_pages = 0
        self.lengths: list[int] = []  # of each step's result

    def start(self) -> None:
        """Sends the first two steps. The engine's loop finds this scheduler's greeting before them."""
        self._connection.sockets[0].poll(flags=zmq.POLLOUT)
        self._send()
        self._send()

    def follow(self, num_launched: int) -> None:
        while len(self.lengths) < num_launched - 1:
            self._connection.sockets[0].poll()
            for message in self._connection.receive():
                if isinstance(message, StepResult):
                    (result,) = message.results
                    assert result.tokens, result.error
                    self.lengths.append(len(result.tokens))
                    self._position -= result.num_unused
                    self._send()
                    self._listener.sockets[0].poll()
        if num_launched > self._steps:
            raise _Finished
        end = time.perf_counter() + _STEP_SECONDS
        while time.perf_counter() < end:  # the wait for a card spins too, and sleeping would let the caches go cold
            pass

    def _send(self) -> None:
        start, self._position = self._position, self._position + 1 + MAX_DRAFT
        pages = list(range(self._num_pages, -(-self._position // PAGE_SIZE)))
        chunk = ScheduledChunk("0", start, 1, [pages] if pages else [], MAX_DRAFT)
        self._connection.send(Step(self._num_sent, [], self._admitted, [chunk]))
        self._admitted, self._num_sent, self._num_pages = [], self._num_sent + 1, self._num_pages + len(pages)


def measure(contexts: Sequence[int] = (1000, 32000), steps: int = 300, host_embedding: bool = False) -> list[Overhead]:
    steps += _WARM_UP_STEPS
    longest = max(contexts) + (steps + 3) * (1 + MAX_DRAFT)
    with tempfile.TemporaryDirectory() as folder, _without_a_card():
        rules = Path(folder, "rules.yaml")
        rules.write_text(_HOST_EMBEDDING)
        flags = {"max_batch_size": 2, "chunk_size": 64, "expert_workers": 0, "cache_lens": longest}
        options: dict[str, Any] = {"optimize_config_path": rules if host_embedding else None, **flags}
        settings = Settings(backend="cuda", speculate="ngram", runtime_dir=Path(folder), **options)
        model, card = _model(longest), _FreeCard()
        capacity, counts = Capacity(-(-longest // PAGE_SIZE), 64, 32, 2), RoutingCounts(model.description)
        backend = startup.start_backend([cast(Any, card)], model, capacity, settings, None, counts)
        loaded = LoadedModel(settings, model, backend, None, counts)
        return [_serve(loaded, card, reply, context, steps) for reply in ("new", "copied") for context in contexts]


def _serve(loaded: LoadedModel, card: _FreeCard, reply: str, context: int, steps: int) -> Overhead:
    text, folder = _text(reply, context, (steps + 3) * (1 + MAX_DRAFT)), loaded.settings.runtime_dir
    files = ModelFiles("sample", tuple(folder / f"{index}.gguf" for index in range(_SHARDS)), None)
    for path in files.gguf_shards:
        path.write_bytes(b"weights")
    with (
        ModelWatch(loaded.settings, files) as watch,
        contextlib.closing(Listener(folder / "engine")) as listener,
        contextlib.closing(Connection(folder / "engine")) as connection,
    ):
        watch.finish_loading(loaded.settings, [])
        engine = daemon._Daemon(loaded, files, None, None)
        scheduler = _Scheduler(connection, listener, text[:context].tolist(), steps)
        card.waits, card.hidden = [], []
        card.on_launch = functools.partial(_write_logits, cast(CudaBackend, loaded.backend), card, text)
        card.while_busy = lambda: scheduler.follow(len(card.waits))
        scheduler.start()
        gc.freeze()  # as the engine does
        with contextlib.suppress(_Finished):
            engine.run(listener, watch)
        gc.unfreeze()
    waits, hidden = ([1000 * each for each in times[_WARM_UP_STEPS:]] for times in (card.waits, card.hidden))
    tokens = statistics.mean(scheduler.lengths[_WARM_UP_STEPS:])
    return Overhead(reply, context, tokens, statistics.median(waits), statistics.mean(waits), statistics.mean(hidden))


def _text(reply: str, context: int, length: int) -> np.ndarray:
    """The prompt, and the reply that the model is made to give."""
    random = np.random.default_rng(0)
    text = random.integers(_VOCABULARY, size=context + length + 50)
    for start in range(context, context + length, 50) if reply == "copied" else ():
        text[start : start + 50] = text[random.integers(context - 50) :][:50]
    return text


def _write_logits(backend: CudaBackend, card: Any, text: np.ndarray, replay: object) -> None:
    graph = next(graph for graph in backend.graphs if replay in graph.recording)
    following = torch.from_numpy(text[graph.step.metadata(card).host.positions + 1])
    graph.result.rows.values.zero_().scatter_(1, following[:, None], 30.0)
    graph.result.is_finite.fill_(True)


def _model(context: int) -> Model:
    description = SAMPLES["DeepSeek-V3"]
    (layer,) = description.layers
    assert isinstance(layer.feed_forward, Experts)
    experts = replace(layer.feed_forward, count=32, inner_size=_WIDTH, shared=Dense(_WIDTH))
    sizes = {"vocab_size": _VOCABULARY, "hidden_size": _WIDTH, "context_length": context}
    return random_model(replace(description, layers=(replace(layer, feed_forward=experts),), **cast(Any, sizes)))


def _kernels(model: Model, device: torch.device, **_: object) -> Kernels:
    """Attention is planned but never computed."""
    from engine.backends.cuda.attention.flashinfer_attention import FlashInferAttention

    class Planned(FlashInferAttention):
        def attend(self, metadata: Any, cache: Any, queries: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return queries.new_zeros(len(queries), self._heads.count * cache.shape.value_size)

    attention: Any = {heads: Planned(heads, device) for heads in Shapes.of(model).attention}
    return Kernels(torch.float32, TorchMatmul(), TorchRowwise(), attention, TorchRecurrence(), TorchSparse(), [])


@contextlib.contextmanager
def _without_a_card() -> Iterator[None]:
    """Replaces FlashInfer's compiled planner, and start-up's checks, which a graph that does nothing would fail."""
    from flashinfer.mla._batch_mla._backends import _fa_common, fa2_backend

    def empty(*size: Any, pin_memory: bool = False, original: Any = torch.empty, **options: Any) -> Any:
        """Each plan copies FlashInfer's workspace of 8 MB, which is the card's work."""
        return original(*((16,) if size == ((8 << 20,),) else size), **options)

    planner = SimpleNamespace(plan=lambda *_: [])
    replacements = [
        (torch, "empty", empty),
        (torch.cuda, "get_device_properties", lambda _: _RTX_4090),
        (torch.cuda, "device", contextlib.nullcontext),
        (_fa_common, "get_compute_capability", lambda _: (_RTX_4090.major, _RTX_4090.minor)),
        (_fa_common, "get_device_properties", lambda _: _RTX_4090),
        (_fa_common, "get_device_sm_count", lambda _: _RTX_4090.multi_processor_count),
        (fa2_backend, "get_batch_mla_module", lambda *_: planner),
        (startup, "checked_kernels", _kernels),
        (measuring, "profile_run", lambda runner, _: runner.allocate_pool(1)),
        (measuring, "rehearse", lambda _: None),
        (graphs, "measure_graphs", lambda runner, *_: dict.fromkeys(runner.cards, 0)),
        (graphs, "_agrees", lambda *_: True),
        (daemon, "_read_vocabulary", lambda _: None),
        (daemon, "Guides", lambda *_: None),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, replacement in replacements:
            patches.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1000, 32000])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--host-embedding", action="store_true", help="keep the embedding in RAM, as a rule may ask")
    arguments = parser.parse_args()
    print("reply   context  tokens a step  the card waits: median      mean    hidden")
    for each in measure(arguments.contexts, arguments.steps, arguments.host_embedding):
        waits = f"{each.median_wait_ms:19.3f} ms {each.mean_wait_ms:6.3f} ms {each.mean_hidden_ms:6.3f} ms"
        print(f"{each.reply:7} {each.context:7} {each.tokens_per_step:14.2f} {waits}")


if __name__ == "__main__":
    main()
