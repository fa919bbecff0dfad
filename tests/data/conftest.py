import json
import warnings

import pytest


@pytest.fixture(autouse=True)
def no_warnings():
    """A reader is right, or it refuses."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


@pytest.fixture
def file(tmp_path):
    def file(content, name="data.json"):
        content = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return file
