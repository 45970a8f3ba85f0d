import pytest

import llmrun
from llmrun.store import draft_models
from tests.support import tiny
from tests.support.plans import used
from tests.support.replies import GREEDY, assert_same, rescorer

CODE = """\
def area(width, height):
    if width < 0 or height < 0:
        raise ValueError('negative side')
    return width * height
"""
PROMPT = f"{CODE}\n{CODE}\n{CODE.partition(' width <')[0]}"


@pytest.fixture(scope="module")
def pair(model_path):
    with (
        llmrun.load(model_path, context=512, spec="off") as off,
        llmrun.load(model_path, context=512, draft_tokens=7) as on,
    ):
        yield off, on


@pytest.mark.parametrize(
    "settings",
    [GREEDY, {"seed": 1, "top_logprobs": 5}, {"repetition_penalty": 1.05, "presence_penalty": 0.2, **GREEDY}],
    ids=["greedy", "sampled", "penalties"],
)
def test_the_text_is_the_same_with_and_without(pair, settings):
    plain, drafted = (model.complete(PROMPT, max_tokens=24, **settings) for model in pair)
    assert_same(drafted, plain, rescorer(pair[0], PROMPT, **settings))
    assert plain.timings.draft_tokens == 0 < drafted.timings.draft_tokens_accepted


def test_a_stop_or_a_limit_inside_a_draft_ends_the_reply_there(pair):
    for settings in ({"stop": "ValueError(", "max_tokens": 40}, {"max_tokens": 9}):
        plain, drafted = (model.complete(PROMPT, temperature=0, **settings) for model in pair)
        assert (drafted.text, drafted.tokens, drafted.finish_reason) == (plain.text, plain.tokens, plain.finish_reason)


def test_a_draft_model_stays_on_the_host_and_is_counted(tiny_path, tmp_path, workers):
    draft = tiny.write("llama", tmp_path / "draft.gguf")
    options = {"rpc": workers[0].address, "devices": ["RPC0"], "gpu_layers": -1, "context": 4096}
    without, plan = (llmrun.plan(tiny_path, draft_model=each, **options) for each in (None, draft))
    local, worker = ([each for each in plan.devices if (":" in each.name) == remote] for remote in (False, True))
    assert sum(each.kv_bytes for each in local) == worker[0].kv_bytes == without.devices[-1].kv_bytes
    with llmrun.load(llmrun.plan(tiny_path, draft_model=draft, draft_tokens=4, **options)) as model:
        timings = model.complete("Hello", max_tokens=41, seed=1, ignore_eos=True).timings
        assert timings.draft_tokens_accepted > 0.8 * timings.draft_tokens > 0  # the two are one model, and draw alike
        assert model.memory()[plan.draft_device].kv_bytes == pytest.approx(worker[0].kv_bytes, rel=0.03)


def test_a_draft_model_takes_its_share_of_a_cap(tiny_path):
    options = {"devices": [], "context": 16384, "ubatch_size": 32, "memory": {"CPU": "45M"}}
    assert llmrun.plan(tiny_path, **options).context == 16384
    with pytest.raises(llmrun.ModelError, match=r"The draft model \(-md\) takes"):
        llmrun.plan(tiny_path, draft_model=tiny_path, draft_context=16384, **options)


def test_what_cannot_work_is_refused(tiny_path, tmp_path):
    with pytest.raises(llmrun.ModelError, match="vocabularies, of 259 and 259 tokens, differ in 1"):
        llmrun.load(tiny_path, draft_model=tiny.write("llama", tmp_path / "foreign.gguf", pair="zz"))
    for options in ({"spec": "off", "draft_tokens": 3}, {"draft_tokens": 0, "draft_model": tiny_path}, {"spec": "on"}):
        with pytest.raises(ValueError, match="spec"):
            llmrun.load(tiny_path, **options)


@pytest.mark.slow
def test_a_small_model_on_disk_drafts_if_it_is_predicted_to_pay_and_fits(tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'llmrun.cluster.planning_process' in sys.orig_argv:\n"
        "    from llmrun.planning.search import drafter_value\n"
        "    drafter_value.draft_model_pays = lambda *_: True\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(draft_models, "_LEAST_TARGET_BYTES", 0)
    tiny.write("llama", tmp_path / "small.gguf")
    monkeypatch.setattr(tiny, "BLOCKS", 60)
    large = tiny.write("llama", tmp_path / "large.gguf")
    options = {"models_dir": tmp_path, "context": 512, "local": True, "draft_tokens": 2}
    with llmrun.load(large, **options) as model:
        plan = model.status()["plan"]
        assert model.complete("Hello", max_tokens=20, ignore_eos=True).timings.draft_tokens > 20
    assert plan["drafter"] == "small.gguf" and "small.gguf drafts for this model" in caplog.text

    tight = llmrun.plan(large, memory={"CPU": used(plan["devices"][0]) - 2**17}, ubatch_size=512, **options)
    assert tight.drafter is None and "small.gguf is left out" in tight.notes[-1]
