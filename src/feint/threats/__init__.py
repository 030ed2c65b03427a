"""What an attacker may do: norms, domains and projections."""

from feint.threats.balls import norm
from feint.threats.domains import Pixels
from feint.threats.norms import L0, L1, L2, Linf
from feint.threats.space import Threat
from feint.threats.tabular.columns import Columns

__all__ = ["L0", "L1", "L2", "Columns", "Linf", "Pixels", "Threat", "norm"]
