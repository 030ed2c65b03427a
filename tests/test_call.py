"""A call sets the process up, and leaves it as found."""

import subprocess
import sys

import pytest

import feint
from feint.core.options import Options

# PyTorch's defaults cannot be had back once written, so each setting gets a process of its own.
TF32 = """
import os, torch
from torch import backends as b
from feint.core.call import Call
from feint.core.options import Options

def state():
    operations = (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul)
    found = [one.fp32_precision for one in operations]
    for read in (torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("overruled")
    return [*found, b.fp32_precision, b.cudnn.deterministic]

def check(setting):
    exec(setting)
    before = state()
    for precision in ("auto", "full"):
        with Call(Options(precision=precision)) as call:
            call.use(torch.device("cuda"))
            judging = state()
            with call.searching():
                assert state()[:-1] == (before if precision == "auto" else judging)[:-1], setting
            assert state() == judging and set(judging[:4]) <= {"ieee", "none"}, setting
        assert state() == before, setting

for setting in (
    "pass",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'tf32'",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cuda.matmul.fp32_precision = 'tf32'; b.cudnn.conv.fp32_precision = 'ieee'",
):
    if not os.fork():
        check(setting)
        os._exit(0)
    assert not os.wait()[1]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_tf32_is_off_but_in_searches_by_whichever_api_it_was_set():
    subprocess.run([sys.executable, "-c", TF32], check=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("queries", "teach has no option 'queries'; it takes seed, progress"),
        ("sead", "Did you mean: seed"),
    ],
)
def test_an_option_that_a_call_does_not_take_is_refused(name, message):
    with pytest.raises(feint.InputError, match=message):
        Options.of({name: 1}, ("seed", "progress"), "teach")
