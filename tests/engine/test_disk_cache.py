"""What goes to the disk cache and what comes back, on a fake runner that takes 10 ms a token."""

import errno
import os
import stat
import sys
import zipfile
from pathlib import Path

import pytest

from llmrun.engine.kv.disk_saver import LEAST_S_VARIABLE
from llmrun.engine.protocol import EmptyDeviceCache, FlushCache, Pause
from llmrun.store import prefix_files
from tests.support.fake_engine import Engine

MEMORIES = {"attention": {}, "recurrent": {"recurrent": True}, "window": {"window": True}}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMRUN_HOME", str(tmp_path))
    monkeypatch.delenv(LEAST_S_VARIABLE)


def text(letter, length=300):
    return [letter, *(index * 7 % 251 for index in range(length - 1))]


def started(**options):
    return Engine(**{"capacity": 4096, "budget": 64, "disk_bytes": 10**6, **options})


def quit(engine):
    engine.loop.quit()
    engine.loop.run()


def files():
    return sorted(prefix_files.folder_of(Path("model.gguf")).glob("*"))


@pytest.mark.parametrize("memory", MEMORIES.values(), ids=MEMORIES)
@pytest.mark.parametrize("host_bytes", [0, 10**5])
def test_a_repeat_a_next_turn_and_another_question_go_on_from_the_disk(memory, host_bytes):
    options = memory | {"host_bytes": host_bytes, "parallel": 1, "spare": 0 if host_bytes else 4, "head": True}
    engine = started(**options)
    _, conversation = engine.ask(text(1, 600))
    assert engine.announced == [True] and not files()
    quit(engine)
    assert engine.announced == [True, False]

    assert started(**options).ask(text(1, 600))[0] >= 592
    later = started(**options)
    assert later.ask([*conversation, 9, 9])[0] == len(conversation) - 1 and later.head.unknown_rows == 0
    if not host_bytes:
        assert started(**options).ask([*text(1, 500), 9, 9])[0] >= 344


def test_it_is_written_when_idle_and_so_outlives_a_crash():
    engine = started()
    engine.ask(text(1))
    while engine.saver.is_due:
        engine.saver.advance()
    assert started().ask(text(1))[0] == 299


def test_a_prompt_that_was_half_read_on_the_way_out_is_kept():
    engine = started()
    engine.submit(0, text(1, 1000), max_tokens=1)
    for _ in range(5):
        engine.step()
    quit(engine)
    assert started().ask(text(1, 1000))[0] == engine.runner.computed > 200


def test_what_was_quick_to_compute_or_is_slow_to_copy_is_neither_written_nor_read():
    quick, slow_link = started(), started()
    quick.ask(text(1, 150))
    slow_link.copy_s = 2
    slow_link.ask(text(2))
    for engine in (quick, slow_link):
        quit(engine)
    assert not files() and not quick.announced

    engine = started()
    engine.ask(text(2))
    quit(engine)
    slow_link = started()
    slow_link.copy_s = 4
    assert files() and slow_link.ask(text(2))[0] == 0


def test_a_conversation_is_written_again_only_once_it_has_grown_by_seconds_and_replaces_itself():
    engine = started()
    _, conversation = engine.ask(text(1))
    engine.saver.finish()
    (first,) = files()
    for turn in range(8):
        _, conversation = engine.ask([*conversation, *text(turn, 35)])
        engine.saver.finish()
        assert len(files()) == 1 and (files() == [first]) == (turn < 4)


@pytest.mark.parametrize("memory", MEMORIES.values(), ids=MEMORIES)
def test_a_request_without_cache_prompt_leaves_no_trace(memory):
    engine = started(**memory, host_bytes=10**5, parallel=1, spare=1)
    for id in range(3):
        engine.submit(id, text(id), max_tokens=70, cache_prompt=False)
        engine.finish()
    quit(engine)
    assert not files()


def test_a_flush_deletes_and_emptying_the_devices_first_writes():
    engine = started()
    engine.ask(text(1))
    engine.control(EmptyDeviceCache())
    assert files()
    engine.control(FlushCache())
    quit(engine)
    assert not files()


def test_the_least_recently_used_go_first_and_the_bound_holds():
    def run(letter):
        engine = started(disk_bytes=7000)
        cached, _ = engine.ask(text(letter))
        quit(engine)
        assert sum(path.stat().st_size for path in files()) <= 7000
        for path in files():  # a file system's clock may tick too slowly to order these runs
            os.utime(path, (0, path.stat().st_mtime - 10))
        return cached

    assert [run(letter) for letter in (1, 2, 1, 3, 1, 2)] == [0, 0, 299, 0, 299, 0]


@pytest.mark.parametrize("memory", MEMORIES.values(), ids=MEMORIES)
def test_damage_anywhere_costs_only_time(memory):
    engine = started(**memory)
    engine.ask(text(1, 220), max_tokens=1)
    quit(engine)
    whole = {path: path.read_bytes() for path in files()}
    lost = 0
    for victim, data in whole.items():
        flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in range(0, len(data), 61)]
        for damaged in (*flipped, data[: len(data) // 2], b""):
            for path, sound in whole.items():
                path.write_bytes(damaged if path == victim else sound)
            lost += started(**memory).ask(text(1, 220), max_tokens=1)[0] == 0  # `ask` checks the reply
    assert lost > 20 * len(whole)


def test_a_full_disk_costs_only_the_entry(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = started()
    _, conversation = engine.ask(text(1))
    engine.saver.finish()
    earlier = files()
    monkeypatch.setattr(zipfile._ZipWriteFile, "write", full)
    engine.ask([*conversation, *text(2)])
    quit(engine)
    assert files() == earlier


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_only_the_owner_can_read_it():
    engine = started()
    engine.ask(text(1))
    quit(engine)
    (path,) = files()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:3])] == [0o600, 0o700, 0o700, 0o700]


def test_a_paused_request_is_written_too():
    engine = started()
    engine.submit(0, text(1), max_tokens=20)
    for _ in range(8):
        engine.step()
    engine.control(Pause(retract=False))
    engine.saver.finish()
    assert started().ask(text(1))[0] == 299


@pytest.mark.parametrize("first_has_head", [False, True])
def test_an_entry_serves_with_another_drafter(first_has_head):
    engine = started(head=first_has_head)
    engine.ask(text(1))
    quit(engine)
    assert started(head=not first_has_head).ask(text(1), max_tokens=1)[0] == 299
