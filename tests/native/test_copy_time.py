"""The estimate that decides whether saving the cache, or a checkpoint, beats computing it again."""

from types import SimpleNamespace

import pytest

from llmrun.native import copy_time
from llmrun.types.devices import Device, remote_devices
from llmrun.types.plans import DevicePlan
from llmrun.types.workers import Worker

ROUND_TRIP_S = 0.001
GPU = Device("CUDA0", "gpu", "", 1, 1)
(WORKER,) = remote_devices([Worker("attic", "", memory_bytes=((1, 1),))])


@pytest.mark.parametrize(("device", "range_s"), [(GPU, 0), (WORKER, 2 * 6 * ROUND_TRIP_S)], ids=["local", "worker"])
def test_only_a_worker_takes_a_round_trip_for_each_range(device, range_s, monkeypatch):
    """Counting them for a local GPU would drop the fragmented caches of hybrid models when they are emptied."""
    monkeypatch.setattr(copy_time, "time_transfers", lambda *_, **__: (ROUND_TRIP_S, 1e8, 1e8))
    monkeypatch.setattr(copy_time, "llama", SimpleNamespace(llama_synchronize=lambda _: None))
    context = SimpleNamespace(pointer=0, kind=SimpleNamespace(has_flash_attention=True))
    estimate = copy_time.CopyTime(context, {device: DevicePlan(device.name, 6, True, 0, 10**6, 0)})
    assert estimate.seconds(10**5, 58) - estimate.seconds(10**5, 0) == pytest.approx(58 * range_s)
