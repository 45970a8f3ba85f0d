"""The choice of the CPU's attention, repacking and threads, and of a drafter, from given figures."""

from dataclasses import replace

import pytest

from llmrun.config.load_options import load_options
from llmrun.planning import tuner
from llmrun.planning.drafter_choice import plan_with_drafter
from llmrun.planning.job import PlanJob
from llmrun.planning.profile import cpu_variants
from llmrun.planning.search.drafter_value import draft_model_pays
from llmrun.planning.search.tuning import Rates, best_threads
from llmrun.store.gguf_header import read_header
from llmrun.store.synthetic_gguf import LlamaShape, write_llama
from llmrun.types.plans import Predicted

SHAPE = LlamaShape(blocks=16, width=2048, hidden=8192, heads=32, kv_heads=32, head_size=64, vocabulary=4096)
Q4_K = 12
PICOSECOND = 1e-12


def rates(decode, prefill):
    return Rates(decode * PICOSECOND, prefill * PICOSECOND)


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Plans a model on a CPU of eight cores that has the given rates, and returns its options and the timings made."""
    monkeypatch.setenv("LLMRUN_HOME", str(tmp_path))
    monkeypatch.delenv(tuner.OFF_VARIABLE)
    monkeypatch.setattr("llmrun.config.context_params.default_threads", lambda: 8)
    write_llama(tmp_path / "m.gguf", SHAPE, lambda *_: Q4_K)

    def tune(unpacked=(38, 6), without_flash=(270, 26), by_threads=None, busy_share=0, **given):
        timed = []

        def time_weights(width, weight_type, repacks, threads, base):
            timed.append("weights")
            usual = {repack: (38, 6) if repack else unpacked for repack in repacks}
            return {
                (each, count): rates(*(by_threads or {}).get(count, usual[each])) for each in usual for count in threads
            }

        def time_attention(*_):
            timed.append("attention")
            return {True: rates(270, 26), False: rates(*without_flash)}

        monkeypatch.setattr(cpu_variants, "time_weights", time_weights)
        monkeypatch.setattr(cpu_variants, "time_attention", time_attention)
        monkeypatch.setattr(tuner.OthersUse, "share", lambda _: busy_share)
        job = PlanJob(read_header(tmp_path / "m.gguf"), load_options(None, {"context": 8192, **given}), (), None)
        plan = tuner.tuned(job, plan_with_drafter(job, print), print)
        return plan, timed

    return tune


def settings(plan):
    options = plan.recipe.options
    return options.flash_attention, options.params.repack, options.threads, options.threads_batch


def test_small_differences_change_nothing(tune):
    plan, _ = tune(unpacked=(37, 5.8), without_flash=(260, 26), by_threads={6: (36, 6)})
    assert settings(plan) == ("auto", None, None, None)


def test_clear_gains_are_taken_remembered_and_spelt_for_llama_server(tune):
    plan, timed = tune(unpacked=(39, 3), without_flash=(130, 30))
    assert settings(plan) == ("off", False, None, None) and timed == ["weights", "attention"]
    assert "-fa off" in " ".join(plan.llama_server_flags) and "--no-repack" in plan.llama_server_flags
    again, timed = tune()
    assert settings(again) == settings(plan) and not timed


def test_a_quicker_prompt_is_not_bought_with_a_much_slower_chat(tune):
    assert settings(tune(unpacked=(50, 1))[0]) == ("auto", None, None, None)


def test_reading_and_writing_get_their_own_threads(tune):
    assert settings(tune(by_threads={4: (30, 11), 6: (33, 8)})[0]) == ("auto", None, 4, 8)
    assert best_threads({8: 1.0, 4: 0.95}, usual=8) == 8


def test_flags_win(tune):
    given = {"flash_attention": "on", "repack": True, "threads": 8, "load_mode": "mmap"}
    plan, _ = tune(unpacked=(30, 3), without_flash=(130, 20), by_threads={4: (20, 3)}, **given)
    assert settings(plan) == ("on", True, 8, None) and plan.recipe.options.params.load_mode == "mmap"


def test_attention_keeps_its_kernel_where_the_other_would_not_fit(tune):
    roomy, _ = tune(without_flash=(130, 30))
    cap = {"CPU": roomy.devices[0].used_bytes - 2**27}
    tight, _ = tune(memory=cap)
    assert (settings(roomy)[0], settings(tight)[0], tight.ubatch_size) == ("off", "auto", roomy.ubatch_size)


def test_a_busy_machine_is_not_timed(tune):
    plan, timed = tune(without_flash=(130, 30), busy_share=0.5)
    assert settings(plan) == ("auto", None, None, None) and not timed


@pytest.mark.slow
def test_the_real_timings_give_a_rate_for_each_variant(monkeypatch):
    monkeypatch.setattr(cpu_variants, "_WEIGHTS_BYTES", 2**20)
    monkeypatch.setattr(cpu_variants, "_KV_BYTES", 2**20)
    base = tuner.context_params_of(load_options(None, {"threads": 1}), 1)
    weights = cpu_variants.time_weights(512, 0, [False, True], [1], base)  # no CPU repacks f32
    attention = cpu_variants.time_attention(4, 2, 64, base)
    assert list(weights) == [(True, 1)] and set(attention) == {True, False}
    assert all(0 < seconds < 1e-6 for each in (*weights.values(), *attention.values()) for seconds in each)


def test_a_draft_model_pays_where_it_is_quick_and_checking_is_cheap():
    on_a_gpu = Predicted(decode_tokens_per_s=35, prefill_tokens_per_s=1200)
    assert draft_model_pays(on_a_gpu, Predicted(300, 9000))
    assert not draft_model_pays(on_a_gpu, Predicted(70, 9000))
    assert not draft_model_pays(replace(on_a_gpu, prefill_tokens_per_s=90), Predicted(300, 9000))
