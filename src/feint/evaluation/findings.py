"""What Feint tells users that it saw and did. Blocks repeat these, so they hold no counts."""

PROBABILITIES = (
    "The model returns probabilities, whose gradients vanish as it grows confident. "
    "Feint attacked {source} instead."
)
SATURATED = (
    "The logits are so large that softmax saturates, and cross-entropy has no gradient. "
    "Feint attacked the margin between logits, which ignores their scale and shift."
)
RANDOM = (
    "The model is random: the same input gives different outputs. Each verdict and both "
    "accuracies come from 100 fresh draws per sample."
)
AVERAGED = "Feint averaged each gradient over {draws} draws of the random model."
BRIDGED = (
    "Gradients are masked: a step inside the model, such as rounding, detach, no_grad, NumPy or "
    "a root at 0, cuts them. Feint passed the gradient straight through that step."
)
NO_GRADIENT = (
    "The model gives no usable gradient{reason}, so this figure rests on a black-box search on "
    "its scores. Such a search can miss examples that a gradient would find."
)
SOME_WITHOUT_GRADIENT = (
    "Gradients are masked for some samples: they are zero or NaN there. "
    "Feint gave those samples a black-box search on scores."
)
MISLEADING = (
    "Gradients are partly masked: a search that uses none got further than they did. "
    "Feint went on with a black-box search on scores."
)
USELESS_FOR_METHOD = (
    "{method} got no usable gradient for some samples: it is zero or NaN, so gradients may be "
    "masked. Those samples are undecided. feint.evaluate finds another route by itself."
)
FLAT = (
    "For some samples the scores never moved, so there was nothing to search along. "
    "Those samples are undecided. Pass a model that returns finer scores."
)
FLAT_DISTANCES = (
    "For some samples the scores never moved short of the boundary, so their distances come "
    "from bisection alone and may be far too large. Pass a model that returns finer scores."
)
NAN = (
    "The model returned NaN for some samples, or for inputs near them. Unless an example was "
    "found elsewhere, those samples are undecided and do not count as robust."
)
STARVED = (
    "The limit on queries or time cut the search short. Samples that did not get the minimum "
    "search are undecided and do not count as robust."
)
INVALID_EXAMPLES = (
    "Some examples lie outside the budget, the domain or the mask by more than float noise, "
    "or hold NaN. They do not count as successes."
)
NOTHING_FOUND = (
    "No example was found for some samples. They are undecided, and do not count as robust."
)
NEAR_CHANCE = (
    "Clean accuracy is {accuracy:.1%}, near or below chance ({chance:.1%}). The preprocessing or "
    "the order of the labels is probably wrong: check the range, normalisation and channel order."
)
