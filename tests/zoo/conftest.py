import shlex

import pytest

from sb3_twotimescale.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Return a function that runs a command line in an empty directory and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_cli(command_line, expected_status=0):
        assert main(shlex.split(command_line)) == expected_status

    return run_cli
