import pytest
import torch

from hf_icv import CosineDecay, ExponentialDecay, LinearDecay, StepDecay


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        (ExponentialDecay(0.5), [1, 0.5, 0.25, 0.125, 0.0625]),
        (ExponentialDecay(0.5, floor=0.2), [1, 0.5, 0.25, 0.2, 0.2]),
        (ExponentialDecay(0), [1, 0, 0, 0, 0]),
        (LinearDecay(2), [1, 0.5, 0, 0, 0]),
        (LinearDecay(3, floor=0.4), [1, 0.8, 0.6, 0.4, 0.4]),
        (CosineDecay(3), [1, 0.75, 0.25, 0, 0]),
        (CosineDecay(3, floor=0.2), [1, 0.8, 0.4, 0.2, 0.2]),
        (StepDecay(2, floor=0.1), [1, 1, 0.1, 0.1, 0.1]),
    ],
)
def test_schedules_follow_their_definitions(decay, expected):
    assert decay.factor(torch.arange(5)).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ExponentialDecay(1.1),
        lambda: ExponentialDecay(float("nan")),
        lambda: LinearDecay(0),
        lambda: CosineDecay(2.5),
        lambda: StepDecay(3, floor=-1),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="Decay needs a"):
        make()


def test_a_decay_on_a_bare_model_raises_instead_of_doing_nothing(model, prompt):
    with pytest.raises(ValueError, match="not steered"):
        model.generate(**prompt, max_new_tokens=1, logits_processor=[ExponentialDecay(0.9)])
