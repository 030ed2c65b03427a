"""Modules from `torch.export`, whose graphs fix the batch size and the device."""

from collections.abc import Iterable

from torch import Tensor, fx, nn


def example_input(module: nn.Module) -> Tensor | None:
    """The stand-in for the input that a module was exported with, if it was exported."""
    if not isinstance(module, fx.GraphModule):
        return None
    examples = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return next((example for example in examples if isinstance(example, Tensor)), None)


def fixed_batch(modules: Iterable[nn.Module]) -> int | None:
    """The only batch size that one of these modules takes, if there is one."""
    examples = (example for example in map(example_input, modules) if example is not None)
    return next((x.shape[0] for x in examples if x.ndim and isinstance(x.shape[0], int)), None)
