from pathlib import Path

import pytest

from hf_icv.cli.app import main
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, write


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, base_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    Path("base").symlink_to(base_folder)
    write("pairs.csv", [("before", "after"), *PAIRS])
    write("statements.csv", [("statement", "label"), *zip(STATEMENTS, LABELS, strict=True)])


@pytest.fixture
def run(capsys):
    def run(command, *more, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([*command.split(), *more])
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output

    return run
