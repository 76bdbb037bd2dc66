"""Random sequences come and go, and every page is checked against what was really written to it."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvpool.keys import page_key, root_key
from kvpool.pool import PagePool
from kvpool.table import PageTable

NUM_PAGES = 8
PAGE_SIZE = 2

# Few stems, so that sequences often share a prefix.
sequences = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(0, 1),
    st.integers(1, 7),
    st.lists(st.integers(0, 1), max_size=3),
)


@dataclass
class Holder:
    tokens: list[int]
    table: PageTable
    num_computed: int


def keys_of(tokens):
    keys = [root_key("")]
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        keys.append(page_key(keys[-1], tokens[end - PAGE_SIZE : end]))
    return keys[1:]


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = PagePool(NUM_PAGES, PAGE_SIZE)
        self.holders = []
        self.slots = {}  # (page, offset) to all the tokens up to the one stored there
        self.chains = set()

    @rule(tokens=sequences, reuse=st.booleans())
    def open(self, tokens, reuse):
        table = PageTable(self.pool, tokens)
        limit = len(tokens) if reuse else 0
        num_shared, num_available = table.count_shared_pages(limit), self.pool.num_available
        self.holders.append(Holder(tokens, table, table.reuse_prefix(limit)))
        assert num_available - self.pool.num_available == len(table.pages) - num_shared
        self.chains.add(tuple(keys_of(tokens)))

    @precondition(lambda self: self.holders)
    @rule(choice=st.integers(0, 9), count=st.integers(1, 10))
    def compute(self, choice, count):
        holder = self.holders[choice % len(self.holders)]
        end = min(holder.num_computed + count, len(holder.tokens))
        num_missing = holder.table.count_missing_pages(end)
        if num_missing > self.pool.num_available:
            return
        num_available = self.pool.num_available
        holder.table.grow(end)
        assert num_available - self.pool.num_available == num_missing
        for position in range(holder.num_computed, end):
            page = holder.table.pages[position // PAGE_SIZE]
            assert sum(page in other.table.pages for other in self.holders) == 1
            self.slots[page, position % PAGE_SIZE] = holder.tokens[: position + 1]
        holder.table.publish(end)
        holder.num_computed = end

    @precondition(lambda self: self.holders)
    @rule(choice=st.integers(0, 9))
    def close(self, choice):
        self.holders.pop(choice % len(self.holders)).table.release()

    @invariant()
    def the_books_balance(self):
        self.pool.audit(holder.table.pages for holder in self.holders)

    @invariant()
    def every_holder_reads_its_own_tokens(self):
        for holder in self.holders:
            for position in range(holder.num_computed):
                page = holder.table.pages[position // PAGE_SIZE]
                assert self.slots[page, position % PAGE_SIZE] == holder.tokens[: position + 1]

    @invariant()
    def no_page_is_cached_without_its_ancestors(self):
        for chain in self.chains:
            cached = [key in self.pool._copies for key in chain]  # acquiring would disturb the eviction order
            assert cached == sorted(cached, reverse=True)

    def teardown(self):
        for holder in self.holders:
            holder.table.release()
        assert len({self.pool.allocate() for _ in range(NUM_PAGES)}) == NUM_PAGES


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=60, stateful_step_count=40, derandomize=True, deadline=None, database=None)
