"""Real models with no spare sequence, as when memory is short, keep their conversations in the host's RAM."""

import random
from dataclasses import replace

import pytest

import llmrun
from llmrun.config.sequences import Sequences
from tests.support import tiny
from tests.support.replies import GREEDY, assert_same, rescorer

OPTIONS = {"ignore_eos": True, **GREEDY}


@pytest.mark.parametrize("kind", ["sliding", "hybrid", "hybrid-sliding"])
@pytest.mark.slow
def test_conversations_that_take_turns_reuse_nearly_all_and_match_cold_runs(kind, tmp_path):
    path = tiny.write(kind, tmp_path / "m.gguf")
    plan = llmrun.plan(path, context=2048, ubatch_size=32, threads=1, draft_tokens=3)
    rng = random.Random(0)
    system = list(rng.randbytes(300))
    histories = [system] * 3
    done = []
    with llmrun.load(replace(plan, _recipe=replace(plan.recipe, sequences=Sequences(2, 2)))) as model:
        for turn, dropped in enumerate([0, 3, 72, 0]):  # nothing, the reply's end, and the reply with the prompt's end
            prompts = [[*history, *rng.randbytes(100)] for history in histories]
            streams = [model.stream_completion(prompt, max_tokens=70, **OPTIONS) for prompt in prompts]
            for chat, (prompt, stream) in enumerate(zip(prompts, streams, strict=True)):
                reply = stream.reply()
                assert not turn or reply.usage.cached_tokens >= len(histories[chat]) - 72
                histories[chat] = [*prompt, *reply.tokens][: len(prompt) + 70 - dropped]
                done.append((prompt, reply))
            if turn == 1:
                model.empty_device_cache()
        for prompt, reply in done:
            cold = model.complete(prompt, max_tokens=70, cache_prompt=False, **OPTIONS)
            assert_same(reply, cold, rescorer(model, prompt, **OPTIONS), tolerance=0.05)
