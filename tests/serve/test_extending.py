"""A rule and a kind of probe that the server has never heard of."""

from contextlib import closing

import pytest
import torch
from starlette.testclient import TestClient

from hf_icv import SteeringConfig, get_steered_model
from hf_icv.registry import PROBES, RULES
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.guard import Access
from hf_icv.serve.playground.conversation import STEERED
from hf_icv.serve.playground.markup import final_readings
from hf_icv.serve.server import make_app
from tests.extending.linear import Linear
from tests.extending.mean_probe import MeanProbe
from tests.support.tiny import WIDTH, make_tokenizer

NEW = 8


@pytest.fixture(autouse=True)
def tables(monkeypatch):
    monkeypatch.setitem(RULES, "linear", Linear)
    monkeypatch.setitem(PROBES, "mean", MeanProbe)


@pytest.mark.parametrize("batching", [True, False])
def test_an_adapter_with_matrices_is_served_as_it_generates(saved_model, tokenizer, tmp_path, batching, caplog):
    down, up = torch.randn(2, 2, WIDTH, 3, generator=torch.Generator().manual_seed(0)) / 4
    steered = get_steered_model(saved_model, SteeringConfig(), Linear([0, 1], down=down, up=up.mT))
    steered.save_pretrained(tmp_path)

    def generated(strength):
        inputs = tokenizer("Once upon", return_tensors="pt")
        output = steered.generate(**inputs, steering_strength=strength, max_new_tokens=NEW, do_sample=False)
        return tokenizer.decode(output[0, -NEW:], skip_special_tokens=True)

    def served(strength):
        body = {"model": "mine", "prompt": "Once upon", "steering": strength, "max_tokens": NEW, "temperature": 0}
        return http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    catalog, access = Catalog.load([f"mine={tmp_path}"], None, "cpu", "auto"), Access.of("::1", [], [], None, None)
    with (
        closing(Engine(catalog, max_requests=1, batching=batching)) as engine,
        TestClient(make_app(catalog, engine, access), "http://localhost") as http,
    ):
        replies = {strength: served(strength) for strength in (1, 0, -1)}
        assert http.get("/health").json()["batching"] == batching
    assert replies == {strength: generated(strength) for strength in replies}
    assert len(set(replies.values())) == 3
    assert "run again alone" not in caplog.text


def test_a_probe_of_another_kind_is_loaded_and_shows_its_score(saved_model, tmp_path):
    tokenizer, labels = make_tokenizer(), [n % 2 for n in range(40)]
    texts = [f"{'zzzz' if label else 'aaaa'} {n}" for n, label in enumerate(labels)]
    (probe := MeanProbe.fit(saved_model, tokenizer, texts, labels, layer=1)).save_pretrained(tmp_path)

    catalog = Catalog.load([f"sleepy={tmp_path}"], None, "cpu", "auto")
    assert (catalog.adapters, type(catalog.probes["sleepy"])) == ([], MeanProbe)
    replies = ["zzzz 77", "aaaa 77"]
    for reply, score in zip(replies, probe.score(saved_model, tokenizer, replies), strict=True):
        reading = final_readings(catalog, STEERED, [{"role": "assistant", "content": reply}])
        assert "Probe: sleepy" in reading
        assert f"scores {score:.0%}" in reading
