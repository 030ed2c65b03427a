"""Attacks on training: poison that is added to a training set, or mixed into it.

Every reported success comes from really retraining a copy of the user's own model.
"""

from feint.poison.collision.attack import feature_collision
from feint.poison.collision.outcome import Collision
from feint.poison.svm_attack.attack import svm
from feint.poison.svm_attack.outcome import PoisonedSVM
from feint.poison.teaching.attack import teach
from feint.poison.teaching.outcome import Teaching

__all__ = ["Collision", "PoisonedSVM", "Teaching", "feature_collision", "svm", "teach"]
