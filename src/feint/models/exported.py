"""Modules from `torch.export`, whose graphs fix the batch size and the device."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn

from feint.models.external import ExternalModule
from feint.models.watch import operation


def example_input(module: nn.Module) -> Tensor | None:
    """The stand-in for the batch that a module was exported with, if it was exported."""
    if not isinstance(module, fx.GraphModule) or not hasattr(module, "_in_spec"):
        return None
    examples = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return next((x for x in examples if isinstance(x, Tensor) and x.ndim), None)


def _batch_sizes(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that the modules insist on. One that Feint read from a file takes any."""
    modules = list(modules)
    files = [module for module in modules if isinstance(module, ExternalModule)]
    exempt = {id(part) for module in files for part in module.modules()}
    examples = (example_input(module) for module in modules if id(module) not in exempt)
    return [example.shape[0] for example in examples if example is not None]


def fixed_batch(modules: Iterable[nn.Module]) -> int | None:
    """The only batch size that one of these modules takes, if there is one."""
    return next((size for size in _batch_sizes(modules) if isinstance(size, int)), None)


def within_limits(modules: Iterable[nn.Module], size: int) -> int:
    """The batch size, or less if one of these modules has a free batch with an upper limit."""
    for own in _batch_sizes(modules):
        if not isinstance(own, int):
            size = int(min(size, own.node.shape_env.bound_sympy(own.node.expr).upper))
    return size


def drop_guards(module: fx.GraphModule) -> None:
    """Lets a module of Feint's own be called with any shape."""
    module._forward_pre_hooks.clear()
    for node in module.graph.find_nodes(op="call_module", target="_guards_fn"):
        module.graph.erase_node(node)
    module.recompile()


def move_graphs(model: nn.Module, device: torch.device) -> ExitStack:
    """Moves what `Module.to` misses: a graph's constants, and the devices that it names.

    Closing the result moves them back.
    """

    def moved(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    undo = ExitStack()
    for module in model.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        undo.callback(module.recompile)
        for node in module.graph.nodes:
            for name in ("args", "kwargs"):
                undo.callback(setattr, node, name, getattr(node, name))
                setattr(node, name, fx.node.map_aggregate(getattr(node, name), moved))
        for part in module.modules():
            for name, value in list(vars(part).items()):
                if isinstance(value, Tensor):
                    undo.callback(setattr, part, name, value)
                    setattr(part, name, value.to(device))
        module.recompile()
    return undo


def free_batches(model: nn.Module) -> None:
    """Takes the batch size out of the shapes in a copy's graphs. It guesses: check the result."""
    for module in model.modules():
        example = example_input(module)
        if example is not None and isinstance(size := example.shape[0], int):
            assert isinstance(module, fx.GraphModule)
            drop_guards(module)
            device = next(module.parameters(), example).device
            shape = [other_than(size), *map(int, example.shape[1:])]
            _Freeing(module, size).run(torch.zeros(shape, dtype=example.dtype, device=device))
            module.recompile()


def other_than(size: int) -> int:
    """A batch size that shows which axes grow with the batch."""
    return 3 if size == 2 else 2


def free_batch(
    before: Sequence[int], other: Sequence[int], after: Sequence[int], lead: int
) -> tuple[list[int], int]:
    """Guesses which axis of a reshape's fixed result grows with the batch. Check the outcome.

    Args:
        before, after: The shapes of the reshape's input and result, at the saved batch size.
        other: The input's shape at another batch size.
        lead: What comes before the batch within its axis: 7, if that axis is (7 * batch).

    Returns:
        `after` with -1 on that axis, and the result's lead.

    >>> free_batch((7, 1, 8), (7, 2, 8), (7, 8), 1), free_batch((7, 8), (14, 8), (7, 1, 8), 7)
    (([-1, 8], 7), ([7, -1, 8], 1))
    """
    axis = next((at for at, (a, b) in enumerate(zip(before, other, strict=False)) if a != b), 0)
    outer, after = math.prod(before[:axis]) * lead, list(after) or [1]
    place = 0
    while place + 1 < len(after) and math.prod(after[:place]) < outer:
        # The last axis holds features, so the batch joins the one before it.
        if math.prod(after[: place + 1]) > outer or (place + 2 == len(after) and after[-1] > 1):
            break
        place += 1
    return [*after[:place], -1, *after[place + 1 :]], max(1, outer // math.prod(after[:place]))


class _Freeing(fx.Interpreter):
    """Rewrites each fixed shape just before it runs on a batch of another size."""

    def __init__(self, module: fx.GraphModule, size: int) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._size = size
        self._leads: dict[fx.Node, int] = {}
        (source,) = module.graph.find_nodes(op="placeholder")
        with module.graph.inserting_after(source):
            self._count = module.graph.call_method("size", (source, 0))

    def run_node(self, node: fx.Node) -> Any:
        name = operation(node.target) if callable(node.target) else ""
        lead = max((self._leads[source] for source in node.all_input_nodes), default=1)
        if name in ("view", "reshape", "unsafe_view", "expand"):
            source: Any = node.args[0]
            before, after = source.meta["val"].shape, list(node.meta["val"].shape)
            other = self.env[source].shape  # type: ignore[attr-defined]
            if name == "expand" and after[0] == self._size:
                node.update_arg(1, [self._count, *after[1:]])
            elif name != "expand" and before != other:
                shape, lead = free_batch(before, other, after, lead)
                node.target, node.args = torch.ops.aten.reshape.default, (source, shape)
        self._leads[node] = lead
        return super().run_node(node)
