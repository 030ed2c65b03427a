"""An example is what it claims to be, however it is used afterwards."""

import numpy as np
import pytest
import torch
from helpers import assert_honest, linear_case
from PIL import Image
from scipy.optimize import linprog

import feint
from feint import attacks


@pytest.mark.parametrize("norm", [feint.Linf, feint.L2])
@pytest.mark.parametrize("eight_bit", [True, False])
def test_examples_survive_a_png_file(case, tmp_path, norm, eight_bit):
    model, x, y = case
    levels = (x * 255).round().to(torch.uint8)
    budget = 20 if norm is feint.Linf else 120
    threat = norm(budget / 255, domain=feint.Pixels())
    report = feint.evaluate(model, levels if eight_bit else x, y, threat)
    examples = (
        report.result.adversarial if eight_bit else (report.result.adversarial * 255).round().byte()
    )
    Image.fromarray(examples.reshape(-1, 8).numpy()).save(tmp_path / "all.png")
    read = torch.tensor(np.array(Image.open(tmp_path / "all.png"))).reshape(x.shape)

    assert ((model(read / 255).argmax(1) != y).numpy() == report.result.success).all()
    assert (
        feint.norm(read.double() - levels, np.inf if norm is feint.Linf else 2).max()
        <= budget + 1e-9
    )
    assert f"{budget} of 255 levels" in str(report)
    # The grid costs next to nothing in strength.
    assert (
        report.robust_accuracy
        <= feint.evaluate(model, x, y, norm(budget / 255)).robust_accuracy + 1 / 80 + 1e-9
    )


def test_targeted_success_follows_the_target_not_the_nearest_class():
    model, x, y = linear_case(classes=5, features=20, count=50)
    target = model(x).argmin(1)
    weight, bias = (p.detach().double().numpy() for p in model.parameters())
    exact = []
    for point, goal in zip(x.double().numpy(), target, strict=True):
        # The least t with |d| <= t, inside the box, where the target beats every class.
        eye, one = np.eye(20), np.ones((20, 1))
        rows = np.block([[weight - weight[goal], np.zeros((5, 1))], [eye, -one], [-eye, -one]])
        limits = np.r_[(weight[goal] - weight) @ point + bias[goal] - bias, np.zeros(40)]
        exact.append(
            linprog(
                np.eye(21)[-1], rows, limits, bounds=[*zip(-point, 1 - point, strict=True), (0, 1)]
            ).fun
        )
    threat = feint.Linf(float(np.median(exact)))
    report = feint.evaluate(model, x, y, threat, target=target)
    assert_honest(report.result, model, x, y, threat, target)
    assert report.result.success[np.array(exact) < 0.99 * threat.eps].all()
    assert report.robust_accuracy is None and 0.45 < report.success_rate <= 0.5


def test_huge_steps_stay_inside(case):
    threat = feint.L2(0.5)
    assert_honest(feint.attack(*case, threat, attacks.PGD(5, 1e6)), *case, threat)


@pytest.mark.parametrize("norm", [feint.Linf, feint.L2, feint.L1])
def test_verify_mends_float_noise_and_rejects_more(norm):
    model = torch.nn.Identity()
    x = torch.tensor([[0.7, 0.55]]).repeat(6, 1)
    moves = torch.tensor([0.2 * (1 + 1e-6), 0.18, 0.21, 0.05, np.nan, np.inf])
    examples = x + moves[:, None] * torch.tensor([0, 1])
    threat = norm(0.2)
    result = feint.verify(model, x, examples, [0] * 6, threat)
    assert result.success.tolist() == [True, True, False, False, False, False]
    assert torch.equal(result.adversarial[1], examples[1])
    assert_honest(result, model, x, [0] * 6, threat)
    assert "more than float noise" in result.findings[0]


def test_verify_holds_examples_to_the_domain_the_mask_and_the_count():
    model, x = torch.nn.Identity(), torch.tensor([[0.95, 0.9, 0.0]])

    def passes(example, threat):
        return feint.verify(model, x, torch.tensor([example]), [0], threat).success[0]

    assert passes([0.95, 1.0, 0], feint.Linf(0.2)) and not passes([0.95, 1.05, 0], feint.Linf(0.2))
    assert not passes([0.8, 1.0, 0], feint.Linf(0.2, mask=[0, 1, 1]))
    assert passes([0.5, 0.9, 0], feint.L0(1)) and not passes([0.5, 0.8, 0], feint.L0(1))


def test_verify_confirms_feints_own_examples(case):
    model, x, y = case
    for inputs in (x, (x * 255).round().byte()):
        found = feint.attack(model, inputs, y, feint.L2(0.5))
        checked = feint.verify(model, inputs, found.adversarial, y, feint.L2(0.5))
        assert (checked.status == found.status).all()
        assert torch.equal(checked.adversarial, found.adversarial)


def test_whole_number_inputs_stay_whole():
    model, x, _ = linear_case()
    counts = (x * 20).long()
    result = feint.attack(
        feint.normalized(model, 0, 20), counts, None, feint.Linf(2.5, domain=(0, 20))
    )
    assert (
        result.adversarial.dtype == torch.int64 and (result.adversarial - counts).abs().max() == 2
    )
    assert result.counts["broken"]
