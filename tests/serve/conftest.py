import warnings

import pytest

from tests.support.serving import Shelf, serving


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    with warnings.catch_warnings(action="ignore"):  # a random model's probe does not beat chance
        return Shelf(tmp_path_factory.mktemp("shelf"))


@pytest.fixture(scope="session")
def server(shelf):
    ids = shelf.ids("plain", "fading", "gated", "digits", "truth")
    with serving(shelf.folder / "log", *ids, "--max-requests", "16", puppet=True) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
