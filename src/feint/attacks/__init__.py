"""The named attacks, and the parts that they are made of."""

from feint.attacks.carlini_wagner import CarliniWagner
from feint.attacks.coordinates import CoordinateSearch
from feint.attacks.descent import Descent, at_input, at_random
from feint.attacks.exact import Exact
from feint.attacks.fixed_budget import APGD, BIM, FGSM, MIFGSM, PGD
from feint.attacks.gradients import Averaged, Backprop, FiniteDifferences, ScoresOnly
from feint.attacks.hop_skip_jump import HopSkipJump
from feint.attacks.minimal_norm import DDN, FMN, PDPGD, SigmaZero
from feint.attacks.minimal_steps import Shrinking
from feint.attacks.objectives import DLR, CrossEntropy, LogOdds, Margin
from feint.attacks.penalty import PenaltyDescent
from feint.attacks.search import Attack, Search
from feint.attacks.sparse_steps import Accumulated, Exchange, Sharp
from feint.attacks.square import Square
from feint.attacks.steps import Adaptive, Annealed, Momentum, Steepest

__all__ = [
    "APGD",
    "BIM",
    "DDN",
    "DLR",
    "FGSM",
    "FMN",
    "MIFGSM",
    "PDPGD",
    "PGD",
    "Accumulated",
    "Adaptive",
    "Annealed",
    "Attack",
    "Averaged",
    "Backprop",
    "CarliniWagner",
    "CoordinateSearch",
    "CrossEntropy",
    "Descent",
    "Exact",
    "Exchange",
    "FiniteDifferences",
    "HopSkipJump",
    "LogOdds",
    "Margin",
    "Momentum",
    "PenaltyDescent",
    "ScoresOnly",
    "Search",
    "Sharp",
    "Shrinking",
    "SigmaZero",
    "Square",
    "Steepest",
    "at_input",
    "at_random",
]
