"""The command beside the same call in Python, each in a new process, with imports timed apart."""

import contextlib
import io
import subprocess
import sys
import tempfile

import numpy as np
from cases import in_new_process, machine, parser, timed

CASES = (("mnist-8.onnx", "mnist.npz", 0.08), ("cifar10_small_nhwc.onnx", "cifar10.npz", 2 / 255))


def imports():
    import onnxruntime  # noqa: F401

    import feint.api
    import feint.cli.session
    import feint.files.models.onnx
    import feint.report.html

    return feint


def in_python(model, data, eps):
    feint = imports()

    def call():
        with np.load(data) as arrays:
            print(
                feint.evaluate(model, arrays["x"], arrays["y"], feint.Linf(eps)), file=io.StringIO()
            )

    return timed(call)[1]


def by_command(model, data, eps, *more):
    def call():
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            feint.cli.main(["evaluate", model, data, "--eps", str(eps), *more])

    feint = imports()
    return timed(call)[1]


if __name__ == "__main__":
    folder = parser(__doc__).parse_args().folder
    print(machine("cpu"))
    helps = [
        timed(
            subprocess.run,
            [sys.executable, "-m", "feint", "evaluate", "--help"],
            capture_output=True,
        )[1]
        for _ in range(3)
    ]
    print(f"--help: {min(helps):.2f} s")
    for (name, data, eps), count in zip(CASES, (100, 1100), strict=True):
        with tempfile.TemporaryDirectory() as scratch, np.load(folder / "data" / data) as arrays:
            np.savez(
                f"{scratch}/data.npz", x=arrays["x_test"][-count:], y=arrays["y_test"][-count:]
            )
            case = (str(folder / "models" / name), f"{scratch}/data.npz", eps)
            python, command = (
                min(in_new_process(side, *case) for _ in range(2))
                for side in (in_python, by_command)
            )
            written = in_new_process(by_command, *case, "--out", f"{scratch}/out")
        print(
            f"| `{name}` | {count:,} | {python:.2f} | {command:.2f} | {command / python - 1:+.0%} | {written:.2f} |",
            flush=True,
        )
