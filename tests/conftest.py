import dataclasses
import json
import sys

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_device", jax.devices()[0])


@pytest.fixture
def on_every_device():
    """A context in which the commands use all local devices, as they do for users."""
    return lambda: jax.default_device(None)


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Runs a command's `main` in this process, as a shell would with these arguments."""

    def run(main, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
