import shlex
from pathlib import Path

import numpy as np
import pytest

from feint.cli import main
from feint.threats import space

MODELS = """
import torch

def linear():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
    with torch.no_grad():
        model[1].weight.copy_(torch.tensor([[1.0, -1, 1, -1], [-1, 1, -1, 1]]))
        model[1].bias.zero_()
    return model
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command, and gives its status and both outputs. `data.npz` makes three blocks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(space, "_BLOCK_SAMPLES", 4)
    Path("models.py").write_text(MODELS)
    np.savez("data.npz", x=np.random.default_rng(0).random((10, 4), np.float32))

    def run(command):
        with pytest.raises(SystemExit) as done:
            main(shlex.split(command))
        return done.value.code, *capsys.readouterr()

    return run
