"""Attacks on training: poison that is added to a training set, or mixed into it.

Every reported success comes from really retraining a copy of the user's own model.
"""

from feint.poison.collision import feature_collision
from feint.poison.collision_outcome import Collision
from feint.poison.svm_attack import svm
from feint.poison.svm_outcome import PoisonedSVM
from feint.poison.teaching import teach
from feint.poison.teaching_outcome import Teaching

__all__ = ["Collision", "PoisonedSVM", "Teaching", "feature_collision", "svm", "teach"]
