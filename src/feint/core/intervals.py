"""How far a share could be from the truth, given the number of samples."""


def clopper_pearson(successes: float, count: int) -> tuple[float, float]:
    """The exact 95% interval of a share.

    >>> [round(end, 4) for end in clopper_pearson(0, 100)]
    [0.0, 0.0362]
    """
    from scipy.special import betaincinv

    successes = round(successes, 6)
    failures = count - successes
    low = betaincinv(successes, failures + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, failures, 0.975) if failures else 1.0
    return float(low), float(high)
