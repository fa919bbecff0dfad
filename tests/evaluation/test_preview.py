import pytest

from hf_icv.evaluation.preview import Sight, verdict


@pytest.mark.parametrize(
    ("kept", "words"),
    [
        ([True, True, None], "The answers were kept: steered, it still gets 2 of the 2"),
        ([True, True, False], "Some answers were lost: steered, it gets 2 of the 3"),
        ([True, False, None], "Many answers were lost: steered, it gets 1 of the 2"),
        ([None, None], "cannot be told"),
    ],
)
def test_the_verdict_counts_only_what_the_base_model_knew(kept, words):
    assert words in verdict([Sight("", "", "", each) for each in kept])
