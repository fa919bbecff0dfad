import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_icv import (
    LinearDecay,
    SteeredModelForCausalLM,
    SteeringConfig,
    SteeringVector,
    export_adapter,
    fit_icv,
    get_steered_model,
)
from hf_icv.cli.app import main
from hf_icv.interventions.low_rank import LowRank
from tests.support.tiny import PAIRS, WIDTH, assert_close, assert_differs


def make_edit(seed=0, rank=3):
    generator, sizes = torch.Generator().manual_seed(seed), {"hidden": WIDTH, "rank": rank}
    shapes = {name: [2, *map(sizes.get, shape)] for name, shape in LowRank.shapes.items()}
    return LowRank([1, 2], **{name: torch.randn(shape, generator=generator) for name, shape in shapes.items()})


def steer(model, **settings):
    return SteeredModelForCausalLM(model, SteeringConfig(**settings), make_edit())


def test_two_adapters_each_add_their_formula():
    hidden, edits = torch.randn(5, WIDTH), {0.5: make_edit(), -2.0: make_edit(1, rank=4)}
    found = LowRank.edit(hidden, [edit.term(2, torch.tensor([weight]), None) for weight, edit in edits.items()])
    for row, h in zip(found, hidden.double().numpy(), strict=True):
        expected = h.copy()
        for weight, edit in edits.items():
            v, o, r, t, w, *negative = (tensor[1].double().numpy() for tensor in edit.tensors.values())
            o, w = (o, w) if weight > 0 else negative
            expected += weight * (v + o + sum(np.tanh(r[k] @ h / np.sqrt(h @ h) + t[k]) * w[k] for k in range(len(t))))
        assert_close(row, torch.tensor(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_zero_strength_is_exact_and_extreme_activations_stay_finite(dtype):
    hidden = (torch.randn(3, WIDTH).sign() * torch.tensor([[0], [1], [20_000]])).to(dtype)
    still, moved = (LowRank.edit(hidden, [make_edit().term(1, torch.tensor([x]), None)]) for x in (0.0, 1.0))
    assert torch.equal(still.to(dtype), hidden)
    assert moved.to(dtype).isfinite().all()


def test_it_saves_and_loads_as_the_edit_or_as_its_vector(saved_model, prompt, tmp_path):
    (steered := steer(saved_model)).save_pretrained(tmp_path)
    vector = SteeringVector(dict(zip([1, 2], make_edit().tensors["directions"], strict=True)))
    added = SteeredModelForCausalLM(saved_model, SteeringConfig(rule="add"), vector)(**prompt).logits
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(**prompt).logits, steered(**prompt).logits)
    assert_differs(loaded(**prompt).logits, added)
    assert loaded.steering_vector["default"] == vector
    loaded.steering_config["default"].rule = "add"
    assert_close(loaded(**prompt).logits, added)
    loaded.steering_config["default"].rule = "low-rank"
    assert_close(loaded(**prompt).logits, steered(**prompt).logits)


def test_it_decays_and_batches(model, tokenizer, texts):
    steered, options = steer(model, decay=LinearDecay(3)), {"max_new_tokens": 6, "do_sample": False}
    steered.add_adapter("other", SteeringConfig(), make_edit(1, rank=2))
    names = ["default", "other", "__base__"]
    batched = steered.generate_batch(tokenizer(texts).input_ids, adapter_names=names, **options).values()
    for text, name, output in zip(texts, names, batched, strict=True):
        inputs = tokenizer([text], return_tensors="pt")
        alone = steered.generate(**inputs, adapter_names=[name], **options)[0, inputs.input_ids.shape[1] :]
        assert output.generated_tokens == alone.tolist()


def test_each_request_of_a_batch_gets_its_own_end(model, prompt):
    steered, ids = steer(model), prompt.input_ids
    together = steered(ids.expand(2, -1), steering_strength=[1, -1]).logits
    assert_close(together, torch.cat([steered(ids, steering_strength=strength).logits for strength in (1, -1)]))


def test_another_vector_leaves_the_edit_as_it_is():
    hidden, edit, vector = torch.randn(5, WIDTH), make_edit(), make_edit(1).tensors["directions"]
    weights = torch.linspace(-1, 1, 5)[:, None]
    before, after = (LowRank.edit(hidden, [each.term(2, weights, None)]) for each in (edit, edit.around(vector)))
    assert_close(after, before)
    assert torch.equal(edit.around(vector).tensors["directions"], vector)


def test_an_export_has_all_of_further_training(model, prompt, tmp_path):
    steered = get_steered_model(model, SteeringConfig(), make_edit(), is_trainable=True)
    before = steered(**prompt, labels=prompt.input_ids)
    before.loss.backward()
    torch.optim.SGD(steered.parameters(), lr=10).step()
    assert_differs(steered(**prompt).logits, before.logits)
    export_adapter(steered, tmp_path / "trained.pt", format="lm-eval")
    exported = torch.stack([each["steering_vector"].flatten() for each in torch.load(tmp_path / "trained.pt").values()])
    rebuilt = LowRank([1, 2], **make_edit().tensors | {"directions": exported})
    assert_close(get_steered_model(model, SteeringConfig(), rebuilt)(**prompt).logits, steered(**prompt).logits)


def test_an_export_is_its_vector_and_says_so(saved_model, tmp_path, capsys):
    (steered := steer(saved_model, strength=2)).save_pretrained(tmp_path / "made")
    with pytest.raises(SystemExit, check=lambda stopped: not stopped.code):
        main(["export", str(tmp_path / "made"), "--format", "lm-eval", "--out", str(tmp_path / "cli.pt")])
    assert "exports its constant vector" in capsys.readouterr().err
    export_adapter(steered, tmp_path / "python.pt", format="lm-eval")
    for name in ("cli.pt", "python.pt"):
        rows = [entry["steering_vector"].flatten() for entry in torch.load(tmp_path / name).values()]
        assert_close(torch.stack(rows), 2 * make_edit().tensors["directions"])
    assert steered.steering_config["default"].rule == "low-rank"


def test_what_must_be_exact_asks_for_the_vector(model, tokenizer, prompt):
    steered = steer(model)
    for call in (steered.merge_and_unload, lambda: steered.add_weighted_adapter(["default"], [2], "more")):
        with pytest.raises(ValueError, match=r"low-rank.*rule to 'add'"):
            call()
    with pytest.raises(ValueError, match="does not find the tensors of rule='low-rank'"):
        SteeredModelForCausalLM.from_demonstrations(model, tokenizer, PAIRS, method="mean", rule="low-rank")
    with pytest.raises(ValueError, match="needs the tensors"):
        SteeredModelForCausalLM(model, SteeringConfig(rule="low-rank", scale=1), fit_icv(model, tokenizer, PAIRS))
    steered.steering_config["default"].rule = "add"
    expected = steered(**prompt).logits
    assert_close(steered.merge_and_unload()(**prompt).logits, expected)
