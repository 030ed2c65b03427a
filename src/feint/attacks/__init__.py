"""The named attacks, and the parts that they are made of."""

from feint.attacks.apgd import APGD, Adaptive
from feint.attacks.carlini_wagner import CarliniWagner
from feint.attacks.coordinates import CoordinateSearch
from feint.attacks.ddn import DDN
from feint.attacks.descent import Descent, at_input, at_random
from feint.attacks.exact import Exact
from feint.attacks.fgsm import BIM, FGSM, MIFGSM, PGD
from feint.attacks.flat_regions import MEF, PGN
from feint.attacks.fmn import FMN
from feint.attacks.gradients import Averaged, Backprop, FiniteDifferences, ScoresOnly
from feint.attacks.hop_skip_jump import HopSkipJump
from feint.attacks.minimal_steps import Shrinking
from feint.attacks.objectives import DLR, CrossEntropy, LogOdds, Margin
from feint.attacks.pdpgd import PDPGD
from feint.attacks.penalty import PenaltyDescent
from feint.attacks.sigma_zero import SigmaZero
from feint.attacks.sparse_steps import Accumulated, Exchange, Sharp
from feint.attacks.square import Square
from feint.attacks.steps import Annealed, Filled, Momentum, Steepest
from feint.attacks.transfer_recipe import Transfer
from feint.attacks.transferable import BSR, DIFGSM, MDIFGSM, LinBP, SmoothBackprop, SmoothedGradient
from feint.attacks.transforms import ResizePad, ShuffleBlocks, Warp
from feint.attacks.wrappers import Blurred, Noisy, Partway, Skipping, Softened, Transformed
from feint.search.search import Attack, Search

__all__ = [
    "APGD",
    "BIM",
    "BSR",
    "DDN",
    "DIFGSM",
    "DLR",
    "FGSM",
    "FMN",
    "MDIFGSM",
    "MEF",
    "MIFGSM",
    "PDPGD",
    "PGD",
    "PGN",
    "Accumulated",
    "Adaptive",
    "Annealed",
    "Attack",
    "Averaged",
    "Backprop",
    "Blurred",
    "CarliniWagner",
    "CoordinateSearch",
    "CrossEntropy",
    "Descent",
    "Exact",
    "Exchange",
    "Filled",
    "FiniteDifferences",
    "HopSkipJump",
    "LinBP",
    "LogOdds",
    "Margin",
    "Momentum",
    "Noisy",
    "Partway",
    "PenaltyDescent",
    "ResizePad",
    "ScoresOnly",
    "Search",
    "Sharp",
    "Shrinking",
    "ShuffleBlocks",
    "SigmaZero",
    "Skipping",
    "SmoothBackprop",
    "SmoothedGradient",
    "Softened",
    "Square",
    "Steepest",
    "Transfer",
    "Transformed",
    "Warp",
    "at_input",
    "at_random",
]
