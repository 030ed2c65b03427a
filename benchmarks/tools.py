"""What ONNX files, the command, large inputs and `autodiff` cost."""

import resource
import subprocess
import sys
import timeit
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

import feint
from benchmarks.cases import arrays, load
from benchmarks.harness import Table, in_new_process, timed

CIFAR_SCALE = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}
# (file, data set, samples, eps)
COMMANDS = [
    ("mnist-8.onnx", "mnist", 100, 0.08),
    ("cifar10_small_nhwc.onnx", "cifar10", 1100, 2 / 255),
]
IN_PYTHON = """
import sys, numpy, feint
model, data, eps = sys.argv[1:]
data = numpy.load(data)
print(feint.evaluate(model, data["x"], data["y"], feint.Linf(float(eps))))
"""
# (model, samples, eps)
SCALES = [
    ("mnist_2conv_pgd", 1, 0.3),
    ("mnist_2conv_pgd", 1000, 0.3),
    ("mnist_2conv_pgd", 10_000, 0.3),
    ("timm/resnet50.a1_in1k", 50, 4 / 255),
]
POINT = (2.0, 5.0)


def _weights(path):
    from onnx import load, numpy_helper

    graph = load(path).graph
    found = {w.name: torch.tensor(numpy_helper.to_array(w)) for w in graph.initializer}
    used = [found[name] for node in graph.node for name in node.input if name in found]
    return [values for values in used if values.is_floating_point()]


def _filled(network, values):
    for parameter, value in zip(network.parameters(), values, strict=True):
        parameter.data = value.reshape(parameter.shape).contiguous()
    return network.eval()


def _mnist_8(path):
    head, *convolutions, bias = _weights(path)
    network = nn.Sequential(
        *(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3)),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )
    return _filled(network, [*convolutions, head.reshape(256, 10).T, bias])


class _Block(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        first, second = nn.Conv2d(inputs, width, 3, stride, 1), nn.Conv2d(width, width, 3, 1, 1)
        self.main = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = nn.Conv2d(inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu()


def _resnet_2b(path):
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), _Block(8, 16, 2), _Block(16, 16, 1)),
        *(nn.Flatten(), nn.Linear(1024, 100), nn.ReLU(), nn.Linear(100, 10)),
    )
    return feint.normalized(_filled(network, _weights(path)), **CIFAR_SCALE)


def _small_nhwc(path):
    """Channels first, as it would be written in PyTorch."""
    first, a, second, b, *dense = _weights(path)
    dense[0] = dense[0].reshape(6, 6, len(second), -1).permute(2, 0, 1, 3).flatten(0, 2)
    layers = []
    for kernel in (first, second):
        layers += [nn.Conv2d(kernel.shape[1], len(kernel), kernel.shape[2], 2), nn.ReLU()]
    layers.append(nn.Flatten())
    for matrix in dense[::2]:
        layers += [nn.Linear(*matrix.shape), nn.ReLU()]
    return _filled(nn.Sequential(*layers[:-1]), [first, a, second, b, *(v.t() for v in dense)])


def _perceptron():
    layers = (nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    return nn.Sequential(nn.Flatten(), *layers)


def _transformer():
    import timm

    return timm.create_model(
        "vit_tiny_patch16_224", img_size=32, patch_size=8, depth=2, num_classes=10
    )


# (name, what builds its network, the model whose samples it takes, how many, eps)
ONNX_FILES = [
    ("mnist-8.onnx", _mnist_8, "mnist_2conv_pgd", 200, 20 / 255),
    ("cifar10_resnet_2b.onnx", _resnet_2b, "cifar10_resnet18_robust", 300, 2 / 255),
    ("cifar10_small_nhwc.onnx", _small_nhwc, "cifar10_resnet18_robust", 500, 2 / 255),
    ("mnist_2conv_pgd", None, "mnist_2conv_pgd", 200, 0.3),
    ("cifar10_resnet18_robust", None, "cifar10_resnet18_robust", 16, 8 / 255),
    ("untrained_perceptron", _perceptron, "mnist_2conv_pgd", 1000, 0.005),
    ("untrained_transformer", _transformer, "cifar10_resnet18_robust", 16, 1 / 255),
]


def _evaluate_file(path, scaling, *case):
    return feint.evaluate(feint.load_model(path, **scaling), *case)


def onnx(run):
    table = Table(
        "onnx", "Model", "Samples", "ONNX, s", "PyTorch, s", "Ratio", "Survivors, ONNX and PyTorch"
    )
    for name, build, source, count, eps in run.cases(ONNX_FILES):
        network, x, y = load(run, source, run.count(count))
        torch.manual_seed(0)
        with TemporaryDirectory() as scratch:
            if name.endswith(".onnx"):
                path = run.folder / "models" / name
                network = build(path)
            else:
                path = Path(scratch) / "model.onnx"
                network, y = (build().eval(), None) if build else (network, y)
                with warnings.catch_warnings(action="ignore"):
                    torch.onnx.export(network, (x[:1],), path, dynamo=False, opset_version=17)
            scaling = CIFAR_SCALE if build is _resnet_2b else {}
            sides = (partial(_evaluate_file, path, scaling), partial(feint.evaluate, network))
            runs = [timed(side, x, y, feint.Linf(eps)) for side in (*sides, *sides)]
        from_file, native = (min(seconds for _, seconds in runs[k::2]) for k in (0, 1))
        table.add(
            *(f"`{name}`", f"{len(x):,}", f"{from_file:.2f}", f"{native:.2f}"),
            f"{from_file / native:.2f}",
            ", ".join(str(round(report.robust_accuracy * len(x))) for report, _ in runs[:2]),
        )
    yield table


def _python(*arguments):
    """The seconds of a new Python process."""
    command = [sys.executable, *map(str, arguments)]
    done, seconds = timed(subprocess.run, command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return seconds


def command(run):
    table = Table(
        "command", "Model", "Samples", "Python, s", "Command, s", "Difference", "With `--out`, s"
    )
    for name, data_set, count, eps in run.cases(COMMANDS):
        x, y = (part[-run.count(count) :] for part in arrays(run, data_set, "test"))
        with TemporaryDirectory() as scratch:
            model, data = run.folder / "models" / name, Path(scratch) / "data.npz"
            np.savez(data, x=x, y=y)
            evaluate = ("-m", "feint", "evaluate", model, data, "--eps", eps)
            runs = [
                (_python("-c", IN_PYTHON, model, data, eps), _python(*evaluate)) for _ in range(2)
            ]
            written = _python(*evaluate, "--out", Path(scratch) / "out")
        python, by_command = np.min(runs, 0)
        table.add(
            *(f"`{name}`", f"{len(x):,}", f"{python:.2f}", f"{by_command:.2f}"),
            *(f"{by_command / python - 1:+.0%}", f"{written:.2f}"),
        )
    helps = [_python("-m", "feint", "evaluate", "--help") for _ in range(3)]
    table.add("`--help`", "", "", f"{min(helps):.2f}")
    yield table


def _seconds_and_gigabytes(run, name, count, eps):
    _, seconds = timed(feint.evaluate, *load(run, name, count), feint.Linf(eps))
    unit = 1 if sys.platform == "darwin" else 2**10
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def scale(run):
    table = Table("scale", "Model", "Samples", "Seconds", "GB")
    for name, count, eps in run.cases(SCALES):
        count = run.count(count)
        seconds, gigabytes = in_new_process(_seconds_and_gigabytes, run, name, count, eps)
        table.add(f"`{name}`", f"{count:,}", f"{seconds:.1f}", f"{gigabytes:.2f}")
    yield table


def _five_operations(module, a, b):
    return module.log(a) + a * b - module.sin(b)


def _pendulum(steps, module, angle, speed):
    for _ in range(steps):
        speed = speed - 1e-4 * module.sin(angle)
        angle = angle + 1e-4 * speed
    return angle


def _traced(function, mode):
    return feint.autodiff.trace(partial(function, np), POINT, mode).gradient


def _by_torch(function):
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in POINT]
    return np.array([each.item() for each in torch.autograd.grad(function(torch, *inputs), inputs)])


def autodiff(run):
    table = Table("autodiff", "Function", "Forward mode", "Reverse mode", "PyTorch on scalars")
    steps = run.count(20_000)
    cases = [
        ("Five operations", _five_operations, run.count(1000)),
        (f"A loop of {5 * steps:,} operations", partial(_pendulum, steps), 1),
    ]
    for name, function, calls in run.cases(cases):
        sides = [partial(_traced, function, mode) for mode in ("forward", "reverse")]
        sides.append(partial(_by_torch, function))
        for side in sides[:2]:
            np.testing.assert_allclose(side(), sides[2](), rtol=1e-9)
        best = [min(timeit.repeat(side, "gc.enable()", number=calls, repeat=5)) for side in sides]
        table.add(name, *(f"{1000 * seconds / calls:,.2f}" for seconds in best))
    yield table
