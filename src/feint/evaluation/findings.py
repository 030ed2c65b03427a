"""What Feint tells users that it saw and did. Blocks repeat these, so they hold no counts."""

from feint.core.findings import Finding

PROBABILITIES = Finding(
    "probabilities",
    "The model returns probabilities, whose gradients vanish as it grows confident. "
    "Feint attacked {source} instead.",
)
SATURATED = Finding(
    "saturated_logits",
    "The logits are so large that softmax saturates, and cross-entropy has no gradient. "
    "Feint attacked the margin between logits, which ignores their scale and shift.",
)
RANDOM = Finding(
    "random_model",
    "The model is random: the same input gives different outputs. Each verdict and both "
    "accuracies come from 100 fresh draws per sample.",
)
AVERAGED = Finding(
    "averaged_gradients", "Feint averaged each gradient over {draws} draws of the random model."
)
NO_GRADIENT = Finding(
    "no_gradient",
    "The model gives no usable gradient{reason}, so this figure rests on a black-box search on "
    "its scores. Such a search can miss examples that a gradient would find.",
)
SOME_WITHOUT_GRADIENT = Finding(
    "some_without_gradient",
    "Gradients are masked for some samples: they are zero or NaN there. "
    "Feint gave those samples a black-box search on scores.",
)
MISLEADING = Finding(
    "misleading_gradients",
    "Gradients are partly masked: a search that uses none got further than they did. "
    "Feint went on with a black-box search on scores.",
)
USELESS_FOR_METHOD = Finding(
    "method_without_gradient",
    "{method} got no usable gradient for some samples: it is zero or NaN, so gradients may be "
    "masked. Those samples are undecided. feint.evaluate finds another route by itself.",
)
FLAT = Finding(
    "flat_scores",
    "For some samples the scores never moved short of the boundary. Feint gave those a black-box "
    "search on labels, which can miss much. Pass a model that returns finer scores.",
)
LABELS_ONLY = Finding(
    "labels_only",
    "The model gives only labels, so this figure rests on a black-box search on those. Such a "
    "search can miss examples that scores or gradients would find.",
)
NAN = Finding(
    "nan_outputs",
    "The model returned NaN for some samples, or for inputs near them. Unless an example was "
    "found elsewhere, those samples are undecided and do not count as robust.",
)
OUT_OF_QUERIES = Finding(
    "out_of_queries",
    "The limit on queries cut the search short. Samples that did not get the minimum search are "
    "undecided and do not count as robust.",
)
OUT_OF_TIME = Finding(
    "out_of_time",
    "The time limit ran out, and cut the search short. Samples that did not get the minimum search "
    "are undecided and do not count as robust.",
)
INVALID_EXAMPLES = Finding(
    "invalid_examples",
    "Some examples lie outside the budget, the domain or the mask by more than float noise, "
    "or hold NaN. They do not count as successes.",
)
NOTHING_FOUND = Finding(
    "nothing_found",
    "No example was found for some samples. They are undecided, and do not count as robust.",
)
NEAR_CHANCE = Finding(
    "near_chance",
    "Clean accuracy is {accuracy:.1%}, near or below chance ({chance:.1%}). The preprocessing or "
    "the order of the labels is probably wrong: check the range, normalisation and channel order.",
)
