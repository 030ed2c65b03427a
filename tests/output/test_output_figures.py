"""Undecided samples never make a bound false, and the gate looks at the harmful rows."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import feint
from feint.report.html import page

# Row k of class 0 lies k / 100 from the boundary, for k from 1 to 10.
X = torch.stack([0.5 + torch.arange(1, 11) / 50, torch.full((10,), 0.5)], 1)


def evaluated(threat, undecided=(), **options):
    """A true report, but for some samples that it did not get to search."""
    result = feint.evaluate(torch.nn.Identity(), X, [0] * 10, threat, **options).result
    rows = list(undecided)
    status = result.status.astype("U13")
    status[rows], result.distance[rows], result.correct[rows] = "undecided", np.nan, 1
    for name, value in (("crossing_distance", np.nan), ("correct_at_eps", 0)):
        if name in result.details:
            result.details[name][rows] = value
    return feint.Report(replace(result, status=status))


def exact(count):
    return binomtest(count, 10).proportion_ci()


def test_an_accuracy_is_at_most_that_with_the_undecided_samples():
    report = evaluated(feint.Linf(0.035), [0, 8, 9], harmful=0)
    assert (report.robust_accuracy, report.robust_range) == (0.5, (0.5, 0.8))
    assert report.interval == pytest.approx((exact(5).low, exact(8).high))
    assert "at most 80.0% (50.0% if the 3 undecided samples count as wrong)" in report.verdict
    figures = dict(report.figures)
    assert figures["Robust accuracy"].startswith("at most 80.0% (50.0% if")
    assert "at least 20.0%" in figures["Integrity"] and "50.0% with the 3" in figures["Integrity"]
    assert report.by_class["robust_accuracy_high"].tolist() == [0.8]
    assert report.to_json()["robust_range"] == [0.5, 0.8] and "accuracy high" in page(report)
    assert report.harmful_stopped.mean() == 0.5
    assert "accuracy high" not in page(evaluated(feint.Linf(0.035)))


def test_a_sample_that_is_undecided_at_one_eps_of_a_list_widens_that_range_alone():
    report = evaluated(feint.Linf([0.015, 0.035]))
    report.result.details["correct_at_eps"][2] = 0
    assert report.range_at(0.015) == (0.8, 0.9) and report.range_at(0.035) == (0.7, 0.7)
    assert [row["accuracy_high"] for row in report.to_json()["curve"]] == [0.9, 0.7]
    assert report.plot().axes[0].lines[0].get_ydata().tolist() == [0.9, 0.7]


def test_a_success_rate_is_at_least_that_without_them():
    report = evaluated(feint.Linf(0.035), [0, 9], target=1)
    assert "at least 20.0% of the samples reach the target (40.0% if" in report.verdict
    assert report.interval == pytest.approx((exact(2).low, exact(4).high))


def test_the_median_and_the_curve_stay_above_the_truth():
    report = evaluated(feint.Linf(), [7, 8, 9])
    assert report.median_distance == pytest.approx(0.04, rel=0.01)
    assert report.median_distance_range == pytest.approx((0.025, 0.055), rel=0.01)
    assert "at most 0.055" in report.verdict
    assert report.by_class["median_distance_high"].tolist() == [report.median_distance_range.high]
    solid, dashed = (line.get_ydata()[-1] for line in report.plot().axes[0].lines)
    assert (solid, dashed) == pytest.approx((0.3, 0))
    assert report.range_at(0.075) == (0, 0.3)
    mostly = evaluated(feint.Linf(), range(4, 10))
    assert math.isinf(mostly.median_distance_range.high) and "no upper bound" in mostly.verdict


def test_a_certificate_names_where_its_scales_came_from():
    result = feint.load(Path(__file__).parent.parent / "stored/version-2-evaluation.feint").result
    settings = result.settings | {"scales_from": "the 3 rows under test"}
    report = feint.Report(replace(result, settings=settings))
    assert report.verdict.endswith("at least 33.3%, on scales from the 3 rows under test.")
    assert dict(report.figures)["Certified"].endswith("on scales from the 3 rows under test")


def test_the_gate_fails_on_the_harmful_rows_alone(run):
    benign, weak, strong = [0.9, 0.1, 0.9, 0.1], [0.5, 0.51, 0.5, 0.5], [0.1, 0.9, 0.1, 0.9]
    np.savez("mail.npz", x=np.float32([*[benign] * 8, weak, strong]), y=[0] * 8 + [1, 1])
    np.savez("ham.npz", x=np.float32([benign] * 2), y=[0, 0])
    call = "evaluate models.py:linear mail.npz --eps 0.1 --json --fail-under"
    assert run(f"{call} 0.8")[0] == run(f"{call} 0.5 --harmful 1")[0] == 0
    status, out, error = run(f"{call} 0.8 --harmful 1")
    assert status == 1 and json.loads(out)["robust_accuracy"] == 0.9
    assert "harmful rows that are stopped is 50.00%" in error and "accuracy" not in error
    assert "robust accuracy is 90.00%" in run(f"{call} 0.95")[2]
    status, _, error = run(f"{call} 0.8 --harmful 1".replace("mail", "ham"))
    assert status == 1 and "no row is harmful" in error
