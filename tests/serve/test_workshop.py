import asyncio
import zipfile

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.playground.workshop import Fit, Workshop
from tests.support.tiny import PAIRS


def test_an_adapter_that_makes_room_for_a_newer_one_can_still_be_downloaded(model, tokenizer, tmp_path):
    catalog, older, newer = Catalog.of(model, tokenizer), Fit(), Fit()
    workshop = Workshop(catalog, tmp_path, kept=1)

    async def make(fit):
        async for _ in workshop.run(fit, lambda: workshop.from_table([["", *pair] for pair in PAIRS], quick=True)):
            pass

    for fit in (older, newer):
        asyncio.run(make(fit))
    assert list(catalog.steered.steering_config) == [newer.name]
    assert "my-adapter/config.json" in zipfile.ZipFile(workshop.archive(older.name)).namelist()
