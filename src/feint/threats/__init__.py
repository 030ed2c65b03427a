"""What an attacker may do: norms, domains and projections."""

from feint.threats.balls import norm
from feint.threats.norms import L0, L1, L2, Linf, Pixels, Threat
from feint.threats.tabular.columns import Columns

__all__ = ["L0", "L1", "L2", "Columns", "Linf", "Pixels", "Threat", "norm"]
