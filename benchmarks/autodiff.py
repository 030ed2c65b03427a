"""Time `autodiff.trace` beside PyTorch's autograd on scalars: python benchmarks/autodiff.py"""

import timeit
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from feint import autodiff

POINT = (2.0, 5.0)


def small(module: ModuleType, a: Any, b: Any) -> Any:
    """Five operations."""
    return module.log(a) + a * b - module.sin(b)


def large(module: ModuleType, angle: Any, speed: Any) -> Any:
    """A pendulum over 20,000 time steps: 100,000 operations."""
    for _ in range(20_000):
        speed = speed - 1e-4 * module.sin(angle)
        angle = angle + 1e-4 * speed
    return angle


def with_feint(function: Callable[..., Any], mode: Any) -> np.ndarray:
    return autodiff.trace(partial(function, np), POINT, mode).gradient


def with_torch(function: Callable[..., Any]) -> np.ndarray:
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in POINT]
    return np.array([each.item() for each in torch.autograd.grad(function(torch, *inputs), inputs)])


def main() -> None:
    torch.set_num_threads(1)
    print("Milliseconds per value and gradient, best of 5")
    for function, calls in [(small, 1000), (large, 1)]:
        runs = {
            "feint forward": partial(with_feint, function, "forward"),
            "feint reverse": partial(with_feint, function, "reverse"),
            "torch reverse": partial(with_torch, function),
        }
        expected = with_torch(function)
        for name, run in runs.items():
            np.testing.assert_allclose(run(), expected, rtol=1e-9)
            seconds = min(timeit.repeat(run, "gc.enable()", number=calls, repeat=5)) / calls
            print(f"{function.__name__:6} {name} {seconds * 1000:10.3f}")


if __name__ == "__main__":
    main()
