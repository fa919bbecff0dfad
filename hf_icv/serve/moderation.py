"""OpenAI's moderations, with a category for each concept probe."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from hf_icv.adapter.adapters import BASE
from hf_icv.progress import following_progress
from hf_icv.serve.catalog import Catalog, is_far_too_long
from hf_icv.serve.errors import Refusal
from hf_icv.tokens.tokenizing import as_text, tokenize


def check_texts(catalog: Catalog, texts: Sequence[str]) -> None:
    """Together they may be as long as one prompt, so that no request holds up the others for longer than that."""
    if not catalog.concepts:
        raise Refusal("This server has no concept probe to moderate with. Name one when you start it.", status=404)
    tokenizer, limit = catalog.tokenizer, catalog.max_tokens - 1  # with room for a probe's lead
    if is_far_too_long(tokenizer, "\n".join(texts), limit) or limit < sum(
        len(each.ids) for each in tokenize(tokenizer, [as_text(tokenizer, text) for text in texts], special=True)
    ):
        message = f"The input has more than {limit} tokens in all. Send it in parts."
        raise Refusal(message, "input", "context_length_exceeded")


def moderate(catalog: Catalog, texts: Sequence[str]) -> dict[str, Any]:
    """The response's body. The unsteered model reads the texts, and a blank one scores 0."""
    said, scores = [text for text in dict.fromkeys(texts) if text.strip()], {}
    with following_progress(lambda _: None):  # and not in the server's log
        for name, probe in catalog.concepts.items():
            try:
                found = probe.score(catalog.steered.base_model, catalog.tokenizer, said)
            except ValueError as error:
                raise Refusal(str(error), "input") from error
            scores[name] = dict(zip(said, found.tolist(), strict=True))
    results = [_result(catalog, {name: own.get(text, 0.0) for name, own in scores.items()}) for text in texts]
    return {"id": f"modr-{uuid.uuid4().hex}", "model": BASE, "results": results}


def _result(catalog: Catalog, scores: Mapping[str, float]) -> dict[str, Any]:
    flags = {name: catalog.concepts[name].flags(score) for name, score in scores.items()}
    return {
        "flagged": any(flags.values()),
        "categories": flags,
        "category_scores": scores,
        "category_applied_input_types": {name: ["text"] for name in scores},
    }
