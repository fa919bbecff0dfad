import json

import pytest
import torch

from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector
from hf_icv.cli.app import main
from hf_icv.serve.playground.markup import favourites
from tests.support.tiny import DEPTH, VOCABULARY, WIDTH, make_vector, steer

PROMPTS = ["The soup was", "Hi there"]


def towards(model, token):
    shift = 20 * model.lm_head.weight[VOCABULARY[token]]
    return SteeringVector({0: torch.zeros(WIDTH), DEPTH - 1: shift})


def test_a_vector_along_a_tokens_row_promotes_it_from_its_own_block(model, tokenizer):
    steered = SteeredModelForCausalLM(model, SteeringConfig(rule="add"), vector := towards(model, "q"))
    steered.add_adapter("against", SteeringConfig(rule="add", strength=-2), vector)
    found = steered.explain(tokenizer, PROMPTS)
    assert found.promoted[0].token == "q"
    assert all(each.after < each.before for each in found.suppressed)
    assert [(part.layer, part.effect) for part in found.blocks] == [(0, 0), (DEPTH - 1, pytest.approx(1, abs=1e-3))]
    assert found.cosines == pytest.approx({"against": -1})
    assert "'q'" in str(found)


def test_a_length_is_a_share_of_the_activations(model, tokenizer):
    model.model.layers[1].register_forward_hook(lambda _, __, out: 8 * torch.nn.functional.normalize(out, dim=-1))
    vector = make_vector(layers=[1])
    (part,) = SteeredModelForCausalLM(model, SteeringConfig(rule="add", scale=0.5), vector).explain(tokenizer).blocks
    assert (part.effect, part.length) == pytest.approx((1, 0.5 * vector.directions[1].norm().item() / 8), rel=1e-4)


@pytest.mark.parametrize("rule", ["norm", "mlp", "remove"])
def test_other_rules_are_explained_too(model, tokenizer, rule):
    blocks = steer(model, rule=rule).explain(tokenizer, PROMPTS).blocks
    assert [part.length is None for part in blocks] == [rule == "mlp"] * DEPTH


def test_an_adapter_that_does_nothing_is_refused(model, tokenizer):
    with pytest.raises(ValueError, match="nothing to explain"):
        steer(model, strength=0).explain(tokenizer, PROMPTS)


def test_the_command_names_the_others_and_keeps_them_off_the_card(saved_model, tmp_path, capsys):
    folder, other = tmp_path / "a", tmp_path / "private"
    SteeredModelForCausalLM(saved_model, SteeringConfig(rule="add"), towards(saved_model, "<")).save_pretrained(folder)
    steer(saved_model).save_pretrained(other)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(f"explain {folder} --beside {other} --update-card --json --plot {tmp_path}/a.svg".split())
    assert list(json.loads(capsys.readouterr().out)["cosines"]) == [str(other)]
    assert "<svg" in (tmp_path / "a.svg").read_text()
    card = (folder / "README.md").read_text()
    assert "| '&lt;' |" in card
    assert "(hf_icv_explanation.png)" in card
    assert "private" not in card + (folder / "config.json").read_text()
    assert not any(path.is_dir() for path in folder.iterdir())
    assert "More of “&lt;”" in favourites(SteeredModelForCausalLM.from_pretrained(folder).steering_config["default"])
