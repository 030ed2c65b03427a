"""What an attacker can do who cannot see the model.

>>> import torch, feint
>>> x, threat = torch.tensor([[0.6, 0.4], [0.9, 0.1]]), feint.Linf(0.25)
>>> surrogate, victim = torch.nn.Identity(), lambda batch: batch**3
>>> feint.transfer.craft(surrogate, x, [0, 0], threat, victim=victim).transfer_rate
0.5
"""

from feint.transfer.crafted import Crafted
from feint.transfer.crafting import craft
from feint.transfer.crossing import matrix
from feint.transfer.rates import Matrix
from feint.transfer.slices import LossSlice, loss_slice
from feint.transfer.substitution import Substitute, substitute

__all__ = [
    "Crafted",
    "LossSlice",
    "Matrix",
    "Substitute",
    "craft",
    "loss_slice",
    "matrix",
    "substitute",
]
