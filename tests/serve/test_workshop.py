import asyncio
import zipfile

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.playground import workshop
from tests.support.tiny import PAIRS


def test_an_adapter_that_makes_room_for_newer_ones_can_still_be_downloaded(model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(workshop, "KEPT_ADAPTERS", 0)
    catalog, fit = Catalog.of(model, tokenizer), workshop.Fit()
    shop = workshop.Workshop(catalog, tmp_path)

    async def make():
        async for _ in shop.from_table(fit, [["", *pair] for pair in PAIRS], quick=True):
            pass

    asyncio.run(make())
    assert fit.name not in catalog.steered.steering_config
    assert "my-adapter/config.json" in zipfile.ZipFile(shop.archive(fit.name)).namelist()
