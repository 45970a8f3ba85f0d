"""Weights that a worker has cached are not sent again, and a fault of its disk costs only a transfer."""

import hashlib
import socket
import threading
from pathlib import Path

from llmrun.cluster.wire.weight_cache import WeightCache
from llmrun.cluster.wire.weight_dedup import Receiver, Sender

PIECES = [bytes([number]) * 8192 for number in range(6)]


def carry(cache):
    """Sends the pieces with plain bytes between them, checks what arrives, and says how many crossed the link."""
    sent = []
    expected = b"".join(b"head" + piece for piece in PIECES)
    near, far = socket.socketpair()

    def count_and_send(data):
        sent.append(len(data))
        near.sendall(data)

    def exchange(offer, answer_bytes):
        count_and_send(offer)
        return near.recv(answer_bytes, socket.MSG_WAITALL)

    def send():
        sender = Sender(count_and_send, exchange)
        for piece in PIECES:
            sender.write(b"head")
            sender.write_weights(piece)
        sender.flush()

    with near, far:
        thread = threading.Thread(target=send)
        thread.start()
        assert Receiver(far.makefile("rb"), far.sendall, cache).read(len(expected)) == expected
        thread.join()
    return sum(sent) // 8192


def test_known_pieces_are_not_sent_again_even_after_a_restart(tmp_path):
    assert [carry(WeightCache(tmp_path, 10**6)) for _ in range(2)] == [6, 0]


def test_damage_costs_a_transfer(tmp_path):
    cache = WeightCache(tmp_path, 10**6)
    carry(cache)
    changed, cut, gone, *_ = tmp_path.glob("*/*")
    changed.write_bytes(b"x" * 8192)
    cut.write_bytes(cut.read_bytes()[:100])
    gone.unlink()
    assert [carry(cache), carry(cache)] == [3, 0]


def test_a_full_disk_costs_a_transfer_and_leaves_nothing(tmp_path, monkeypatch):
    def write_a_part(path, data):
        path.write_text("a part")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_a_part)
    cache = WeightCache(tmp_path, 10**6)
    assert [carry(cache), carry(cache)] == [6, 6] and not list(tmp_path.glob("*/*"))


def test_a_model_beyond_the_bound_keeps_a_part_until_another_comes(tmp_path):
    cache = WeightCache(tmp_path, 4 * 8192)
    assert [carry(cache) for _ in range(3)] == [6, 2, 2]
    other = b"another model" * 500
    cache.put(other, spare_since=cache.now())
    assert cache.get(hashlib.sha256(other).digest()) == other
    assert sum(each.stat().st_size for each in tmp_path.glob("*/*")) <= 4 * 8192
