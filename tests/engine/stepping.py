"""A real scheduler and a real step runner in one process."""

import math
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from engine.placement.capacity import Capacity, page_size_for
from engine.sampling.guide import Guides
from engine.speculation.drafters import MAX_DRAFT
from engine.startup.backend import load_backend
from engine.step.pools import PagedMemory, SnapshotMemory, describe_groups
from engine.step.runner import StepRunner
from ktcore.messages import EngineReady, ImageRows, Sampling, Submit
from ktcore.settings import Settings
from ktcore.vocabulary.load import load_vocabulary
from kvpool.disk import DiskTier
from kvpool.page_copies import PageCopies
from kvpool.snapshot_store import SnapshotStore
from kvpool.tiers import Tiers
from scheduler.policy import Scheduler
from scheduler.request import Request
from tests.engine.rig import open_path, poisoned
from tests.scheduler.model_engine import Reply
from tests.tiny_models import EOS, VOCAB_SIZE

PAGES, CHUNK, BATCH = 64, 48, 4


def stores_for(backend, num_snapshots, disk=None, host=None):
    """The snapshots, and the tiers if there are any. `disk` is a folder."""
    memory, nbytes = PagedMemory(backend), SnapshotMemory(backend).nbytes or 1
    snapshots = SnapshotStore(nbytes, num_snapshots, disk and DiskTier(disk, 2**26, "snapshot", nbytes))
    pages = disk and DiskTier(disk, 2**26, "page", memory.page_bytes)
    return snapshots, Tiers(memory, host, pages, snapshots) if disk or host else None


class Stepper:
    def __init__(
        self, folder, speculate="off", *, pages=PAGES, chunk=CHUNK, snapshots=100, disk=None, host=None, **flags
    ):
        self.vocabulary = load_vocabulary(None, {}, folder)
        self.guides = Guides(self.vocabulary, VOCAB_SIZE, BATCH)
        model, capacity = open_path(folder, speculate=speculate), Capacity(pages, chunk, 16, BATCH)
        backend = poisoned(load_backend(Settings(**{"backend": "cpu", "cpu_infer": 1, **flags}), model, capacity, None))
        self.row_size, is_whole = model.description.image_row_size, model.description.needs_whole_spans
        stores = stores_for(backend, snapshots, disk, host)
        self.start(backend, speculate, *stores, image_row_bytes=4 * self.row_size, needs_whole_spans=is_whole)

    def start(self, backend, speculate, snapshots, tiers=None, **features):
        self.backend, self.snapshots, self.tiers = backend, snapshots, tiers
        self.runner = StepRunner(backend, self.guides, speculate, snapshots)
        self._copies = PageCopies(PagedMemory(backend), backend.capacity.pages, backend.reserve_pages, tiers)
        ready = EngineReady(
            backend.capacity.pages,
            page_size_for(backend.pools),
            4096,
            VOCAB_SIZE,
            backend.capacity.tokens,
            BATCH,
            max_draft=0 if speculate == "off" else MAX_DRAFT,
            groups=describe_groups(backend),
            num_snapshots=snapshots.num_slots,
            has_tiers=tiers is not None,
            has_disk=tiers is not None and tiers.has_disk,
            num_reserved_pages=backend.capacity.reserved_pages,
            **features,
        )
        self.scheduler = Scheduler(ready)
        self.replies = defaultdict(Reply)
        self.outcomes = []
        self._images = {}
        self._in_flight = deque()

    def submit(self, prompt, max_tokens, output=(), stop_tokens=(EOS,), images=(), **sampling):
        name = str(len(self.replies))
        submit = Submit(name, list(prompt), Sampling(**sampling), max_tokens, list(stop_tokens), output=list(output))
        assert self.scheduler.submit(Request(replace(submit, images=list(images)))) is None
        self._images[name] = images
        return self.replies[name]

    def finish(self, reply, num_tokens=math.inf):
        """Runs until the reply ends, or has this many tokens."""
        while reply.finish_reason is None and len(reply.tokens) < num_tokens:
            self._in_flight += iter(self.scheduler.next_step, None)
            if self._send_rows():
                continue
            step = self._in_flight.popleft()
            for fetched in self._copies.start(step):
                self.scheduler.complete_fetch(fetched.result())
            self.outcomes.append(self.runner.run(step))
            for update in self.scheduler.complete(self.outcomes[-1]):
                self.replies[update.request_id].add(update)
        self.scheduler.audit()
        return reply

    def _send_rows(self):
        """An image's rows are random, and follow from its digest."""
        asked = [wanted for wanted in self.scheduler.ask_for_rows() if wanted.count]
        for wanted in asked:
            span = next(span for span in self._images[wanted.request_id] if wanted.start < span.end)
            rows = np.random.default_rng(list(span.digest)).standard_normal((span.length, self.row_size), np.float32)
            values = rows[wanted.start - span.start :][: wanted.count].tobytes()
            assert not self.scheduler.receive_rows(ImageRows(wanted.request_id, wanted.start, wanted.count, values))
        return bool(asked)

    def generate(self, *arguments, **options):
        return self.finish(self.submit(*arguments, **options))

    def spell(self, tokens):
        return b"".join(map(self.vocabulary.token_bytes, tokens))

    def tokens_of(self, text):
        return [token for token in self.vocabulary.encode(text) if self.spell([token]) != b"<s>"]
