"""Assembles the engine's parts around a fake runner, and checks their books after every step."""

import collections
import itertools
from pathlib import Path

from llmrun.config.heads import Head, HeadKind
from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.controls import Controls
from llmrun.engine.core import EngineCore
from llmrun.engine.kv.disk_cache import DiskCache
from llmrun.engine.kv.disk_saver import DiskSaver
from llmrun.engine.kv.host_cache import CopyCosts, HostCache
from llmrun.engine.kv.offload import KVOffload
from llmrun.engine.kv.pool import KVPool
from llmrun.engine.kv.prefix_cache import PrefixCache
from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.pipeline.policy import PipelinePolicy
from llmrun.engine.prefill_budget import PrefillBudget
from llmrun.engine.protocol import Generate
from llmrun.engine.request import Request
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.draft_model import DraftModelProposer
from llmrun.engine.spec_decode.head import HeadProposer
from llmrun.engine.spec_decode.head_cache import HeadCache
from llmrun.engine.spec_decode.head_steps import head_steps
from llmrun.engine.spec_decode.ngram import NgramProposer
from llmrun.engine.spec_decode.policy import SpeculationPolicy
from llmrun.system.paths import cache_folder
from tests.support.fakes import FakeDeviceCache, FakeHead, FakeRunner, FakeVocabulary, erring, fake_logits

VOCABULARY = FakeVocabulary()
_TOKEN_BITS = 2**32 - 1  # a test may tell cells of one token apart by the other bits of their keys


class Engine:
    def __init__(
        self,
        parallel=4,
        spare=8,
        capacity=256,
        budget=16,
        recurrent=False,
        step_s=1,
        *,
        lookup=False,
        draft_logits=None,
        fixed=None,
        logits=fake_logits,
        proposers=(),
        window=False,
        host_bytes=0,
        attends_to_idle_cells=False,
        is_on_cpu=False,
        depth=None,
        delay=0,
        head=False,
        snapshots=0,
        disk_bytes=0,
        vision=None,
    ):
        self.vision = vision
        self._image_cells = {}  # what the runner should hold for each key
        self.capacity = capacity
        self.copy_s = 0  # of any state; a token takes 10 ms to compute
        checkpoints = recurrent or window

        costs = CopyCosts(lambda *_: self.copy_s, lambda: 0.01)

        def prefix_cache(runner, host_bytes, drafts, disk=None):
            pool = KVPool(runner, parallel + spare, capacity)
            host = HostCache(pool, runner, costs, host_bytes, checkpoints, disk=disk)
            return PrefixCache(pool, host, rollbacks=drafts and recurrent)

        self.runner = FakeRunner(parallel + spare, capacity, budget, recurrent, logits, window)
        self.memory = FakeDeviceCache(self.runner)
        self.runner.snapshots = snapshots if recurrent else 0
        runner = self.runner
        proposers = list(proposers)
        if head:
            self.head = FakeHead(parallel + spare, capacity + 64, max(budget, 64), erring(logits, 0.3))
            steps = head_steps(Head(HeadKind.MTP, "fake", None, 8), self.head, mask_token=0)
            runner = HeadCache(self.runner, steps, parallel + spare, self.head.budget, row_width=1)
            proposers.append(HeadProposer(runner, most_tokens=8))
        if lookup:
            proposers.append(NgramProposer(offers_unlikely=bool(fixed)))
        if draft_logits:
            self.draft_runner = FakeRunner(parallel + spare, capacity, budget, recurrent, draft_logits, window)
            draft_cache = prefix_cache(self.draft_runner, 0, drafts=True)
            proposers.append(DraftModelProposer(self.draft_runner, draft_cache, budget, VOCABULARY.size, checkpoints))
        self.runner.delay = delay
        self.pipeline = PipelinePolicy(depth)
        speculation = SpeculationPolicy(proposers, self.pipeline, 64, fixed, recomputes=recurrent)
        self.disk = DiskCache(Path("model.gguf"), "fake", str(head), disk_bytes) if disk_bytes else None
        self.cache = prefix_cache(runner, host_bytes, bool(proposers), self.disk)
        self.announced = []
        self.saver = self.disk and DiskSaver(self.disk, self.cache, runner, costs, checkpoints, self.announced.append)
        self.scheduler = Scheduler(
            self.cache,
            self.pipeline,
            parallel,
            budget,
            checkpoints,
            attends_to_idle_cells=attends_to_idle_cells,
            is_on_cpu=is_on_cpu,
        )
        self.offload = KVOffload(self.memory, self.cache, self.scheduler, speculation, cache_folder())
        self.events = collections.defaultdict(list)
        output_buffer = OutputBuffer(
            self._record, itertools.count(step_s, step_s).__next__
        )  # slow steps hold nothing back
        self.loop = EngineCore(
            runner,
            self.scheduler,
            speculation,
            self.pipeline,
            self.offload,
            output_buffer,
            PrefillBudget(),
            self.saver,
            vision and vision.encoder,
        )
        if vision:  # the parent's answer would end a wait for it
            next_job = vision.encoder.next_job
            vision.encoder.next_job = lambda running: (next_job(running), vision.needs and self.loop.wake())[0]
        self.control = Controls(self.loop, devices=(), free_bytes=len).carry_out

    def _record(self, events):
        for id, event in events:
            self.events[id].append(event)

    def request(self, id, prompt, images=None, **options):
        command = Generate("", SamplingParams(ignore_eos=True).updated(options), seed=id)
        return Request(id, 0, command, prompt, VOCABULARY, self.capacity, images=images)

    def submit(self, id, prompt, **options):
        self.loop.submit([self.request(id, prompt, **options)])

    def submit_images(self, id, parts, **options):
        """Returns what the prompt's cells should hold."""
        tokens, images, cells = self.vision.tokenize(id, parts, None if options.get("cache_prompt", True) else id)
        request = self.request(id, tokens, images, **options)
        self._image_cells |= zip(request.keys, cells, strict=True)
        self.loop.submit([request])
        return cells

    def step(self):
        if self.vision:
            self.vision.send_pixels()
        self.loop.take_messages()
        if self.loop.has_work:
            self.loop.step()
        if self.runner.is_open:
            slots = self.cache.pool.slots
            cells = [[self._image_cells.get(key, key & _TOKEN_BITS) for key in slot.keys] for slot in slots]
            assert cells == self.runner.tokens
            assert self.cache.pool.used == self.runner.used
        rollbacks = self.cache._rollbacks.values() if self.loop._in_flight else ()
        assert set(self.cache.pool.running) == {*self.scheduler.running.values(), *rollbacks}
        assert self.cache.host.size_bytes <= self.cache.host.most_bytes

    def finish(self):
        for _ in range(20000):
            self.step()
            if self.scheduler.idle and not self.loop._in_flight:
                return
        raise AssertionError("the requests never finished")

    def tokens(self, id):
        return [step.token for step in self.events[id]]

    def cached(self, id):
        return self.events[id][-1].finish.cached_tokens

    def ask(self, prompt, max_tokens=5):
        """Runs a request, and returns how much of its prompt was cached, and the prompt with its reply."""
        id = len(self.events)
        self.submit(id, prompt, max_tokens=max_tokens)
        self.finish()
        assert self.tokens(id) == self.alone(id, prompt, max_tokens=max_tokens)
        return self.cached(id), [*prompt, *self.tokens(id)]

    def alone(self, id, prompt, **options):
        """Returns the tokens that the request draws without a scheduler or a cache."""
        request = self.request(id, prompt, **options)
        tokens = []
        while True:
            step = request.advance(self.runner.logits(request.tokens))
            tokens.append(step.token)
            if step.finish:
                return tokens
