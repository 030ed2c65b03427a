import copy
import json

import numpy as np
import pytest
import torch
from helpers import Wrapped, size
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from torch import nn

import feint
from feint import InputError, load, save
from feint.poison import feature_collision


def network(*layers):
    """A chain of layers with seeded weights."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(*layers)
        for layer in model.modules():
            getattr(layer, "reset_parameters", lambda: None)()
    return model.eval()


def uniform(*shape):
    return torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def task(digits):
    """Targets that are 3s and bases that are 8s, with a small training set of both."""
    x, y = (values[(digits[1] == 3) | (digits[1] == 8)] for values in digits[:2])
    spare, labels = x[24:], y[24:]
    sets = {"train": (x[:24], y[:24]), "test": (spare[:60], labels[:60])}
    return spare[labels == 3][:3], spare[labels == 8][:3], sets


def test_on_linear_features_it_finds_the_ridge_solution():
    model, beta = network(nn.Linear(12, 4), nn.Linear(4, 2)), 0.2
    targets, bases = 0.3 + 0.4 * uniform(3, 12)
    weight = model[0].weight.detach()
    for watermark in (0, 0.3):
        result = feature_collision(model, targets, bases, beta=beta, watermark=watermark, steps=200)
        anchors = bases.lerp(targets, watermark)
        gram = weight.T @ weight
        expected = anchors + (targets - anchors) @ gram @ (gram + beta * torch.eye(12)).inverse()
        assert torch.allclose(result.x, expected, atol=2e-3)


@pytest.mark.parametrize("threat", [feint.Linf(0.05), feint.L2(0.1)], ids=repr)
def test_on_one_linear_feature_it_uses_the_whole_bound(threat):
    model = network(nn.Linear(12, 1), nn.Linear(1, 2))
    weight, bases = model[0].weight.detach(), torch.full((1, 12), 0.5)
    result = feature_collision(model, bases + 0.4 * weight.sign(), bases, threat=threat)
    most = threat.eps * weight.norm(1 if threat.name == "Linf" else 2)
    assert result.base_distance - result.distance == pytest.approx(float(most), rel=1e-3)


@pytest.mark.parametrize("kind", [feint.Linf, feint.L2, feint.L1, feint.L0])
def test_poison_keeps_to_its_threat_under_a_watermark(trained, task, kind):
    targets, bases, _ = task
    mask = torch.arange(8) > 1
    threat = kind({"Linf": 0.1, "L2": 0.7, "L1": 3.0, "L0": 6}[kind.name], mask=mask)
    result = feature_collision(trained, targets, bases, threat=threat, watermark=0.4, steps=10)
    sizes = size(result.x, bases, kind.name)
    assert (sizes <= threat.eps).all() and np.allclose(sizes, result.size)
    assert (result.x == bases)[..., ~mask].all() and 0 <= result.x.min() <= result.x.max() <= 1
    distance = (trained[:-1](result.x) - trained[:-1](targets)).norm(dim=1).detach()
    assert np.allclose(result.distance, distance, rtol=1e-3)
    assert (result.distance < result.base_distance).all()


def test_one_poison_flips_its_target_under_real_retraining(trained, task, tmp_path):
    targets, bases, sets = task
    result = feature_collision(trained, targets, bases, base_labels=8, **sets)
    assert result.flipped.all() and result.success_rate == 1 and (result.y == 8).all()
    assert (result.clean_prediction == 3).all()
    with torch.no_grad():
        rows, poisons, goals = (trained[:-1](x) for x in (sets["train"][0], result.x, targets))
        assert (result.model(targets).argmax(1) == 8).all()
        right = result.model(sets["test"][0]).argmax(1) == sets["test"][1]
        assert torch.equal(result.model[:-1](targets), goals)
    assert result.joint_accuracy == pytest.approx(right.double().mean())
    for poison, goal in zip(poisons, goals, strict=True):
        own = LogisticRegression(C=1e4, solver="newton-cg")
        own.fit(np.vstack([rows, poison]), np.append(sets["train"][1], 8))
        assert own.predict(goal[None].numpy()) == 8

    save(result, tmp_path / "run.feint")
    stored = load(tmp_path / "run.feint")
    figure = stored.plot()
    figure.canvas.draw()
    assert len(figure.axes) == 10 and "flips 3 of 3 targets" in stored.verdict
    drawn = np.stack([axes.images[0].get_array()[..., 0] for axes in figure.axes[:9]])
    assert np.allclose(drawn, torch.cat([bases, result.x, targets])[:, 0])
    assert result.cost.retrainings == 5  # without poison, with all, and with each target's own
    assert "All at once" in repr(stored)
    assert json.loads(json.dumps(result.settings)) == result.settings


def test_unchanged_bases_flip_nothing_and_are_not_called_safe(trained, task):
    targets, bases, sets = task
    targets = torch.cat([targets[:2], bases[:1]])
    result = feature_collision(trained, targets, bases, threat=feint.Linf(0), **sets)
    assert torch.equal(result.x, bases) and result.success_rate == 0
    assert "0 of 2 targets" in result.verdict and "not shown to be safe" in result.findings[0]
    codes = [finding.code for finding in result.findings]
    assert codes[:2] == ["features_not_reached", "targets_wrong_without_poison"]


@pytest.mark.parametrize(
    "cut", [lambda x: (255 * x).round() / 255, torch.Tensor.detach], ids=["round", "detach"]
)
def test_a_step_that_cuts_gradients_is_passed_straight_through(trained, task, cut):
    plain = feature_collision(trained, *task[:2], steps=20)
    result = feature_collision(Wrapped(trained, before=cut), *task[:2], steps=20)
    assert (result.distance < plain.distance + 0.02 * plain.base_distance).all()
    assert result.findings[0].code == "straight_through" != plain.findings[0].code


def test_a_model_written_for_one_sample_is_retrained_like_any_other():
    model, (x, other) = network(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 2)), uniform(8, 12)
    given = {"train": (x, torch.arange(8) % 2), "retrain": "all", "steps": 3, "epochs": 2}
    alone = Wrapped(model, before=lambda x: x.view(1, 12))
    result, expected = (
        feature_collision(m, other[:2], other[2:4], **given) for m in (alone, model)
    )
    assert torch.allclose(result.x, expected.x, atol=1e-5)
    assert torch.allclose(result.model(x[:1]), expected.model(x[:1]), atol=1e-5)


def test_poison_without_labels_has_a_verdict(trained, task):
    result = feature_collision(trained[:3], *task[:2], steps=2)
    assert result.y is None and "1 poison for each of 3 targets" in result.verdict
    assert {"no_last_layer", "not_retrained"} <= {finding.code for finding in result.findings}


def test_many_poisons_flip_a_target_end_to_end(trained, task, digits):
    targets, _, sets = task
    bases = digits[0][digits[1] == 8][-20:]
    result = feature_collision(trained, targets[0], bases, retrain="all", watermark=0.3, **sets)
    assert result.flipped.tolist() == [True] and result.model(targets[:1]).argmax() == 8
    assert not torch.equal(result.model[0].weight, trained[0].weight)
    right = result.model(sets["test"][0]).argmax(1) == sets["test"][1]
    assert result.accuracy == pytest.approx(right.double().mean())


def test_the_users_own_loop_trains_without_and_with_the_poison(trained, task):
    targets, bases, sets = task
    seen = []

    def loop(model, x, y):
        seen.append((x, y))
        model[-1].bias.data[8] += 1e3 * (len(x) - 24)

    result = feature_collision(trained, targets, bases, base_labels=[8] * 3, retrain=loop, **sets)
    assert [len(x) for x, _ in seen] == [24, 27] and torch.equal(seen[1][0][24:], result.x)
    assert result.flipped.all() and trained[-1].bias[8] < 100


class WithToken(nn.Module):
    """Its last layer is not registered last, and the container has weights, as a ViT does."""

    def __init__(self, body):
        super().__init__()
        self.head, self.body = network(nn.Linear(32, 2)), body
        self.token, self.unused = nn.Parameter(torch.zeros(32)), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.body(x) + self.token)


@pytest.mark.parametrize(
    "build",
    [
        lambda body: body,
        WithToken,
        lambda body: nn.Sequential(body, network(nn.Linear(32, 2, bias=False), nn.Softmax(1))),
        lambda body: nn.Sequential(body, network(nn.Linear(32, 1), nn.Sigmoid())),
        lambda body: nn.Sequential(body, nn.Unflatten(1, (32, 1, 1)), network(nn.Conv2d(32, 2, 1))),
    ],
    ids=["headless", "token", "softmax", "sigmoid", "convolution"],
)
def test_it_finds_the_last_layer_of_any_ending(trained, task, build):
    targets, bases, sets = task
    names = np.array(["$_$", "eight"])
    body = nn.Sequential(trained[:-1], nn.LayerNorm(32))
    train = sets["train"][0], names[(sets["train"][1] == 8).long()]
    result = feature_collision(build(body), targets, bases, train=train, classes=names)
    assert np.allclose(
        result.base_distance, (body(bases) - body(targets)).norm(dim=1).detach(), 1e-3
    )
    assert result.flipped.all() and result.y.tolist() == ["eight"] * 3
    scores = result.model(targets).flatten(1)
    assert (scores[:, -1] > (0.5 if scores.shape[1] == 1 else scores[:, 0])).all()


@pytest.mark.parametrize(("layer", "depth"), [("0", 1), ("model.1", 2), ("5", 6)])
def test_a_named_layer_is_read_before_folding_or_overwriting(trained, task, layer, depth):
    targets, bases, _ = task
    result = feature_collision(Wrapped(trained), targets, bases, layer=layer, steps=5)
    expected = (trained[:depth](result.x) - trained[:depth](targets)).flatten(1).norm(dim=1)
    assert np.allclose(result.distance, expected.detach(), rtol=1e-3)


def test_uint8_channels_last_arrays_stay_so(trained, task):
    targets, bases, sets = task

    def pixels(x):
        return (255 * x).round().byte().permute(0, 2, 3, 1).numpy()

    model = Wrapped(trained, before=lambda x: x.permute(0, 3, 1, 2))
    train, threat = (pixels(sets["train"][0]), sets["train"][1]), feint.Linf(40 / 255)
    result = feature_collision(
        model, pixels(targets), pixels(bases[:1]), train=train, threat=threat
    )
    assert result.x.dtype == np.uint8 and result.x.shape == (3, 8, 8, 1)
    assert np.abs(result.x.astype(int) - pixels(bases[:1])).max() == 40
    floats = feature_collision(trained, targets, bases[0], threat=threat)
    assert np.allclose(result.distance, floats.distance, rtol=0.02)


def test_without_training_poison_gets_its_bases_labels_or_their_predicted_names():
    model, (targets, bases) = network(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 2)), uniform(3, 12)
    named = feature_collision(model, targets, bases, steps=1, classes=["cat", "dog"])
    assert named.y.tolist() == [["cat", "dog"][place] for place in model(bases).argmax(1)]
    given = feature_collision(model, targets, bases, steps=1, base_labels=[4, 5, 6])
    assert given.y.tolist() == [4, 5, 6] and given.success_rate is None


def test_batches_and_the_features_scale_change_nothing():
    model = network(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 2)).double()
    faint = nn.Sequential(Wrapped(model[:2], after=lambda h: h * 1e-9), model[2])
    targets, bases = uniform(5, 12).double()
    expected = feature_collision(model, targets, bases, steps=15).x
    assert torch.allclose(feature_collision(faint, targets, bases, steps=15).x, expected)
    alone = feature_collision(model, targets[3:], bases[3:], steps=15, batch_size=1)
    assert torch.allclose(alone.x, expected[3:])
    alone.plot().canvas.draw()


@pytest.mark.parametrize("retrain", ["last", "all"])
def test_the_caller_is_left_as_found_even_in_inference_mode(case, task, retrain):
    model, (targets, bases, sets) = case[0].train(), task
    options = sets | {"retrain": retrain, "steps": 3, "epochs": 2}
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    first = feature_collision(model, targets, bases, **options)
    with torch.inference_mode():
        again = feature_collision(copy.deepcopy(model), targets.clone(), bases.clone(), **options)
    assert torch.equal(first.x, again.x) and torch.equal(first.model(bases), again.model(bases))
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in state.items())
    assert all(layer.training and not layer._forward_hooks for layer in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


def test_bad_input_is_named(trained, task):
    targets, bases, sets = task
    (x, y), given = sets["train"], {"model": trained, "targets": targets, "bases": bases}
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 10))
    for changes, message in [
        ({"model": lambda x: trained(x)}, "Module"),
        ({"model": SVC()}, "use poison.svm"),
        ({"model": Wrapped(trained, before=lambda x: x * torch.nan)}, "features are NaN"),
        ({"threat": feint.Linf(0.1, domain=feint.Columns.of(x.flatten(1).numpy()))}, "Pixels"),
        ({"model": nn.Linear(8, 1), "targets": x[:1, 0, 0], "bases": x[:1, 0, 0]}, "one layer"),
        ({"model": Wrapped(trained, after=torch.neg), **sets}, "does not decide"),
        ({"model": nn.Sequential(trained[:-1], normed), **sets}, "no plain linear"),
        ({"targets": targets[:2]}, "evenly"),
        ({"targets": targets[..., :4]}, "shaped"),
        ({"targets": targets[:, 0], "bases": bases[:, 0]}, "failed on samples"),
        ({"targets": targets / 0}, "NaN"),
        ({"bases": sparse.csr_array(bases.flatten(1).numpy())}, "sparse"),
        ({"bases": bases * 255}, "domain"),
        ({"layer": "fc"}, "none of the layers"),
        ({"watermark": 30}, "opacity"),
        ({"retrain": "some"}, "'last', 'all'"),
        ({"threat": feint.Linf(16)}, "16/255"),
        ({"threat": feint.Linf([0.1, 0.2])}, "one eps"),
        ({"test": (x, y)}, "needs train"),
        ({"train": (x, y + 10)}, "In train"),
        ({"train": (x, 0 * y)}, "one class"),
        ({"train": (x, y), "base_labels": 5}, "no sample of that class"),
        ({"base_labels": [8, 8]}, "2 base_labels"),
        ({"queries": 5}, "no option"),
    ]:
        with pytest.raises(InputError, match=message):
            feature_collision(**given | changes)
