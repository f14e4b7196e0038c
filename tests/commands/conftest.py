from dataclasses import dataclass

import pytest

from evenband.commands.app import main


@dataclass
class CommandOutput:
    out: str
    err: str


@pytest.fixture
def evenband(houses, tmp_path, monkeypatch, capfd):
    """Return a function that runs a command in a directory that contains houses.csv."""
    monkeypatch.chdir(tmp_path)
    houses.to_csv("houses.csv", index=False)

    def run_command(*arguments, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(
                [
                    word
                    for argument in arguments
                    for word in (argument if isinstance(argument, list) else argument.split())
                ]
            )
        result = CommandOutput(*capfd.readouterr())
        assert exit_info.value.code == status, result
        return result

    return run_command
