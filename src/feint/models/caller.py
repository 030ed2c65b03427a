"""Feeds flattened points to a module or function, in the form that it takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.arrays import Data, as_tensor, is_sparse
from feint.core.call import Call
from feint.errors import InputError
from feint.models.exported import move_graphs
from feint.models.outputs import Path, follow, unwrap
from feint.threats.domains import LEVELS
from feint.threats.space import Space
from feint.threats.tabular.frames import is_frame
from feint.threats.tabular.space import TableSpace

_NEEDS_A_BATCH = (
    "The model normalises by the statistics of its batch, so its samples affect each other, and "
    "even a batch of one cannot judge one alone. Give its batch norms running statistics "
    "(track_running_stats=True), and save or export it in eval mode."
)


@dataclass(frozen=True)
class InputFormat:
    """The form of the user's samples.

    Attributes:
        dtype: Their type, once any 8-bit levels have been divided by 255.
        device: Where they lie, if they are tensors.
        present: Turns points into a frame or a sparse matrix, if the samples are one.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device | None
    present: Callable[[Tensor], Data] | None = None
    is_table: bool = False

    @classmethod
    def of(cls, sample: Data) -> "InputFormat":
        """Of a tensor or array. uint8 stands for levels."""
        device = sample.device if isinstance(sample, Tensor) else None
        return cls(tuple(sample.shape[1:]), as_points(sample[:1]).dtype, device)

    @classmethod
    def of_space(cls, space: Space) -> "InputFormat":
        in_levels = space.levels > 1 and not space.dtype.is_floating_point
        return cls(
            space.shape,
            torch.float32 if in_levels else space.dtype,
            space.x.device if isinstance(space.x, Tensor) else None,
            space.present if is_frame(space.x) or is_sparse(space.x) else None,
            isinstance(space, TableSpace),
        )

    @property
    def floats(self) -> torch.dtype:
        return self.dtype if self.dtype.is_floating_point else torch.float32


def as_points(samples: Data) -> Tensor:
    """A flattened copy of a tensor or array, with uint8 divided by 255."""
    points = as_tensor(samples).reshape(len(samples), -1)
    return points.float() / LEVELS if points.dtype == torch.uint8 else points


@dataclass(frozen=True)
class Caller:
    """One way to call a model: itself or a copy, and what it is fed.

    Attributes:
        as_data: Whether it is fed the user's arrays, frames or matrices, and not tensors.
        batch: The only batch size that it takes, if there is one. Smaller batches are filled up.
        batch_axis: False if it takes a bare sample.
        path: Where its output holds the scores, once that is known.
    """

    model: Callable[[Any], Any]
    inputs: InputFormat
    device: torch.device
    dtype: torch.dtype
    as_data: bool = False
    batch: int | None = None
    batch_axis: bool = True
    path: Path | None = None

    @classmethod
    def of(
        cls, model: Any, inputs: InputFormat, call: Call, device: torch.device | None = None
    ) -> "Caller":
        """The likeliest way, found without a call. The model is in eval mode until `call` ends."""
        home = inputs.device or torch.device("cpu")
        for module in modules_in(model)[:1]:
            call.eval_mode.borrow(module)
        if not isinstance(model, nn.Module):
            return cls(model, inputs, device or home, inputs.dtype, as_data=inputs.device is None)
        weight = first_weight([model])
        home, dtype = (home, inputs.floats) if weight is None else (weight.device, weight.dtype)
        if device is not None and device != home:
            call.eval_mode.move(model, home, device)
            call.eval_mode.push(move_graphs(model, device))
        return cls(model, inputs, device or home, dtype)

    @property
    def floats(self) -> torch.dtype:
        return self.dtype if self.dtype.is_floating_point else self.inputs.floats

    def differentiable(self) -> "Caller":
        """The same, fed tensors that can have a gradient."""
        return replace(self, dtype=self.floats, as_data=False)

    def feed(self, points: Tensor) -> Any:
        """A copy, since the model may write to its input."""
        if self.batch is not None:
            points = filled(points, self.batch)
        if self.as_data and self.inputs.present is not None:
            return self.inputs.present(points)
        if points.is_floating_point() and not self.dtype.is_floating_point:
            points = points.round()
        # Apple's GPUs have no float64, so the cast comes first.
        batch = points.to(self.dtype, copy=True).to("cpu" if self.as_data else self.device)
        batch = batch.reshape(-1, *self.inputs.shape)
        data = batch.numpy() if self.as_data else batch
        return data if self.batch_axis else data[0]

    def run(self, batch: Any, count: int) -> Any:
        """The model's whole output for a batch from `feed`."""
        try:
            return self.model(batch)
        except (ValueError, RuntimeError, torch.jit.Error) as error:
            if count == 1 and "more than 1 value per channel" in str(error):
                raise InputError(_NEEDS_A_BATCH) from error
            raise

    def scores_in(self, output: Any, count: int) -> Any:
        found = unwrap(output) if self.path is None else follow(output, self.path)
        return found[:count] if count < (self.batch or 0) else found

    def __call__(self, points: Tensor) -> Any:
        """The scores or labels, as the model gives them."""
        return self.scores_in(self.run(self.feed(points), len(points)), len(points))


def modules_in(model: Any) -> list[nn.Module]:
    """A module and its parts, also if the model is one of its methods."""
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


def first_weight(modules: Iterable[nn.Module]) -> Tensor | None:
    """The first parameter or buffer of floats, which shows the type and device of the rest."""
    state = (chain(module.parameters(), module.buffers()) for module in modules)
    return next((value for value in chain.from_iterable(state) if value.is_floating_point()), None)


def filled(x: Tensor, size: int) -> Tensor:
    """The batch, with its last sample repeated up to a multiple of `size`."""
    missing = -len(x) % size
    return torch.cat([x, x[-1:].expand(missing, *x.shape[1:])]) if missing else x
