"""Checks how a pool names its models, and how it shares memory and workers among them."""

import pytest

import llmrun
from tests.support import tiny
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

# One thread each, so that a model that is kept busy leaves a core for the loads beside it.
ON_CPU = {"devices": [], "ubatch_size": 32, "threads": 1}
# A tiny model at its trained context of 32768 takes about 65 MiB.
ROOM_FOR_ONE = {**ON_CPU, "context": 32768, "memory": {"CPU": "70M"}}
ROOM_FOR_TWO = {**ON_CPU, "context": 32768, "memory": {"CPU": "130M"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        tiny.write("llama", folder / f"{name}.gguf", seed=seed)
    return folder


def use(pool, name):
    return pool.get(name).complete("Hello", max_tokens=8, temperature=0, ignore_eos=True).tokens


def loaded(pool):
    return "".join(sorted(each["name"] for each in pool.status() if each["state"] == "ready"))


def test_models_stay_while_they_fit_and_the_least_recently_used_goes_first(folder):
    with llmrun.Pool(models_dir=folder, **ROOM_FOR_TWO) as pool:
        assert {"a", "b", "c"} <= set(pool.names()) and not loaded(pool)
        replies = [(use(pool, name), loaded(pool)) for name in "abacb"]
        assert [each for _, each in replies] == ["a", "ab", "ab", "ac", "bc"]
        assert replies[1][0] == replies[4][0] != replies[0][0]
    with pytest.raises(llmrun.EngineError, match="closed"):
        use(pool, "a")


def test_a_request_in_flight_is_never_dropped_for_another_load(folder):
    with llmrun.Pool(models_dir=folder, **ROOM_FOR_TWO) as pool:
        first = pool.get("a").stream_completion("Hello", ignore_eos=True)
        use(pool, "b")
        use(pool, "c")
        assert loaded(pool) == "ac"  # the idle one went, although the other was used earlier

        second = pool.get("c").stream_completion("Hello", ignore_eos=True)
        third = pool.get("b").stream_completion("Hello", max_tokens=1)
        wait_until(lambda: any(pool.get(name)._supervisor.state.pending_controls for name in "ac"))
        assert loaded(pool) == "ac" and next(first) and next(second)
        first.cancel()
        second.cancel()
        assert third.reply().tokens


def test_a_load_that_waits_for_room_holds_up_no_other(folder, tmp_path):
    (presets := tmp_path / "presets.toml").write_text('[presets.small]\nmodel = "c"\nload.context = 256')
    with llmrun.Pool(presets=presets, models_dir=folder, memory={"CPU": "70M"}, **ON_CPU) as pool:
        with pool.get("a").stream_completion("Hello", ignore_eos=True) as first:
            next(first)
            second = pool.get("b").stream_completion("Hello", max_tokens=1)
            wait_until(lambda: pool.get("a")._supervisor.state.pending_controls)
            assert use(pool, "small") and loaded(pool) == "asmall"
        assert second.reply().tokens


def test_requests_that_keep_displacing_each_other_all_finish(folder):
    with llmrun.Pool(models_dir=folder, **ROOM_FOR_ONE) as pool:
        streams = [pool.get(name).stream_completion("Hello", max_tokens=50, ignore_eos=True) for name in "abcabc"]
        assert [len(stream.reply().tokens) for stream in streams] == [50] * 6
        assert len(loaded(pool)) == 1


def test_a_plain_worker_holds_one_model_at_a_time(folder, workers):
    with llmrun.Pool([folder / "a.gguf", folder / "b.gguf"], rpc=workers[0].address, gpu_layers=-1) as pool:
        for name in "aba":
            use(pool, name)
            assert loaded(pool) == name and pool.get().memory()[workers[0].address].weights_bytes


def test_presets_give_names_defaults_and_pins(folder, tmp_path):
    (presets := tmp_path / "presets.toml").write_text(f"""
default = "terse"
[presets.kept]
model = '{folder / "a.gguf"}'
pinned = true
[presets.terse]
model = "b"
aliases = ["gpt-4"]
sampling = {{ max_tokens = 3, ignore_eos = true }}
[presets.absent]
model = "nobody/nothing"
""")
    with llmrun.Pool(presets=presets, models_dir=folder, **ROOM_FOR_TWO) as pool:
        assert not pool.ready
        pool.preload()
        assert (pool.ready, loaded(pool)) == (True, "akept")  # `a` is the same file, and so shares the load
        assert pool.get("gpt-4") is pool.get("unheard of") is pool.get() is pool.get("terse")
        assert [len(pool.get().complete("Hi", **more).tokens) for more in ({}, {"max_tokens": 5})] == [3, 5]
        use(pool, "c")
        assert loaded(pool) == "ackept"
        with pytest.raises(llmrun.ModelError, match="llmrun pull nobody/nothing"):
            pool.get("absent")


def test_a_name_must_be_on_offer_and_is_never_a_path(folder):
    with llmrun.Pool([folder / "a.gguf", folder / "b.gguf"]) as pool:
        for name in ("c", str(folder / "c.gguf"), "smollm2:135m"):
            with pytest.raises(llmrun.UnknownModelError, match="There are: a, b"):
                pool.get(name)
        with pytest.raises(ValueError, match="Say which"):
            pool.get()
    with llmrun.Pool(folder / "a.gguf") as pool:
        assert pool.get("anything").name == "a"


def test_two_files_of_one_name_are_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="would be called 'a'"):
        llmrun.Pool([folder / "a.gguf", tiny.write("llama", tmp_path / "a.gguf")])
