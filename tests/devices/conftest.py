import pytest
import torch
from pretend import pretend

REAL = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.fixture(params=["pretend-cuda", "pretend-mps", *(kind for kind in REAL if REAL[kind])])
def device(request):
    """Both pretend devices in turn, and then each real one that this machine has."""
    if request.param in REAL:
        yield torch.device(request.param, 0)
    else:
        with pretend(request.param.removeprefix("pretend-")) as gpu:
            yield gpu.device
