"""Times an evaluation of an ONNX file beside the same network in PyTorch.

The ONNX time includes opening the file. Each side's time is the lesser of two runs.
"""

import tempfile
import warnings
from pathlib import Path

import cases
import onnx
import torch
from torch import nn

import feint

CIFAR_SCALE = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}


def weights(path):
    graph = onnx.load(path).graph
    found = {w.name: torch.tensor(onnx.numpy_helper.to_array(w)) for w in graph.initializer}
    used = [found[name] for node in graph.node for name in node.input if name in found]
    return [values for values in used if values.is_floating_point()]


def filled(network, values):
    for parameter, value in zip(network.parameters(), values, strict=True):
        parameter.data = value.reshape(parameter.shape).contiguous()
    return network.eval()


def mnist_8(path):
    head, *convolutions, bias = weights(path)
    network = nn.Sequential(
        *(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3)),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )
    return filled(network, [*convolutions, head.reshape(256, 10).T, bias])


class Block(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        first, second = nn.Conv2d(inputs, width, 3, stride, 1), nn.Conv2d(width, width, 3, 1, 1)
        self.main = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = nn.Conv2d(inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu()


def resnet_2b(path):
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), Block(8, 16, 2), Block(16, 16, 1)),
        *(nn.Flatten(), nn.Linear(1024, 100), nn.ReLU(), nn.Linear(100, 10)),
    )
    return feint.normalized(filled(network, weights(path)), **CIFAR_SCALE)


def small_nhwc(path):
    """Channels first, as it would be written in PyTorch."""
    first, a, second, b, *dense = weights(path)
    side = 6
    dense[0] = dense[0].reshape(side, side, len(second), -1).permute(2, 0, 1, 3).flatten(0, 2)
    layers = [nn.Conv2d(k.shape[1], len(k), k.shape[2], 2) for k in (first, second)]
    layers += [nn.Flatten(), *(nn.Linear(*matrix.shape) for matrix in dense[::2])]
    steps = [s for layer in layers for s in (layer, nn.ReLU())[: 1 + (layer is not layers[2])]]
    return filled(nn.Sequential(*steps[:-1]), [first, a, second, b, *(v.t() for v in dense)])


def perceptron():
    layers = (nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    return nn.Sequential(nn.Flatten(), *layers)


def transformer():
    import timm

    return timm.create_model(
        "vit_tiny_patch16_224", img_size=32, patch_size=8, depth=2, num_classes=10
    )


def exported(network, x, path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (x[:1],), path, dynamo=False, opset_version=17)
    return path


def compare(name, path, network, x, y, eps, scale):
    def from_file():
        return feint.evaluate(
            feint.load_model(path, **scale), x, y, feint.Linf(eps), progress=False
        )

    def native():
        return feint.evaluate(network, x, y, feint.Linf(eps), progress=False)

    runs = [cases.timed(call) for call in (from_file, native) * 2]
    (ours, a), (theirs, b) = (min(runs[side::2], key=lambda run: run[1]) for side in (0, 1))
    left = " | ".join(
        f"{round(r.robust_accuracy * len(x))} ({r.result.cost.gradients})" for r in (ours, theirs)
    )
    print(f"| {name} | {len(x)} | {a:.2f} | {b:.2f} | {a / b:.2f} | {left} |", flush=True)


def main():
    arguments = cases.parser(__doc__).parse_args()
    folder, scratch = arguments.folder, tempfile.TemporaryDirectory()
    print(cases.machine("cpu"))
    print(
        "| Model | Samples | ONNX, s | PyTorch, s | Ratio | Survivors (gradients), ONNX | PyTorch |"
    )
    table = [
        ("mnist-8.onnx", mnist_8, "mnist_2conv_pgd", 200, 20 / 255),
        ("cifar10_resnet_2b.onnx", resnet_2b, "cifar10_resnet18_robust", 300, 2 / 255),
        ("cifar10_small_nhwc.onnx", small_nhwc, "cifar10_resnet18_robust", 500, 2 / 255),
        ("mnist_2conv_pgd", None, "mnist_2conv_pgd", 200, 0.3),
        ("cifar10_resnet18_robust", None, "cifar10_resnet18_robust", 16, 8 / 255),
        ("untrained perceptron", perceptron, "mnist_2conv_pgd", 1000, 0.005),
        ("untrained transformer", transformer, "cifar10_resnet18_robust", 16, 1 / 255),
    ]
    for name, build, source, count, eps in table:
        if arguments.only not in name:
            continue
        network, x, y = cases.load(folder, source, count)
        torch.manual_seed(0)
        if name.endswith(".onnx"):
            path = folder / "models" / name
            network = build(path)
        else:
            network, y = (build().eval(), None) if build else (network, y)
            path = exported(network, x, Path(scratch.name) / "model.onnx")
        compare(name, path, network, x, y, eps, CIFAR_SCALE if build is resnet_2b else {})


if __name__ == "__main__":
    main()
