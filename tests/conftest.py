import gc
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings
from transformers import AutoModelForCausalLM

from hf_icv.fit.methods.practice import method as practice
from hf_icv.fit.prompts import pool
from hf_icv.fit.training import Imitation
from tests.support.concepts import fit_digits
from tests.support.hub import Hub
from tests.support.tiny import make_model, make_tokenizer

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spare the garbage collector all that was imported. transformers collects often, and each time would walk it."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def model():
    return make_model()


@pytest.fixture
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def short_practice(monkeypatch):
    """Practice has no long replies and no code, so that a test knows every text."""
    monkeypatch.setattr(practice, "pool", lambda *args: pool(*args) if "short" in args else [])


@pytest.fixture
def positive_end_alone(monkeypatch):
    """So that every text that a test sees trained on is one for strength 1."""
    monkeypatch.setattr(Imitation, "train_negative_end", lambda self, runner, edit, *_: edit)


@pytest.fixture
def brief_practice(short_practice, positive_end_alone, monkeypatch):
    """For a test of what is practised, and not of what is learnt."""
    monkeypatch.setattr(practice, "Imitation", partial(practice.Imitation, steps=2))


@pytest.fixture
def prompt(tokenizer):
    return tokenizer(["abc abc abc ab"], return_tensors="pt")


@pytest.fixture
def texts():
    return ["abc abc abc ab", "Hi", "The soup was"]


@pytest.fixture
def batch(tokenizer, texts):
    return tokenizer(texts, return_tensors="pt", padding=True)


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    """A tiny chat model on disk. Like GPT-2's, its tokenizer has no pad token."""
    folder = tmp_path_factory.mktemp("base")
    make_model().save_pretrained(folder)
    make_tokenizer(chat=True, pad=False).save_pretrained(folder)
    return folder


@pytest.fixture
def saved_model(base_folder):
    return AutoModelForCausalLM.from_pretrained(base_folder)


@pytest.fixture(scope="session")
def digits_probe():
    """A concept probe for the `model` fixture, which finds a run of sevens."""
    return fit_digits(make_model(), make_tokenizer(chat=True))


@pytest.fixture
def hub(base_folder):
    """A Hub on loopback that holds the tiny model as tiny/base."""
    with Hub() as server:
        server.host("tiny/base", base_folder)
        yield server
        server.shutdown()
