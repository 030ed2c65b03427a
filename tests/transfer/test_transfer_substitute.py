"""Substitute training, against local oracles."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import feint
from feint import transfer

SEEDS = np.random.default_rng(0).uniform(0.3, 0.7, (10, 6))


class Oracle:
    """Keeps what it is asked, and fails once it has given `limit` answers."""

    def __init__(self, limit=np.inf, error=ConnectionError):
        self.batches, self.limit, self.error = [], limit, error

    @property
    def asked(self):
        return np.concatenate(self.batches)

    def __call__(self, batch):
        if sum(map(len, self.batches)) >= self.limit:
            raise self.error("down")
        self.batches.append(batch.copy())
        return rule(batch)


def rule(batch):
    return np.where(batch[:, 0] > batch[:, 1], "left", "right")


class Fixed(nn.Module):
    """Class 0's logit is w . x whatever training does to the bias, so its Jacobian is known."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2, dtype=torch.float64))
        self.w = torch.tensor([[1.0, -2, 3, -1, 1, 1], [0] * 6]).double()

    def forward(self, x):
        return x @ self.w.T + self.bias


def test_augmentation_follows_the_substitutes_gradient_for_the_oracles_label():
    oracle, model = Oracle(), Fixed()
    result = transfer.substitute(oracle, SEEDS, model=model, rounds=5, period=2, step=0.05)
    points = SEEDS
    for index in range(4):
        sign = np.where(rule(points) == "left", 1, -1)[:, None] * model.w[0].sign().numpy()
        points = np.vstack([points, (points + 0.05 * (-1) ** (index // 2) * sign).clip(0, 1)])
    expected, asked = (np.unique(p.round(9), axis=0) for p in (points, oracle.asked))
    assert np.array_equal(asked, expected) and len(asked) == result.queries == len(oracle.asked)
    assert result.history["step"].tolist()[1:] == [0.05, 0.05, -0.05, -0.05]
    assert not model.bias.any() and result.model.bias.any()


@pytest.mark.parametrize("queries", [4, 10, 33])
def test_the_budget_is_spent_in_batches_and_never_on_the_same_input(queries):
    oracle = Oracle()
    result = transfer.substitute(oracle, np.vstack([SEEDS, SEEDS]), queries, batch_size=8)
    assert len(np.unique(oracle.asked, axis=0)) == len(oracle.asked) == result.queries == queries
    assert max(map(len, oracle.batches)) == min(8, queries) and len(oracle.batches) < 8
    assert np.array_equal(result.x, oracle.asked) and (result.y == rule(result.x)).all()
    assert oracle.asked.min() >= 0 and oracle.asked.max() <= 1


def test_the_reservoir_limits_later_rounds():
    result = transfer.substitute(
        rule, SEEDS, model=Fixed(), rounds=4, reservoir=3, reservoir_after=1
    )
    assert result.history["new"].tolist() == [10, 10, 3, 3]
    assert "Agreement" in repr(result) and len(result.plot().axes[0].lines) == 1


def test_answers_outlive_a_failing_oracle_and_are_not_bought_again():
    broken, mended = Oracle(limit=15), Oracle()
    with pytest.warns(feint.FeintWarning, match="failed after 15 answers"):
        first = transfer.substitute(broken, SEEDS, 50, batch_size=5)
    assert [finding.code for finding in first.findings] == ["oracle_failed"]
    assert first.queries == 15 and np.array_equal(first.x, broken.asked)
    second = transfer.substitute(mended, first.x, 12, labels=first.y)
    assert (
        second.queries == 12
        and len(np.unique(np.vstack([broken.asked, mended.asked]), axis=0)) == 27
    )

    with pytest.raises(KeyboardInterrupt) as caught:
        transfer.substitute(Oracle(5, KeyboardInterrupt), SEEDS, batch_size=5)
    assert np.array_equal(caught.value.answers[0], SEEDS[:5])
    with pytest.raises(ConnectionError):
        transfer.substitute(Oracle(limit=0), SEEDS)


def test_a_substitute_of_a_network_agrees_with_it_and_its_examples_transfer(case, digits):
    model, x, y = case
    seeds, state = (digits[0][:100] * 255).round().byte(), torch.get_rng_state()
    with torch.inference_mode():
        result = transfer.substitute(model.train(), seeds, 400)
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert result.x.dtype == torch.uint8 and result.x.shape == (400, 1, 8, 8)
    assert (result.model(x).argmax(1) == model.eval()(x).argmax(1)).float().mean() > 0.7
    assert (
        transfer.craft(result, x, y, feint.Linf(0.25), victim=model, steps=10).transfer_rate > 0.7
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_module_is_asked_about_pixels_from_0_to_1_however_they_are_stored(dtype):
    levels = torch.from_numpy(SEEDS * 255).round()
    seeds = (levels if dtype == torch.uint8 else levels / 255).to(dtype)
    oracle, asked = nn.Identity(), []
    oracle.register_forward_hook(lambda _, batch, __: asked.append(batch[0]))
    result = transfer.substitute(oracle, seeds, 10, domain=feint.Pixels())
    assert torch.allclose(torch.cat(asked), levels.float() / 255)
    assert result.y.tolist() == levels.argmax(1).tolist()


def test_an_object_that_predicts_gets_arrays_and_may_give_labels_as_floats():
    class Predictor:
        def predict(self, batch):
            return (batch[:, 0] > batch[:, 1]).astype(float)

    result = transfer.substitute(Predictor(), torch.from_numpy(SEEDS), 10)
    assert result.y.dtype.kind == "i" and np.array_equal(result.y, SEEDS[:, 0] > SEEDS[:, 1])


def test_an_oracle_that_was_exported_for_one_batch_size_is_given_no_other():
    program = torch.export.export(nn.Softmax(1), (torch.rand(4, 6),))
    result = transfer.substitute(program.module(), SEEDS.astype(np.float32), 10)
    assert result.y.tolist() == SEEDS.argmax(1).tolist()


def test_a_recurrent_network_is_differentiated_without_cudnn_and_keeps_what_it_learnt():
    with_cudnn = []

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.cell = nn.BatchNorm1d(6, momentum=1), nn.RNN(6, 2, batch_first=True)

        def forward(self, x):
            if x.requires_grad:
                with_cudnn.append(torch.backends.cudnn.enabled)
            return self.cell(self.norm(x)[:, None])[0][:, 0]

    result = transfer.substitute(rule, SEEDS, 12, model=Recurrent())
    assert with_cudnn == [False] and torch.backends.cudnn.enabled
    assert np.allclose(result.model.norm.running_mean, result.x.mean(0), atol=0.05)


def test_an_interrupt_carries_the_answers_so_far():
    asked = []

    def oracle(batch):
        if asked:
            raise KeyboardInterrupt
        asked.append(batch)
        return rule(batch)

    with pytest.raises(KeyboardInterrupt) as caught:
        transfer.substitute(oracle, SEEDS, batch_size=4)
    x, y = caught.value.answers
    assert np.array_equal(x, SEEDS[:4]) and np.array_equal(y, rule(x))


def test_a_network_written_for_one_sample_can_be_trained():
    model = nn.Sequential(nn.Flatten(0), nn.Linear(6, 2))
    result = transfer.substitute(rule, SEEDS[:4], 4, model=model)
    assert not torch.equal(result.model[1].weight, model[1].weight)


def test_a_seed_repeats_and_named_classes_reach_craft():
    first, second = (transfer.substitute(rule, SEEDS, 20, seed=3) for _ in range(2))
    assert np.array_equal(first.x, second.x) and first.classes.tolist() == ["left", "right"]
    assert (
        transfer.craft(
            first, SEEDS, rule(SEEDS), feint.Linf(0.3), victim=rule, steps=3
        ).transfer_rate
        > 0.8
    )


def test_a_frames_oracle_is_asked_only_about_rows_that_could_exist():
    seeds = pd.DataFrame({"age": np.arange(20, 60, 2), "pay": np.linspace(1e4, 9e4, 20)[::-1]})

    def oracle(frame):
        assert frame.dtypes.equals(seeds.dtypes)
        return frame["age"] > 40

    result = transfer.substitute(oracle, seeds, 40)
    assert result.queries > 30 and result.x["age"].between(20, 58).all()
    assert (
        transfer.craft(result, seeds, oracle(seeds), feint.Linf(0.3), victim=oracle).transfer_rate
        > 0.4
    )


@pytest.mark.parametrize(
    ("oracle", "options", "message"),
    [
        (rule, {"queries": 0}, "queries"),
        (rule, {"domain": (0, 0.5)}, "domain"),
        (rule, {"classes": ["left", "up"]}, "classes lacks"),
        (rule, {"model": nn.Linear(3, 2)}, "failed on samples"),
        (rule, {"target": 1}, "no option"),
        (lambda batch: np.arange(len(batch)), {"model": nn.Linear(6, 2)}, "outputs for 2"),
        (lambda batch: batch[:, 0], {}, "into a label"),
        (lambda batch: [0], {}, "one label per sample"),
        (lambda batch: [None] * len(batch), {}, "returned None"),
        (lambda batch: batch * [1, 1, np.nan, 1, 1, 1], {}, "returned nan"),
        (rule, {"labels": ["left"] * 11}, "11 entries for 10 seeds"),
        (rule, {"model": nn.Identity()}, "weights to train"),
    ],
)
def test_bad_input_names_its_cure(oracle, options, message):
    with pytest.raises(feint.InputError, match=message):
        transfer.substitute(oracle, SEEDS, **options)
