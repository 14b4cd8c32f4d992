"""Hold an answer to its grammar and its bad words: check left to right, repair from a refusal.

A policy commits tokens in any order, and the worker sends those that form a final prefix. Only
the valid part of that is emitted. From the first refusal on, the request is *under repair*: its
first open position is drawn under a mask in every step, and forced text is filled in here.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from vllm.v1.request import Request

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.scheduler.compilers import Compilers
from vllm_dllm.scheduler.json_grammars import make_json_strict
from vllm_dllm.scheduler.layout import Layout
from vllm_dllm.scheduler.messages import Repair


class DeadEnd(Exception):
    """No token of the vocabulary can continue the answer."""


class Grammars:
    """vLLM's StructuredOutputManager, except that it does not advance a grammar after each step.

    A `Constraint` has done that by then, and not every backend can roll back.
    """

    def __init__(self, manager: Any) -> None:
        self.manager = manager
        manager.executor = Compilers()
        make_json_strict(manager)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.manager, name)

    def accept_tokens(self, request: Request, tokens: list[int]) -> bool:
        return True


class Constraint:
    """One request's grammar and bad words, and the part of its answer that they have accepted."""

    def __init__(self, request: Request, layout: Layout, model: ModelTraits, manager: Any) -> None:
        self._request, self._model, self._manager = request, model, manager
        self._sampling = Sampling.from_params(request.sampling_params)
        self._answer: list[int] = []
        # A forced token has no pass, and so no logprobs.
        self._forces_tokens = request.sampling_params.num_logprobs is None
        # With a causal cache the answer must equal left-to-right decoding's, which may cut a forced
        # text into other tokens. So only single tokens are forced then.
        self._forces_text = self._forces_tokens and not layout.causal_cache
        self._drawable: np.ndarray | None = None
        self.bitmask: np.ndarray | None = None
        """The tokens allowed at the first open position. None until the request is under repair."""
        self.repair: Repair | None = None
        """A repair that has not been sent to the worker yet."""
        self.approved_end = 0
        """The position before which the tokens that lookahead assumes are valid."""

    def check(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        """Returns the valid part of the newly final `tokens`, and the forced ones after it."""
        start = len(self._answer)
        valid = tokens[: self._advance(tokens)]
        if self._has_ended() or (len(valid) == len(tokens) and self.bitmask is None):
            return valid, []
        self._force()
        forced = self._answer[start + len(valid) :]
        if forced or len(valid) < len(tokens):
            self.repair = Repair(self._request.num_prompt_tokens + start + len(valid), forced)
        return valid, forced

    def approve(self, assumed: list[int]) -> None:
        """Set `approved_end` past the valid prefix of `assumed`, without advancing the grammar. A
        guess may assume only tokens that `check` will accept, so that no step is ever undone."""
        request, answer, count = self._request, self._answer, len(assumed)
        if assumed and (structured := request.structured_output_request):
            free = self._manager._get_constraint_bounds(request, assumed).grammar_start
            if free < count:
                count = free + len(structured.grammar.validate_tokens(assumed[free:]))
        length = len(answer)
        for token in assumed[:count]:
            if token in self._bad_endings():
                break
            answer.append(token)
        self.approved_end = request.num_prompt_tokens + len(answer)
        del answer[length:]

    def _has_ended(self) -> bool:
        answer = self._answer
        stopped = bool(answer) and answer[-1] in self._sampling.ends_at
        return stopped or len(answer) >= self._request.max_tokens

    def _advance(self, tokens: Sequence[int]) -> int:
        """Take in the longest valid prefix of `tokens` that the answer has room for. Returns its
        length."""
        structured, grammar_start = self._request.structured_output_request, len(tokens) + 1
        if structured is not None:
            bounds = self._manager._get_constraint_bounds(self._request, tokens)
            grammar_start = bounds.grammar_start
        count = 0
        for token in tokens:
            if self._has_ended() or token in self._bad_endings():
                break
            if count >= grammar_start and not self._grammar_accepts(token):
                break
            self._answer.append(token)
            count += 1
        # Reasoning is over once the grammar has taken a token, or the end marker was the last.
        if count > grammar_start or (structured and count == bounds.constraint_start):
            structured.reasoning_ended = True
        return count

    def _grammar_accepts(self, token: int) -> bool:
        # Some backends know only the tokenizer's end token, so every stop is checked as that one.
        if token in self._sampling.stop_ids:
            token = self._manager.tokenizer.eos_token_id
        grammar = self._request.structured_output_request.grammar
        return grammar.is_terminated() or grammar.accept_tokens(self._request.request_id, [token])

    def _bad_endings(self) -> list[int]:
        """The tokens that would complete a bad word."""
        answer, words = self._answer, (w for w in self._sampling.bad_words if len(w) > 1)
        return [word[-1] for word in words if answer[1 - len(word) :] == list(word[:-1])]

    def _force(self) -> None:
        """Append every token that has no alternative, and set `bitmask` for the next position."""
        while not self._has_ended():
            if self._forces_text and self._advance(self._forced_text()):
                continue
            allowed = self._allowed()
            # These few are enough to tell whether there is one choice, or nothing but stops.
            choices = np.flatnonzero(allowed)[: len(self._sampling.stop_ids) + 2].tolist()
            if not choices:
                raise DeadEnd
            self.bitmask = np.packbits(allowed, bitorder="little").view(np.int32)
            only_stops = set(choices) <= set(self._sampling.ends_at)
            if not (self._forces_tokens and (len(choices) == 1 or only_stops)):
                return
            ends = (end for end in self._sampling.ends_at if end in choices)
            if not self._advance([next(ends, choices[0])]):
                raise DeadEnd

    def _forced_text(self) -> list[int]:
        """All but the last token of the text that must come next. The model picks that one,
        since it may rather join it to what follows."""
        structured = self._request.structured_output_request
        if structured is None or not structured.reasoning_ended:
            return []
        grammar, text = structured.grammar, ""
        with suppress(UnicodeDecodeError):  # the forced bytes start or end inside a character
            if hasattr(grammar, "matcher") and not grammar.is_terminated():
                text = grammar.matcher.find_jump_forward_string()
            elif hasattr(grammar, "ll_matcher"):
                text = grammar.ll_matcher.compute_ff_bytes().decode()
        tokens = self._manager.tokenizer.encode(text, add_special_tokens=False) if text else []
        drawable, stops = self._drawable_tokens(), self._sampling.stop_ids
        usable = all(drawable[token] and token not in stops for token in tokens)
        return tokens[:-1] if usable else []

    def _drawable_tokens(self) -> np.ndarray:
        if self._drawable is None:
            model = self._model
            self._drawable = self._sampling.allowed(-(-model.vocab_size // 32) * 32)
            self._drawable[model.mask_column] = self._drawable[model.tokenizer_size :] = False
        return self._drawable

    def _allowed(self) -> np.ndarray:
        """[padded vocab]: which tokens may come next."""
        request, allowed = self._request, self._drawable_tokens().copy()
        stops = [token for token in self._sampling.stop_ids if 0 <= token < len(allowed)]
        if request.use_structured_output:
            req_id = request.request_id
            (words,) = self._manager.grammar_bitmask({req_id: request}, [req_id], {})
            by_grammar = np.unpackbits(words.view(np.uint8), bitorder="little").view(np.bool_)
            by_grammar[stops] = by_grammar[self._manager.tokenizer.eos_token_id]
            allowed &= by_grammar
        allowed[self._bad_endings()] = False
        if len(self._answer) < self._sampling.min_tokens:
            going_on = allowed.copy()
            going_on[stops] = False
            return going_on if going_on.any() else allowed  # a finished grammar beats min_tokens
        return allowed
