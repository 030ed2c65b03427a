"""Calls from several threads give the results that they give one at a time."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cloudpickle
import numpy as np
import pytest
import torch
from helpers import Wrapped, linear_case
from sklearn.linear_model import LinearRegression
from sklearn.svm import SVC
from torch import nn

import feint
from feint import attacks, physical, poison, transfer

MODEL, X, Y = linear_case(classes=2)
THREAT = feint.Linf(0.05)
PHOTOS = torch.tensor([0.6, 0.5, 0.55]).reshape(1, 3, 1, 1).expand(2, 3, 8, 8)
SETS = {"train": (X[:20].numpy(), Y[:20].numpy()), "validation": (X[20:].numpy(), Y[20:].numpy())}


def mean_colour(x):
    return x.mean((2, 3))


CALLS = {
    "evaluate": lambda: feint.evaluate(MODEL, X, Y, THREAT),
    "attack": lambda: feint.attack(MODEL, X, Y, THREAT, attacks.FGSM()),
    "verify": lambda: feint.verify(MODEL, X, X, Y, THREAT),
    "craft": lambda: transfer.craft(MODEL, X, Y, THREAT, steps=1),
    "matrix": lambda: transfer.matrix({"only": MODEL}, X, Y, THREAT, steps=1),
    "loss_slice": lambda: transfer.loss_slice(MODEL, MODEL, X[:1], Y[:1], THREAT, points=3),
    "substitute": lambda: transfer.substitute(MODEL, X, 40, rounds=1),
    "svm": lambda: poison.svm(SVC(kernel="linear"), **SETS, starts=1, steps=1),
    "teach": lambda: poison.teach(LinearRegression(), [[0.0], [1.0]], [1.0, 3.0], [0.5]),
    "feature_collision": lambda: poison.feature_collision(
        nn.Sequential(MODEL, nn.Tanh(), nn.Linear(2, 2)), X[:1], X[1:2], steps=1
    ),
    "rp2": lambda: physical.rp2(mean_colour, PHOTOS, 0, steps=1),
    "drive_by": lambda: physical.drive_by(mean_colour, PHOTOS, 0),
}


@contextmanager
def call_under_way():
    """Another thread is inside a call until the block ends."""
    entered, release = threading.Event(), threading.Event()

    def slow(batch):
        entered.set()
        release.wait(60)
        return MODEL(batch)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(feint.verify, slow, X, X, Y, THREAT)
        assert entered.wait(60)
        try:
            yield
        finally:
            release.set()
        running.result()


def test_every_call_that_runs_a_model_waits_for_its_turn():
    for call in CALLS.values():
        call()  # Imports are done, so that a call which did not wait would end at once.
    with ThreadPoolExecutor(len(CALLS)) as pool:
        with call_under_way():
            waiting = {name: pool.submit(call) for name, call in CALLS.items()}
            time.sleep(1)
            assert [name for name, future in waiting.items() if future.done()] == []
        assert all(future.result() is not None for future in waiting.values())


def test_overlapping_calls_on_a_random_model_in_training_mode():
    noisy = Wrapped(nn.Sequential(nn.Dropout(), MODEL), lambda x: x + 0.02 * torch.randn_like(x))

    def call(seed):
        return feint.attack(noisy, X, Y, THREAT, attacks.PGD(3), seed=seed).scores

    expected = [call(seed) for seed in range(4)]
    before = torch.get_rng_state(), np.random.get_state()[1]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(call, range(4))), expected)
    assert noisy.training and noisy.model[0].training
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


def test_a_time_limit_does_not_count_the_wait():
    with ThreadPoolExecutor(1) as pool, call_under_way():
        waiting = pool.submit(feint.attack, MODEL, X, Y, THREAT, attacks.FGSM(), time_limit=1)
        time.sleep(1.2)
    assert not waiting.result().counts["undecided"] and waiting.result().cost.seconds < 1


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_thread():
    child = multiprocessing.get_context("fork").Process(target=CALLS["verify"])
    with call_under_way():
        child.start()
        child.join(30)
        status = child.exitcode
        child.kill()
    assert status == 0


def test_a_call_can_be_pickled_and_made_inside_another():
    verify = cloudpickle.loads(cloudpickle.dumps(feint.verify))

    def nested(batch):
        return torch.tensor(verify(MODEL, batch, batch, None, THREAT).clean_scores)

    assert (verify(nested, X, X, Y, THREAT).clean_prediction == Y.numpy()).all()
