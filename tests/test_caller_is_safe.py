"""The model, the inputs and the global state are left as found."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
from helpers import Wrapped, linear_case
from torch import nn

import feint
from feint import attacks

THREAT = feint.Linf(0.08)


def snapshot(model):
    return (
        [layer.training for layer in model.modules()],
        [(name, t.tolist(), t.dtype, t.stride()) for name, t in model.state_dict().items()],
        [
            (p.requires_grad, None if p.grad is None else p.grad.tolist())
            for p in model.parameters()
        ],
        [(type(layer), len(layer._forward_hooks)) for layer in model.modules()],
        (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("call", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_a_model_in_training_is_attacked_as_at_inference_and_left_as_found(case, call):
    model, x, y = case
    model.train()[2].eval()
    model[0].weight.requires_grad_(False)
    model(x).sum().backward()
    reference = feint.attack(copy.deepcopy(model).eval(), x, y, THREAT)
    before = snapshot(model)
    result = feint.attack(call(model), x, y, THREAT)
    assert snapshot(model) == before
    assert (result.status == reference.status).all() and not result.findings


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("calls", [0, 3, 14, 30])
def test_everything_is_restored_after_an_exception(case, error, calls):
    model, x, y = case
    left = [calls]

    def failing(batch):
        left[0] -= 1
        if left[0] < 0:
            raise error("stopped")
        return batch

    model = Wrapped(model, failing).train()
    before = snapshot(model)
    with pytest.raises(error, match="stopped"):
        feint.evaluate(model, x, y, THREAT)
    assert snapshot(model) == before


class Restless(Wrapped):
    """Counts its calls in buffers, and writes to its input."""

    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen = self.seen + len(x)
        return self.model(x.mul_(2).div_(2))


def test_buffers_and_inputs_that_the_model_writes_to_are_kept(case):
    model, x, y = case
    restless, inputs = Restless(model), x.clone()
    result = feint.attack(restless, inputs, y, THREAT)
    assert restless.calls == restless.seen == 0 and torch.equal(inputs, x)
    assert (result.status == feint.attack(model, x, y, THREAT).status).all()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_calls_under_no_grad_and_inference_mode(case, context):
    model, x, y = case
    expected = feint.attack(model, x, y, THREAT)
    with context():
        inside = copy.deepcopy(model), x.clone(), y.clone()
        result = feint.attack(*inside, THREAT)
        one = feint.attack(inside[0], inside[1][:1], inside[2][:1], THREAT, attacks.FGSM())
        assert not torch.is_grad_enabled()
    assert torch.equal(result.adversarial, expected.adversarial) and not one.findings


def test_inputs_that_require_grad_get_none(case):
    model, x, y = case
    result = feint.attack(model, x.requires_grad_(), y, THREAT, attacks.PGD())
    assert x.grad is None and not result.adversarial.requires_grad


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 12, 2, dropout=0.5), nn.Linear(12, 3, bias=False)

    def forward(self, x):
        return self.head(self.lstm(20 * x.transpose(0, 1) - 10)[0][-1])


def test_an_lstm(digits):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Recurrent()
    x = digits[2][:20, 0]
    report = feint.evaluate(model, x, None, feint.Linf(0.5))
    assert model.training and not report.findings and torch.backends.cudnn.enabled
    assert report.robust_accuracy < 0.5
    changed = model.eval()(report.result.adversarial).argmax(1) != model(x).argmax(1)
    assert changed.tolist() == report.result.success.tolist()


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), MemoryError(), RuntimeError("can't allocate memory")]
)
def test_running_out_of_memory_shrinks_the_batch(case, error):
    model, x, y = case

    def cramped(batch):
        if len(batch) > 9:
            raise error
        return batch

    result = feint.attack(Wrapped(model, cramped), x, y, THREAT, attacks.BIM())
    assert result.settings["batch_size"] <= 9
    assert (result.status == feint.attack(model, x, y, THREAT, attacks.BIM()).status).all()


def peak_tensors(steps, count):
    """The most values that Feint holds at once, beyond the data and the results."""
    model, x, y = linear_case(count=count)
    peaks, calls = [], [0]

    def watched(batch):
        calls[0] += 1
        if calls[0] % (steps * count // 1000) == steps // 2:
            storages = (o.untyped_storage() for o in gc.get_objects() if type(o) is torch.Tensor)
            peaks.append(sum({s.data_ptr(): s.nbytes() for s in storages}.values()))
        return model(batch)

    gc.collect()
    feint.attack(watched, x, y, feint.Linf(1e-3), attacks.PGD(steps))
    return max(peaks)


def test_working_memory_does_not_grow_with_steps_calls_or_samples():
    first = peak_tensors(steps=10, count=1000)
    assert peak_tensors(steps=300, count=1000) < 1.05 * first
    # The data and its two results take 3 copies of 12 floats; labels and flags take less than 1.
    assert peak_tensors(steps=10, count=10_000) < first + 9000 * 4 * 12 * 4
    assert peak_tensors(steps=10, count=1000) < 1.05 * first


def test_a_blocks_result_depends_only_on_its_own_samples():
    model, x, y = linear_case(count=2100)
    whole = feint.attack(model, x, y, THREAT)
    first = feint.attack(model, x[:1000], y[:1000], THREAT)
    other = feint.attack(
        model, torch.cat([x[-1000:], x[1000:2000]]), torch.cat([y[-1000:], y[1000:2000]]), THREAT
    )
    assert torch.equal(whole.attempt[:1000], first.attempt)
    assert torch.equal(whole.attempt[1000:2000], other.attempt[1000:])
