"""The allocator, over blocks that no device backs."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_vkops.runtime.allocator import ALIGNMENT, Allocator, Block

pytestmark = pytest.mark.no_device

MIB = 1 << 20
PIECE = 128 << 10  # small, but not so tiny that it is kept by size


class Driver:
    def __init__(self):
        self.blocks, self.events = [], []
        self._addresses = itertools.count(1 << 40, 1 << 40)
        self.allocator = Allocator(self.create, self.destroy)

    def create(self, size):
        self.blocks.append(Block(size, next(self._addresses)))
        return self.blocks[-1]

    def destroy(self, block):
        self.blocks.remove(block)
        self.events.append("destroy")

    def release(self):
        self.allocator.release(self.events.append)


@pytest.fixture
def driver():
    return Driver()


def test_a_block_is_split_into_aligned_buffers(driver):
    buffers = [driver.allocator.allocate(size) for size in (0, 1, ALIGNMENT + 1, 5)]
    assert [buffer.offset // ALIGNMENT for buffer in buffers] == [0, 1, 2, 4]
    assert [buffer.address - buffer.offset for buffer in buffers] == [driver.blocks[0].address] * 4
    assert (driver.allocator.allocated, driver.allocator.reserved) == (5 * ALIGNMENT, driver.blocks[0].size)


def test_small_buffers_do_not_pin_large_blocks(driver):
    large, small = driver.allocator.allocate(2 * MIB), driver.allocator.allocate(16)
    assert large.block is not small.block


def test_the_smallest_gap_that_fits_is_used(driver):
    buffers = [driver.allocator.allocate(count * PIECE) for count in (4, 1, 2, 1)]
    gap = buffers[2].address
    del buffers[2], buffers[0]
    assert driver.allocator.allocate(2 * PIECE).address == gap


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_free_neighbours_join_and_pass_on_their_last_use(driver, order):
    buffers = {index: driver.allocator.allocate(PIECE) for index in range(4)}
    for index, epoch in enumerate([5, 9, 7, 99]):
        buffers[index].span.used = buffers[index].written = epoch
    for index in order:
        del buffers[index]
    driver.allocator.collect()
    joined = driver.allocator.allocate(3 * PIECE)
    assert (joined.offset, joined.used, joined.written) == (0, 9, 0)


def test_dead_memory_is_joined_before_a_new_block_is_made(driver):
    quarters = [driver.allocator.allocate(8 * MIB) for _ in range(4)]
    quarters.clear()
    assert driver.allocator.allocate(32 * MIB).offset == 0
    assert len(driver.blocks) == 1


def test_growing_sizes_reuse_the_same_memory(driver):
    held = driver.allocator.allocate(MIB // 4)
    for size in range(MIB // 4, MIB, 5000):  # as a key-value cache grows
        held = driver.allocator.reuse(size)
    assert held and len(driver.blocks) == 1


@given(st.lists(st.tuples(st.sampled_from([1, 300, 5000, MIB - 300, MIB, 7 * MIB, 33 * MIB]), st.integers(0, 3))))
def test_a_loop_gets_the_same_addresses_once_it_needs_no_new_block(steps):
    driver = Driver()

    def iteration():
        live, addresses = {}, []
        for size, slot in steps:
            live[slot] = driver.allocator.allocate(size)
            addresses.append(live[slot].address)
        return addresses, len(driver.blocks)

    runs = [iteration() for _ in range(len(steps) + 3)]
    assert runs[-1] == runs[-2]


def test_a_little_dead_memory_does_not_keep_a_large_block_from_being_used(driver):
    for size in (1024 * MIB, 2 * MIB, 1024 * MIB):
        driver.allocator.allocate(size)
    assert driver.allocator.reserved == 1024 * MIB


def test_tiny_buffers_are_reused_by_size_and_merged_before_a_new_block_is_made(driver):
    low, high, other = (driver.allocator.allocate(size) for size in (400, 400, 1024))
    address, low.span.used = low.address, 7
    del low, high, other
    again = driver.allocator.reuse(400)
    assert (again.address, again.used, driver.allocator.allocated) == (address, 7, 512)
    for size in range(ALIGNMENT, PIECE // 2, ALIGNMENT):  # 8 MiB in all
        driver.allocator.allocate(size)
    assert len(driver.blocks) == 1


def test_reuse_makes_no_block(driver):
    assert driver.allocator.reuse(1) is None and not driver.blocks


def test_both_halves_of_a_split_inherit_the_last_use(driver):
    driver.allocator.allocate(2 * PIECE).span.used = 4
    driver.allocator.collect()
    halves = [driver.allocator.allocate(PIECE) for _ in range(2)]
    assert [half.used for half in halves] == [4, 4]


def test_release_waits_for_free_blocks_and_keeps_the_others(driver):
    kept = driver.allocator.allocate(1)
    driver.allocator.allocate(40 * MIB).span.used = 12
    driver.release()
    assert driver.events == [12, "destroy"]
    assert driver.blocks == [kept.block] and driver.allocator.reserved == kept.block.size
    assert driver.allocator.peak == 40 * MIB + ALIGNMENT


def test_an_exact_block_has_no_slack(driver):
    assert driver.allocator.allocate(3 * MIB, exact=True).block.size == 3 * MIB


@given(st.lists(st.tuples(st.sampled_from([1, 300, 5000, MIB - 300, MIB, 7 * MIB, 33 * MIB]), st.integers(0, 7))))
def test_live_buffers_never_overlap_and_reuse_is_ordered(steps):
    driver, live, history = Driver(), {}, []
    for epoch, (size, slot) in enumerate(steps, 1):
        live.pop(slot, None)
        buffer = live[slot] = driver.allocator.allocate(size)
        assert buffer.offset + size <= buffer.block.size
        earlier = {used for start, end, used in history if start < buffer.address + size and buffer.address < end}
        assert not earlier & {other.used for other in live.values() if other is not buffer}
        assert buffer.used >= max(earlier, default=0)
        buffer.span.used = epoch
        history.append((buffer.address, buffer.address + size, epoch))
        del buffer
    live.clear()
    driver.release()
    assert (driver.blocks, driver.allocator.allocated, driver.allocator.reserved) == ([], 0, 0)
