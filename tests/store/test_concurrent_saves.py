"""Writers and readers of one folder. Adapter n has strength n and the vector of seed n, so a mixture shows."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from hf_icv.adapter.storage import read_adapter
from hf_icv.store.fetch import Source
from tests.support.tiny import make_vector, steer

READS = 1000


def version_of(config, intervention):
    assert intervention.vector == make_vector(int(config.strength)), "one's config with the other's weights"
    return int(config.strength)


def keep_saving(base_folder, folder, version, started, stop):
    steered = steer(AutoModelForCausalLM.from_pretrained(base_folder), version, strength=version)
    started.wait()
    while not stop.is_set():
        steered.save_pretrained(folder)


@pytest.mark.parametrize("kind", ["threads", "processes"])
@pytest.mark.slow
def test_no_read_is_mixed_or_fails_under_two_writers(saved_model, base_folder, tmp_path, kind):
    steer(saved_model, 1, strength=1).save_pretrained(tmp_path)
    context, failures = threading if kind == "threads" else multiprocessing.get_context("spawn"), []
    started, stop = context.Barrier(3), context.Event()

    def in_a_thread(*arguments):
        try:
            keep_saving(*arguments)
        except Exception as error:
            failures.append(error)

    worker, target = (threading.Thread, in_a_thread) if kind == "threads" else (context.Process, keep_saving)
    writers = [worker(target=target, args=(base_folder, tmp_path, version, started, stop)) for version in (1, 2)]
    for writer in writers:
        writer.start()
    try:
        started.wait(120)
        seen = []
        while (len(seen) < READS or len(set(seen)) < 2) and all(writer.is_alive() for writer in writers):
            seen.append(version_of(*read_adapter(Source(tmp_path))))
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    assert (failures, [getattr(writer, "exitcode", 0) for writer in writers]) == ([], [0, 0])
    assert {path.name for path in tmp_path.iterdir()} == {"README.md", "config.json", "steering.safetensors"}


@pytest.mark.heavy
def test_writers_may_race_to_make_the_folder(saved_model, tmp_path):
    models = [steer(saved_model, version, strength=version) for version in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for folder in (tmp_path / str(attempt) for attempt in range(5)):
            list(pool.map(lambda model, folder=folder: model.save_pretrained(folder), models))
            assert version_of(*read_adapter(Source(folder))) in range(4)
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize("reader", [(AutoConfig, "from_pretrained"), (Path, "read_bytes")])
def test_a_save_just_after_the_config_is_read_gives_the_new_adapter_whole(saved_model, tmp_path, monkeypatch, reader):
    """transformers reads the config first, and then the adapter's own loader does."""
    steer(saved_model, 1, strength=1).save_pretrained(tmp_path)
    read, waiting = getattr(*reader), [steer(saved_model, 2, strength=2)]

    def read_then_save(path, **options):
        config = read(path, **options)
        if waiting and Path(path) in (tmp_path, tmp_path / "config.json"):
            waiting.pop().save_pretrained(tmp_path)
        return config

    monkeypatch.setattr(*reader, read_then_save)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, scale=7)
    config = loaded.steering_config["default"]
    assert (config.strength, config.scale, loaded.steering_vector["default"]) == (2, 7, make_vector(2))
