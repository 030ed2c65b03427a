"""PyTorch models as people have them give the plain network's answers and gradients."""

import copy
import dataclasses
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Wrapped, linear_case, linear_distance
from pretend import pretend
from torch import nn
from torch.utils.checkpoint import checkpoint

import feint
from feint import attacks
from feint.core.call import Call
from feint.core.options import Options
from feint.models.backward.bpda import BPDA
from feint.models.backward.smoothing import SmoothEverywhere
from feint.models.caller import Caller, InputFormat
from feint.models.connect import connect
from feint.models.exported import move_graphs
from feint.models.features import Features, Layers

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|have requires_grad=True)")

X = torch.rand(11, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def net():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


def loss(logits, _):
    return logits[:, 0] - logits[:, 1]


def seen_through(model, x=X, modes=(), **options):
    """The adapter, its answer, and its gradient."""
    with Call(Options(**options)) as call:
        network = connect(model, x, call)
        points = torch.as_tensor(x).flatten(1).to(network.dtype)
        network.tune(points[:2], network.first_answer.logits[:2], half=False)
        assert torch.allclose(network.logits(points[:5]), network.answer(points[:5]).logits)
        return network, network.first_answer.logits, network.gradient(points, loss, modes)[2]


def assert_same(model, plain, x=X, modes=()):
    network, *found = seen_through(model, x, modes)
    for mine, wanted in zip(found, seen_through(plain, X[: len(x)], modes)[1:], strict=True):
        assert wanted.any() and torch.allclose(mine.float(), wanted, atol=1e-6)
    return network


def exported(net, size, **options):
    viewing = Wrapped(net, before=lambda x: x.view(len(x) if not options else -1, 6))
    return torch.export.export(viewing, (X[:size],), **options).module()


def closure(module):
    return lambda x: module(x)


Heads = namedtuple("Heads", ["features", "logits"])
Output = dataclasses.make_dataclass("Output", ["loss", "prediction"])

KINDS = {
    "frozen": lambda net: torch.jit.freeze(torch.jit.script(net)),
    "optimised": lambda net: torch.jit.optimize_for_inference(torch.jit.script(net)),
    "frozen inside": lambda net: nn.Sequential(
        nn.Dropout(), torch.jit.freeze(torch.jit.script(net))
    ),
    "compiled": lambda net: torch.compile(net, backend="aot_eager", fullgraph=True),
    "compiled function": lambda net: torch.compile(
        lambda x: net(x), backend="eager", fullgraph=True
    ),
    "exported for up to 5": lambda net: exported(
        net, 2, dynamic_shapes=({0: torch.export.Dim("batch", max=5)},)
    ),
    "exported program": lambda net: torch.export.export(net, (X[:3],)),
    "exported in a closure": lambda net: closure(exported(net, 3)),
    "exported for 4 in a closure": lambda net: closure(exported(net, 4)),
    "list": lambda net: lambda x: [net(x), x],
    "list of rows": lambda net: lambda x: list(net(x)),
    "dict": lambda net: lambda x: {"map": x.view(-1, 2, 3), "out": net(x)},
    "named tuple": lambda net: lambda x: Heads(x, net(x)),
    "dataclass": lambda net: lambda x: Output(net(x).sum(), net(x)),
    "nested": lambda net: lambda x: (None, SimpleNamespace(head=(net(x), x))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_taken_as_it_is(net, kind):
    assert not assert_same(KINDS[kind](net), net).notes


@pytest.mark.parametrize("count", [1, 11])
@pytest.mark.parametrize(
    "form",
    [
        lambda net, x: net(x.view(1, 6)),
        lambda net, x: net(x[0]),
        lambda net, x: net[2](net[1](net[0].weight @ x + net[0].bias)),
    ],
)
def test_a_model_written_for_one_sample_gets_one_at_a_time(net, form, count):
    network = assert_same(lambda x: form(net, x), net, X[:count])
    assert [note.code for note in network.notes] == ["one_sample_at_a_time"]


def test_no_sample_is_asked_about_twice_under_a_cap_on_queries(net):
    with pytest.raises(feint.InputError, match="batch_size=1"):
        seen_through(lambda x: net(x[0]), queries=100)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_fixed_batch_is_judged_as_it_is_and_searched_without_it(net, size):
    model = exported(net, size)
    network = assert_same(model, net)
    assert network.caller.model is model and network.caller.batch == size
    assert network.settings["copy"] == "any batch" and network.batch_size > len(X)


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.scale = nn.Linear(6, 2), torch.ones(6)

    def forward(self, x):
        return self.head(self.scale * x.float() + torch.arange(6))


def test_an_exported_graph_follows_its_module_to_a_device(tmp_path):
    program, there = torch.export.export(Placed().eval(), (X[:2],)), X.to("meta")
    torch.export.save(program, tmp_path / "m.pt2")
    loaded = feint.load_model(tmp_path / "m.pt2", trust=True)
    assert seen_through(loaded)[0].caller.batch is None
    assert loaded.to("meta")(there).is_meta

    live = program.module()
    code = live.code
    with Call() as call:
        Caller.of(live, InputFormat.of(X), call, there.device)
        assert live(there[:2]).is_meta
        call.eval_mode.pop_all()  # Nothing comes back from the meta device.
    with move_graphs(again := program.module(), there.device):
        assert again.scale.is_meta
    assert again.code == code and again.scale.is_cpu


@pytest.mark.parametrize("modes", [(), (lambda: SmoothEverywhere(0.5),), (BPDA,)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient_and_touches_no_weight(net, reentrant, modes):
    if BPDA in modes:
        net[1] = Wrapped(nn.ReLU(), after=lambda z: (8 * z).round() / 8)

    def model(x):
        return net[2](checkpoint(net[:2], 1 * x, use_reentrant=reentrant))

    assert_same(model, net, modes=modes)
    assert all(weight.requires_grad and weight.grad is None for weight in net.parameters())


def test_torchscript_that_has_run_with_gradients_is_still_smoothed(net):
    script = torch.jit.script(net)
    for _ in range(3):
        script(X.clone().requires_grad_())
    assert_same(script, net, modes=[lambda: SmoothEverywhere(0.5)])


def test_a_softmax_inside_a_reentrant_block_keeps_the_gradient(net):
    found = seen_through(lambda x: checkpoint(lambda z: net(z).softmax(1), x, use_reentrant=True))
    assert torch.allclose(found[2], seen_through(net)[2], atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda x: net(x), torch.jit.script])
@pytest.mark.parametrize("x", [X.double(), X.double().numpy(), X.numpy()])
def test_data_may_have_another_float_type_than_the_weights(net, wrap, x):
    assert assert_same(wrap(net), net, x).rounding == torch.finfo(torch.float32).eps
    assert assert_same(wrap(copy.deepcopy(net).double()), net, X).dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16])
def test_tokens_are_swapped_as_well_as_brute_force_does(dtype):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 3), nn.Flatten(), nn.Linear(9, 2))
        x = torch.randint(4, (12, 3))
    swaps = [x.index_fill(1, torch.tensor(at), token) for at in range(3) for token in range(4)]
    y = model(x).argmax(1)
    holds = torch.stack([model(swap).argmax(1) == y for swap in swaps]).all(0)
    result = feint.attack(model, x.to(dtype), y, feint.L0(1, domain=(0, 3)))
    assert (result.success == ~holds.numpy()).all() and 0 < holds.sum() < len(x)
    assert "integer_inputs" in [finding.code for finding in result.findings]
    with pytest.raises(feint.InputError, match="x as integers"):
        feint.attack(model, x / 3, y, feint.L0(1))


class Fusion(nn.Module):
    def forward(self, x, other):
        return x + other


@pytest.mark.parametrize(
    "make",
    [
        Fusion,
        lambda: lambda x, other: x + other,
        lambda: nn.Sequential(Fusion()),
        lambda: torch.jit.script(Fusion()),
        lambda: torch.export.export(Fusion(), (X, X.clone())).module(),
    ],
)
def test_several_inputs_are_refused_in_those_words(make):
    with pytest.raises(feint.InputError, match="models with one input"):
        feint.evaluate(make(), X, None, feint.Linf(0.1))


def test_an_output_that_could_be_read_in_two_ways_is_refused(net):
    with pytest.raises(feint.InputError, match="'main', 'aux', any of which"):
        seen_through(lambda x: {"main": net(x), "aux": net(x)})


@pytest.mark.parametrize("index", [(slice(None), 0), (..., None), (slice(None), slice(1))])
def test_a_sigmoid_is_seen_through_an_index(index):
    model, x, y = linear_case(classes=1)
    result = feint.attack(
        lambda x: (model(x) / 50).sigmoid()[index], x, y, feint.Linf(0.05), attacks.FGSM()
    )
    assert (result.success == (linear_distance(model, x, y, "Linf") < 0.05)).all()


def test_an_index_that_reorders_the_classes_is_not_seen_through(net):
    network, logits, _ = seen_through(lambda x: net(x).softmax(1)[:, [0, 2, 1]])
    assert not network.output_format.unsquashed
    assert torch.allclose(logits, net(X).log_softmax(1)[:, [0, 2, 1]])


@pytest.mark.parametrize("threshold", [None, 0.3])
@pytest.mark.parametrize("squash", [torch.sigmoid, lambda z: 1 / (1 + (-z).exp())])
def test_searches_never_wait_for_the_device(net, squash, threshold):
    with (
        pretend("cuda") as gpu,
        Call(Options(threshold=threshold, outputs="probabilities")) as call,
    ):
        net, x = net.to("cuda"), X.cuda()
        network = connect(lambda x: squash(net(x)[:, :1]), x, call)
        gpu.syncs.clear()
        network.logits(x), network.gradient(x, loss)
        assert gpu.syncs == []


def test_a_function_is_fed_on_the_device_of_the_module_that_it_calls(net):
    with pretend("cuda"), Call() as call:
        net.to("cuda")
        assert connect(lambda x: net(x), X, call).device.type == "cuda"


def test_buffers_on_a_device_are_restored_without_waiting_for_it():
    with pretend("cuda") as gpu:
        norm = nn.BatchNorm1d(6).to("cuda")
        with Call() as call:
            call.eval_mode.borrow(norm)
            norm.running_mean += 1
            gpu.syncs.clear()
        assert gpu.syncs == [] and norm.running_mean.is_cuda and not norm.running_mean.any()


def test_scores_with_nan_give_no_label():
    with Call(Options(outputs="labels")) as call:
        scores = connect(lambda x: x.sqrt(), X[:2] * torch.tensor([[1], [-1]]), call).first_answer[
            0
        ]
    assert scores[:, 0].isnan().tolist() == [False, True]


def test_connecting_takes_two_calls_and_one_pass_per_sample(net):
    sizes = []
    with Call() as call:
        network = connect(lambda x: sizes.append(len(x)) or net(x), X, call)
    assert sizes == [4, 7] and network.forwards == len(X)


def test_an_estimator_is_connected_from_a_plain_batch():
    from sklearn.linear_model import LogisticRegression

    x, y = X.numpy(), np.where(X[:, 0] > 0.5, "a", "b")
    estimator = LogisticRegression(C=100).fit(x, y)
    with Call() as call:
        model = connect(estimator, x, call)
    assert (model.classes[model.first_answer.prediction] == estimator.predict(x)).all()


def test_features_are_a_layers_values_and_have_its_gradient_on_a_tuned_copy(case):
    model, x, _ = case
    leaf = x[:6].clone().requires_grad_()
    for name, stop in ((None, 7), ("1", 2)):
        wanted = model[:stop](leaf).flatten(1)
        (gradient,) = torch.autograd.grad(wanted.square().sum(), leaf)
        with Call() as call:
            layers = Layers(model, x[:2], call)
            features = Features(layers.reader(name), x[:2], call)
            features.tune(x[:2].flatten(1), features.first_answer.logits, half=False)
            found = features.gradient(x[:6].flatten(1), lambda z, _: z.square().sum(1))
        assert layers.head == "7" and features.settings["copy"] == "folded and channels-last"
        assert torch.allclose(found[0], wanted, atol=1e-4)
        assert torch.allclose(found[2], gradient.flatten(1), rtol=1e-3, atol=1e-3)
