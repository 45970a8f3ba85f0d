"""Keeps finished conversations from slowing the running ones, where attention passes over idle cells.

Without row-list attention (on Vulkan, ROCm and GPU workers, and with flash attention off) each token attends to the
pool up to its last used cell, and masks what isn't its own. So idle slots move to the host cache, and a conversation
that lies above the cells that they free is moved down.
"""

from llmrun.engine.kv.prefix_cache import PrefixCache
from llmrun.engine.kv.slot import Slot

# Idle cells are left alone up to the larger of a number and a share, since moving them would cost more.
_TOLERATED_CELLS = 1024
_TOLERATED_CELLS_ON_A_CPU = 64  # there, a few steps pass over a cell in the time that it takes to move it
_TOLERATED_SHARE = 0.25  # of the running requests' cells
# Over a slow link a slot can only be dropped. It is kept for this many ticks of the cache's clock, which is about a
# dozen requests, so that a client's short side requests don't cost it the main conversation.
_GRACE_TICKS = 32


def evict_idle_cells(cache: PrefixCache, is_on_cpu: bool) -> None:
    """Frees the idle cells if there are many. The scheduler calls it before a step whose requests have changed."""
    pool = cache.pool
    running = pool.running
    needed = pool.cells_of(running)
    tolerated = max(_TOLERATED_CELLS_ON_A_CPU if is_on_cpu else _TOLERATED_CELLS, _TOLERATED_SHARE * needed)
    if not running:
        return
    if pool.used - needed > tolerated:
        _evict(cache, [slot for slot in _idle_slots(cache) if len(slot.keys) > pool.shared_with(slot, running)])
    # A copy shares no cells, so several running slots might no longer fit.
    if len(running) == 1 and pool.used - needed <= tolerated < running[0].cells_below - (pool.used - needed):
        _evict(cache, _idle_slots(cache))  # its checkpoints hold the same high cells
        if not _idle_slots(cache):
            cache.host.compact(running[0])


def _idle_slots(cache: PrefixCache) -> list[Slot]:
    return [slot for slot in cache.pool.slots if slot.keys and not slot.in_use]


def _evict(cache: PrefixCache, slots: list[Slot]) -> None:
    """The shortest goes first, so that a checkpoint is saved as a partial state while its cells are still there."""
    for slot in sorted(slots, key=lambda slot: len(slot.keys)):
        if cache.host.is_quick_for(slot) or cache.now - slot.last_used > _GRACE_TICKS:
            cache.host.offer(slot)
            cache.pool.cut(slot, 0)
