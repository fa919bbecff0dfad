from collections import Counter

import pytest

from hf_icv import SteeredModelForCausalLM
from hf_icv.fitting import demonstrations
from tests.support.tiny import PAIRS, make_tokenizer


@pytest.mark.parametrize("method", [None, "preference", "mean", "pca"])
@pytest.mark.parametrize("prompt", [None, "Well?"])
def test_each_pair_is_checked_once_and_tokenized_once(model, monkeypatch, method, prompt):
    tokenizer, pairs = make_tokenizer(chat=True), [(prompt, f"{source}#", f"{target}#") for source, target in PAIRS]
    checked, tokenized = [], []
    check, tokenize = demonstrations._check_pair, type(tokenizer).__call__
    monkeypatch.setattr(demonstrations, "_check_pair", lambda pair, where: checked.append(pair) or check(pair, where))
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, text, **how: tokenized.append(text) or tokenize(self, text, **how)
    )
    SteeredModelForCausalLM.from_demonstrations(model, tokenizer, iter(pairs), method=method)

    calls = [[given] if isinstance(given, str) else given for given in tokenized]
    texts = [text for _, *both in pairs for text in both]
    assert checked == pairs
    assert Counter(text for text in texts for call in calls for each in call if each.endswith(text)) == Counter(texts)
    if prompt is None:
        assert sum(any(each.endswith("#") for each in call) for call in calls) == 1
