"""Samples as a matrix and back, and what that costs for a wide table."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch

import feint
from feint.threats.space import space_for
from feint.threats.tabular.encoding import Encoding

FRAME = pd.DataFrame(
    {
        "a": np.float32([0.1, 0.2]),
        "n": np.int8([1, -2]),
        "b": [0.3, np.nan],
        "maybe": pd.array([None, 4], "Int64"),
        "flag": [True, False],
    },
    index=["p", "q"],
)


@pytest.mark.parametrize(
    ("x", "same"),
    [
        (FRAME, pd.testing.assert_frame_equal),
        (FRAME["n"], pd.testing.assert_series_equal),
        (np.arange(12, dtype=np.uint8).reshape(2, 2, 3), torch.testing.assert_close),
        (torch.tensor([0.1, 3], dtype=torch.bfloat16), torch.testing.assert_close),
    ],
)
def test_samples_come_back_as_they_went_in(x, same):
    encoding = Encoding(x, "x")
    assert encoding.values.dtype == float and encoding.values.ndim == 2
    same(encoding.like_x(encoding.values), x)


def test_other_samples_are_read_by_name_or_else_by_position():
    encoding = Encoding(FRAME, "x")
    for other in (FRAME.iloc[:, ::-1].assign(more=1), encoding.values):
        np.testing.assert_array_equal(encoding.encode(other, "test"), encoding.values)
    with pytest.raises(feint.InputError, match="test lacks the columns 'n'"):
        encoding.encode(FRAME.drop(columns="n"), "test")
    with pytest.raises(feint.InputError, match="test has 4 features"):
        encoding.encode(np.zeros((1, 4)), "test")


def test_bounds_are_rounded_inwards_to_what_each_dtype_holds():
    low, high = Encoding(FRAME, "x").inwards(np.full(5, -200.3), np.full(5, 0.1))
    assert low[1:].tolist() == [-128, -200.3, -200, 0] and high[1:].tolist() == [0, 0.1, 0, 0]
    for bound, asked, outwards in ((low[0], -200.3, -np.inf), (high[0], 0.1, np.inf)):
        beyond = np.nextafter(np.float32(bound), np.float32(outwards))
        assert np.float32(bound) == bound and abs(bound) <= abs(asked) < abs(float(beyond))


def calls_into(package, work):
    count = 0

    def profile(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_globals.get("__name__", "").startswith(package)

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(before)
    return count


@pytest.mark.parametrize("given", [False, True])
def test_columns_of_numbers_are_not_made_series_one_by_one(given):
    def series_calls(width):
        values = np.random.default_rng(0).random((20, width))
        x = pd.concat([pd.DataFrame(part) for part in (values, values > 0.5)], axis=1)
        x = x.set_axis(range(2 * width), axis=1)

        def work():
            space = space_for(x, feint.Linf(0.5, domain=feint.Columns.of(x) if given else "auto"))
            block = space.block(space.spans[0], 0.5)
            examples = block.realize(torch.arange(20), torch.ones_like(block.inputs))
            assert not space.restore(examples, space.spans[0]).equals(x)
            assert space.present(examples).dtypes.equals(x.dtypes)

        return calls_into("pandas.core.series", work)

    assert series_calls(200) <= series_calls(10)


def test_a_step_takes_as_many_operations_for_many_categories_as_for_few():
    def operations(width):
        x = np.random.default_rng(0).integers(0, 3, (20, width))
        threat = feint.L2(2, domain=feint.Columns.of(x, categorical=range(width)))
        block, rows = space_for(x, threat).block(slice(0, 20), 2), torch.arange(20)
        delta = block.lattice.high / 2
        return calls_into("feint", lambda: block.pull_back(rows, block.points(rows, delta)))

    assert operations(50) == operations(2)
