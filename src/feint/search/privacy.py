"""What of a result's details and threat is fit for someone who must not see the data.

What stays is listed, so a detail that is added later is left out until it is listed too.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feint.threats.domains import Pixels
from feint.threats.norms import Threat
from feint.threats.tabular.columns import Columns

_DETAILS = ("correct_at_eps", "harmful", "crossing_distance", "size", "stop")
# Which of a row's one-hot columns changed gives its category away, so only the means stay.
_AVERAGED_DETAILS = ("changed", "reliance")


@dataclass(frozen=True, repr=False)
class Withheld(Columns):
    """Stands in for a domain that was left out. No data fits it, so nothing can run under it."""

    columns: tuple[()] = ()

    def __repr__(self) -> str:
        return "withheld"


# What files and JSON call the domains that hold no values.
NAMED_DOMAINS: dict[type, Any] = {Pixels: "pixels", Withheld: "withheld"}


def shareable_details(details: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    kept = {name: values for name, values in details.items() if name in _DETAILS}
    return kept | {name: _averaged(details[name]) for name in _AVERAGED_DETAILS if name in details}


def _averaged(values: np.ndarray) -> np.ndarray:
    """The mean of the rows that hold no NaN, in place of each of them."""
    values = values.astype(float)
    measured = ~np.isnan(values).any(1)
    if measured.any():
        values[measured] = values[measured].mean(0)
    return values


def shareable_threat(threat: Threat) -> Threat:
    """Rules of columns, arrays of bounds and masks are commonly made from the data."""
    domain = threat.domain
    has_arrays = isinstance(domain, tuple) and any(np.ndim(end) for end in domain)
    if threat.mask is not None:
        return replace(threat, domain=Withheld(), mask=True)
    if has_arrays or isinstance(domain, Columns):
        return replace(threat, domain=Withheld())
    return threat
