"""What every attack promises, a user's own too."""

import numpy as np
import pytest
import torch
from helpers import assert_honest, linear_case, linear_distance

import feint
from feint import attacks


class Corners:
    """A user's attack, which proposes points far outside the threat."""

    def run(self, search):
        for _ in range(30):
            rows = search.open_rows()
            delta = torch.randn(len(rows), *search.shape, generator=search.generator)
            search.propose(rows, 5 * delta, "corners")


STEADY = [
    attacks.FGSM(),
    attacks.BIM(),
    attacks.MIFGSM(),
    attacks.PGD(10, random_start=False),
    attacks.Descent(
        attacks.Margin(), attacks.Backprop(), attacks.Momentum(attacks.Annealed(), 0.5), steps=10
    ),
]
RANDOM = [
    attacks.PGD(10, restarts=2),
    attacks.PGD(10, early_stop=False),
    attacks.APGD(20),
    attacks.APGD(10, loss="dlr"),
    attacks.APGD(10, rivals=2),
    attacks.Square(150),
    attacks.SmoothedGradient(3, draws=2),
    attacks.PGN(3, draws=1),
    attacks.MEF(10, draws=1),
    Corners(),
    None,
]
# These need activations to act on, or pictures to transform.
STEADY_ON_NETWORKS = [attacks.SmoothBackprop(3), attacks.LinBP(3)]
ON_PICTURES = [attacks.MDIFGSM(4, probability=1), attacks.BSR(3, draws=1), attacks.Transfer(4)]
EVERY = STEADY + STEADY_ON_NETWORKS + ON_PICTURES + RANDOM
every_attack = pytest.mark.parametrize("method", EVERY, ids=lambda m: type(m).__name__)
every_norm = pytest.mark.parametrize("threat", [feint.Linf(0.15), feint.L2(0.8)], ids=repr)


@every_attack
@every_norm
@pytest.mark.parametrize("target", [None, 3])
def test_results_are_what_they_claim(case, method, threat, target):
    model, x, y = case
    before = x.clone()
    result = feint.attack(model, x, y, threat, method, target=target)
    assert_honest(result, model, x, y, threat, target)
    assert result.counts["broken"] and not result.counts["undecided"]
    assert (result.status == "skipped").tolist() == (y == (target or -1)).tolist()
    assert torch.equal(x, before)


@every_attack
def test_array_bounds_and_a_mask_hold(case, method):
    model, x, y = case
    mask = torch.arange(64).reshape(8, 8) % 3 > 0
    low, high = (x - 0.07).clamp(min=0), x.amax(0)
    threat = feint.Linf(0.3, domain=(low, high), mask=mask)
    result = feint.attack(model, x, y, threat, method)
    assert_honest(result, model, x, y, threat, box=(low, high))
    assert torch.equal(result.attempt[..., ~mask], x[..., ~mask]) and result.counts["broken"]


@every_attack
def test_a_seed_repeats_and_the_global_state_does_not_matter(case, method):
    model, x, y = case
    first = feint.attack(model, x[:20], y[:20], feint.Linf(0.05), method, seed=1)
    with torch.random.fork_rng():
        torch.manual_seed(99)
        second = feint.attack(model, x[:20], y[:20], feint.Linf(0.05), method, seed=1)
    other = feint.attack(model, x[:20], y[:20], feint.Linf(0.05), method, seed=2)
    assert torch.equal(first.attempt, second.attempt)
    if method is not None:
        assert torch.equal(first.attempt, other.attempt) == (method in STEADY + STEADY_ON_NETWORKS)


@pytest.mark.parametrize("method", EVERY[:-1], ids=lambda m: type(m).__name__)
@every_norm
def test_batch_size_changes_nothing(case, method, threat):
    model, x, y = case
    model, x, y = model.double(), x[:16].double(), y[:16]
    results = [feint.attack(model, x, y, threat, method, batch_size=size) for size in (1, 5, 16)]
    for result in results[1:]:
        assert (result.status == results[0].status).all()
        assert torch.allclose(result.attempt, results[0].attempt, atol=1e-6)


@every_attack
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8])
def test_arrays_come_back_in_their_dtype(case, method, dtype):
    model, x, y = case
    x = (x[:20] * (255 if dtype == np.uint8 else 1)).numpy().round(4).astype(dtype)
    x.flags.writeable = False
    result = feint.attack(model, x, y[:20].tolist(), feint.Linf(0.2), method)
    scale = 255 if dtype == np.uint8 else 1
    assert isinstance(result.adversarial, np.ndarray) and result.adversarial.dtype == dtype
    assert np.abs(result.adversarial.astype(float) - x).max() <= 0.2 * scale
    prediction = model(torch.tensor(result.adversarial).float() / scale).argmax(1)
    assert ((prediction != y[:20]).numpy() == result.success).all() and result.counts["broken"]


@pytest.mark.parametrize("method", STEADY + RANDOM, ids=lambda m: type(m).__name__)
@pytest.mark.parametrize("cap", [1, 3, 12, 60])
def test_queries_is_a_hard_cap(method, cap):
    model, x, y = linear_case(count=6)
    # The last feature is frozen, and tells the samples apart.
    x[:, -1] = torch.arange(6) / 8
    y, seen = model(x).argmax(1), torch.zeros(6)

    def counting(batch):
        seen.index_add_(0, (batch[:, -1].detach() * 8).long(), torch.ones(len(batch)))
        return model(batch)

    threat = feint.Linf(0.02, mask=torch.arange(12) < 11)
    result = feint.attack(counting, x, y, threat, method, queries=cap)
    assert seen.max() <= cap and seen.tolist() == result.queries.tolist()
    assert seen.sum() == result.cost.forwards + result.cost.gradients
    if cap == 1:
        assert set(result.status) == {"undecided"}


@every_attack
def test_eps_zero_returns_the_inputs_bit_for_bit(case, method):
    model, x, y = case
    x[0, 0, 0, 0] = -0.0
    result = feint.attack(model, x, y, feint.L2(0), method)
    assert (
        result.adversarial.numpy().tobytes()
        == result.attempt.numpy().tobytes()
        == x.numpy().tobytes()
    )
    assert set(result.status) == {"survived", "misclassified"}


@every_attack
def test_one_sample_and_only_misclassified_samples(case, method):
    model, x, _ = case
    y = model(x).argmax(1)
    assert feint.attack(model, x[:1], y[:1], feint.Linf(1e-4), method).status.tolist() == [
        "survived"
    ]
    wrong = feint.attack(model, x, (y + 1) % 10, feint.Linf(0.1), method)
    assert set(wrong.status) == {"misclassified"} and not wrong.distance.any()
    assert wrong.cost.gradients == 0


@pytest.mark.parametrize(
    "method", [*STEADY, *RANDOM[:5], attacks.Square(1500)], ids=lambda m: type(m).__name__
)
@pytest.mark.parametrize("norm", [feint.Linf, feint.L2])
def test_a_binary_linear_models_optimum_is_approached_and_never_beaten(method, norm):
    model, x, y = linear_case(classes=2)
    exact = linear_distance(model, x, y, norm.name)
    eps = float(np.median(exact))
    result = feint.attack(model, x, y, norm(eps), method)
    assert not result.success[exact > eps].any()
    assert result.success[exact < 0.7 * eps].all()
