"""Hold a reply to a JSON schema, with llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_icv.extras import require
from hf_icv.tokens.tokenizing import Tokenizer

# With free spacing, a strongly steered model could write spaces for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Where a reply stands within its schema."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allow(self, scores: Tensor) -> Tensor:
        """`scores` [1, vocabulary], without the tokens that the schema rules out here."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self.check()
        return scores.masked_fill(allowed[: scores.shape[1]].to(scores.device) == 0, -torch.inf)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)

    def check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0][:300]
            raise ValueError(
                f"The schema cannot be followed: {'use anyOf for oneOf' if 'coerce_one_of' in cause else cause}"
            )


class Grammars:
    """Makes them for one model. That takes about a second, so keep it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: Sequence[int]) -> None:
        self._library = require("llguidance", "api", "A JSON schema")
        if not ends:
            raise ValueError("The model has no end token, so a reply could not end with its JSON.")
        try:
            self._tokens = require("llguidance.hf", "api", "A JSON schema").from_tokenizer(
                tokenizer, max(vocabulary, len(tokenizer)), list(ends)
            )
        except ValueError as error:
            raise ValueError(f"This model's tokenizer cannot be held to a schema: {str(error)[:200]}") from None

    def of(self, schema: Mapping[str, Any]) -> Grammar:
        # Under "x-guidance", a schema could ask for the keywords that llguidance lacks to be ignored.
        grammar = json.dumps({"grammars": [{"json_schema": {**schema, "x-guidance": _SPACING}}]})
        (found := Grammar(self._library.LLMatcher(self._tokens, grammar, log_level=0))).check()
        return found
