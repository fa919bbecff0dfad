import tempfile

import pytest

from hf_icv import fit_icv, fit_probe
from tests.support.limits import no_room_for_activations
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, assert_close


def pca(model, tokenizer):
    return dict(fit_icv(model, tokenizer, PAIRS, method="pca").directions)


def probe(model, tokenizer):
    return fit_probe(model, tokenizer, STATEMENTS, LABELS).score(model, tokenizer, STATEMENTS)


@pytest.mark.filterwarnings("ignore:No layer beats chance")
@pytest.mark.parametrize("fit", [pca, probe])
def test_activations_beyond_the_memory_budget_go_through_a_file_and_give_the_same_fit(
    model, tokenizer, fit, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))  # which is not there yet
    expected = fit(model, tokenizer)
    with no_room_for_activations():
        with pytest.raises(FileNotFoundError):
            fit(model, tokenizer)
        (tmp_path / "scratch").mkdir()
        assert_close(fit(model, tokenizer), expected)
    assert not list((tmp_path / "scratch").iterdir())
