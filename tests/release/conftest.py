import pytest

from tests.release.stored import FIXTURES


@pytest.fixture(autouse=True)
def beside_the_base(monkeypatch):
    """The saved adapters name their base by the relative path `base`."""
    monkeypatch.chdir(FIXTURES)
