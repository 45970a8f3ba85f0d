"""Holds one choice of a request inside the engine, and turns rows of logits into its tokens and text.

Draws depend only on the seed, the choice and the position, and the state of penalties, stop strings, grammars and
the reasoning budget follows from the tokens. So a reply doesn't depend on how it was scheduled, and another engine can
go on with it.
"""

import math
import time
from collections.abc import Sequence

from llmrun.engine.detokenizer import Detokenizer
from llmrun.engine.kv.keys import token_keys
from llmrun.engine.line_limits import LineLimits
from llmrun.engine.protocol import Failed, Finish, Generate, SlotReport, Step
from llmrun.engine.reasoning_budget import ReasoningBudget
from llmrun.engine.sample.grammar_matcher import GrammarMatcher, is_marker
from llmrun.engine.sample.infill_filter import InfillFilter
from llmrun.engine.sample.logprobs import logprob_of
from llmrun.engine.sample.sampler import Sampler
from llmrun.engine.sample.user_processors import UserProcessors
from llmrun.engine.stop_strings import StopStrings
from llmrun.engine.tokenizer import Tokenizer
from llmrun.engine.vision.prompt_images import PromptImages
from llmrun.errors import Error
from llmrun.outputs import Logprob
from llmrun.text.reply_parts import ReplyParts
from llmrun.types.batch import Rows, Span
from llmrun.types.logits import Logits, RowCut


class Request:
    """One choice, from its prompt to its last token. It is made on any thread, and then belongs to the decode thread.

    The scheduler sees what it holds only through `keys` and `span`. Its last token has been drawn but not computed.
    """

    def __init__(
        self,
        id: int,
        choice: int,
        command: Generate,
        prompt: Sequence[int],
        vocabulary: Tokenizer,
        max_length: int,
        grammar: GrammarMatcher | None = None,
        images: PromptImages | None = None,
    ) -> None:
        self.id = id
        self._choice = choice
        self._sampling = command.sampling
        self._markers = command.markers
        self._vocabulary = vocabulary
        self.tokens = list(prompt)  # the prompt, and then the reply
        self.keys = token_keys(prompt)  # what the prefix cache compares
        self.images = images
        if images:
            images.mark(self.keys)
        self.prompt_length = len(prompt)
        self._max_length = max_length
        if self._sampling.max_tokens is not None:
            self._max_length = min(max_length, len(prompt) + self._sampling.max_tokens)

        infill = command.infill
        may_end_anywhere = bool(vocabulary.end_tokens) and not (grammar or self._sampling.ignore_eos)
        # Code has no control tokens, and models end an infill with some that llama.cpp doesn't count as end tokens.
        self._ends_at_control = bool(infill) and may_end_anywhere
        self._line_limits = LineLimits(infill.indent, infill.seconds) if infill else None
        last_filter = InfillFilter(vocabulary) if infill and infill.ends_when_unsure and may_end_anywhere else None
        text = images.without_images(prompt) if images else prompt
        users = UserProcessors(command.processors, text) if command.processors else None
        self._sampler = Sampler(self._sampling, command.seed, choice, text, vocabulary, grammar, last_filter, users)

        outline = command.outline
        budget = command.reasoning_budget
        parts = ReplyParts(outline) if outline and (self._sampling.stop or budget is not None) else None
        self._budget: ReasoningBudget | None = None
        if outline and parts and budget is not None:
            self._budget = ReasoningBudget(budget, outline.reasoning_close, parts, vocabulary)
        self._stop_strings = StopStrings(self._sampling.stop)
        self._detokenizer = Detokenizer(self._stop_strings, parts)

        self._prompt_logprobs: list[Logprob] = []
        if self._sampling.prompt_logprobs and choice == 0:
            self._prompt_logprobs.append(Logprob(prompt[0], vocabulary.piece(prompt[0])[0], math.nan))
        # While this is true, it needs the logits of every token, for its prompt's log probabilities.
        self.is_scoring = 0 < len(self._prompt_logprobs) < len(prompt)
        self.cache_prompt = self._sampling.cache_prompt  # whether it may profit from other requests
        self.may_reuse = self.cache_prompt and not self.is_scoring  # whether it may start from cached cells
        self.has_output = False  # whether this engine has drawn a token for it
        self.is_finished = False
        self.guesses: list[int] = []  # the draft tokens in flight, which follow `tokens`
        self.last_step = 0  # the scheduler's number of the latest step that it was in

        self._cached_tokens = 0
        self._draft_tokens = 0
        self._accepted_draft_tokens = 0
        self._started_at = 0.0
        self._first_token_at = 0.0

        if command.made:  # an earlier engine began the reply
            for token, logprob in command.made[choice] or ():
                self._append(token, logprob)

    @property
    def is_streaming(self) -> bool:
        """Tells whether the reply has more than one token."""
        return len(self.tokens) > self.prompt_length + 1

    @property
    def expected_tokens(self) -> Sequence[int]:
        """Returns the next tokens, as far as the reasoning budget or the grammar's usual spelling leaves no choice."""
        if self._budget and self._budget.forced:
            return self._budget.forced
        grammar = self._sampler.grammar
        return grammar.expected if grammar else ()

    @property
    def draft_room(self) -> int:
        """Returns how many draft tokens fit before the last token that it may draw."""
        return max(0, self._max_length - len(self.tokens) - 1)

    def report(self, computed_tokens: int) -> SlotReport:
        """Says how far it has come, given the cells that its slot holds."""
        return SlotReport(
            request_id=self.id,
            prompt_tokens=self.prompt_length,
            cached_tokens=self._cached_tokens,
            computed_tokens=computed_tokens,
            completion_tokens=len(self.tokens) - self.prompt_length,
            remaining_tokens=self._max_length - len(self.tokens),
        )

    def start(self, cached_tokens: int) -> None:
        """Notes that it has been given a slot with that many cells. This happens again after a preemption."""
        if not self._started_at:
            self._started_at = time.perf_counter()
            self._cached_tokens = min(cached_tokens, self.prompt_length)
        self.may_reuse = not self.is_scoring  # from now on the cells are its own, whatever `cache_prompt` says

    def span(self, sequence: int, start: int, end: int, draft: Sequence[int]) -> Span:
        """Returns the span that computes its cells from `start` to `end`, and then the draft, which joins `guesses`."""
        if self.images and (span := self.images.span(sequence, start, end)):
            return span
        inputs = self.tokens[start:end]
        inputs += draft
        if self.is_scoring or start >= len(self.tokens):
            outputs = len(inputs)
        elif end == len(self.tokens):
            outputs = 1 + len(draft)
        else:
            outputs = 0
        self.guesses += draft
        self._draft_tokens += len(draft)
        is_steered = self._budget is not None and self._budget.is_spent
        needs_whole_rows = self._sampling.logprobs or self.is_scoring or is_steered
        top_logits_suffice = self._sampler.top_logits_suffice and not needs_whole_rows
        positions = self.images.text_positions(start, len(inputs)) if self.images else None
        return Span(sequence, start, inputs, outputs, positions, None, top_logits_suffice)

    def update_from_logits(self, span: Span, rows: Rows, cuts: Sequence[RowCut | None] = ()) -> list[Step | Failed]:
        """Takes the rows of its oldest span in flight, which it may change, and returns an event for each token.

        It goes on to the next row for as long as it draws what was guessed.
        """
        start = span.start + len(span.inputs) - len(rows)  # the cell of the first row
        if self.is_scoring:
            self._score_prompt(start, rows)
        events: list[Step | Failed] = []
        for index in range(len(self.tokens) - 1 - start, len(rows)):
            guess = self.guesses.pop(0) if self.guesses else None
            try:
                step = self.advance(rows[index], guess, cuts[index] if cuts else None)
            except Error as error:
                events.append(Failed(error))
                break
            events.append(step)
            if step.finish or step.token != guess:
                break
        return events

    def advance(self, logits: Logits, drafted: int | None = None, cut: RowCut | None = None) -> Step:
        """Draws the next token, whatever was `drafted` for it. It changes the logits."""
        if not self.has_output:
            self.has_output = True
            self._first_token_at = time.perf_counter()
        if len(self.tokens) >= self._max_length:  # max_tokens is 0
            return Step(self._choice, None, "", (), self._finish("length"))
        raw_logits = logits.copy() if self._sampling.logprobs else None
        token = self._sampler.sample(logits, len(self.tokens), self._budget, cut)
        if token == drafted:
            self._accepted_draft_tokens += 1
        logprob = None if raw_logits is None else self._logprob(raw_logits, token)
        return self._append(token, logprob)

    def guess(self, logits: Logits, ahead: int) -> int:
        """Returns what it would draw from a drafter's logits, that many tokens after the next. It changes them."""
        if len(logits) == self._vocabulary.size:
            self._sampler.process_draft(logits, ahead)
        return self._sampler.draw(logits, len(self.tokens) + ahead)

    def _append(self, token: int, logprob: Logprob | None) -> Step:
        """Adds a token to the reply, and ends the reply if the token or its text calls for that."""
        self.tokens.append(token)
        self.keys.append(token)
        data, is_control = self._vocabulary.piece(token)
        is_hidden = is_control and not is_marker(data, self._markers)
        is_end_token = token in self._vocabulary.end_tokens
        if is_hidden and (self._ends_at_control or self._stop_strings.is_stop_token(data)):
            is_end_token = True
        if is_end_token:
            data = b""
            logprob = None
        else:
            self._sampler.accept(token)
            if is_hidden:
                data = b""
        is_full = len(self.tokens) == self._max_length
        text, logprobs = self._detokenizer.feed(data, logprob, last=is_end_token or is_full)
        if self._budget:
            self._budget.accept(token, self._detokenizer.is_inside_character)
        if self._line_limits:
            text = self._line_limits.feed(text)
            is_full = is_full or self._line_limits.is_reached
        finish = None
        if is_end_token or self._stop_strings.found:
            finish = self._finish("stop")
        elif is_full:
            finish = self._finish("length")
        return Step(self._choice, token, text, logprobs, finish, logprob, self._cached_tokens)

    def _score_prompt(self, start: int, rows: Rows) -> None:
        """Each row scores the token after its own. After a preemption, some rows are of tokens already scored."""
        for index, logits in enumerate(rows, start + 1):
            if index == len(self._prompt_logprobs) and index < self.prompt_length:
                self._prompt_logprobs.append(self._logprob(logits, self.tokens[index]))
        self.is_scoring = len(self._prompt_logprobs) < self.prompt_length
        self.may_reuse = not self.is_scoring

    def _logprob(self, logits: Logits, token: int) -> Logprob:
        return logprob_of(logits, token, self._sampling.top_logprobs, self._vocabulary)

    def _finish(self, reason: str) -> Finish:
        self.is_finished = True
        return Finish(
            reason,
            cached_tokens=self._cached_tokens,
            prefill_s=self._first_token_at - self._started_at,
            decode_s=time.perf_counter() - self._first_token_at,
            draft_tokens=self._draft_tokens,
            draft_tokens_accepted=self._accepted_draft_tokens,
            stop=self._stop_strings.found,
            prompt_logprobs=tuple(self._prompt_logprobs),
        )
