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
    "For some samples the scores never moved short of the boundary. Feint gave those a black-box "
    "search on labels, which can miss much. Pass a model that returns finer scores."
)
LABELS_ONLY = (
    "The model gives only labels, so this figure rests on a black-box search on those. Such a "
    "search can miss examples that scores or gradients would find."
)
NO_START = (
    "For some samples no input was found that meets the goal, at any distance, so the search had "
    "nowhere to start. They are undecided, and do not count as robust."
)
UNPROVEN = (
    "The exact search left some samples open between an example and a lower bound: it reached its "
    'limit of work, which effort="thorough" or Exact(work=...) raises, or rounding decides them, '
    "or a bound that was inferred from the rows under test."
)
CONSTANT = (
    "These columns never vary in the reference data, so they are frozen: {names}. To let them "
    "move, give feint.Columns.of more rows, or bounds."
)
FEW_ROWS = (
    "The columns' bounds and scales were inferred from just these {count} rows. Real attackers "
    "probably have more room, and a certificate holds only within those bounds. Give the threat "
    "domain=feint.Columns.of(training_data)."
)
GUESSED = (
    "These columns never vary in the rows under test, but the model may depend on them: {names}. "
    "They moved within a guessed range, so nothing is proven. Give the threat "
    "domain=feint.Columns.of(training_data)."
)
HIDDEN_SPLITS = (
    "The model may have splits beyond the range of the rows under test, which Feint cannot read, "
    "so nothing is proven. Give the threat domain=feint.Columns.of(training_data)."
)
NARROWED = (
    "The dtypes of these columns cannot hold all the categories that can exist, so attacks used "
    "only those that they can, and nothing is proven: {names}."
)
NAN = (
    "The model returned NaN for some samples, or for inputs near them. Unless an example was "
    "found elsewhere, those samples are undecided and do not count as robust."
)
OUT_OF_QUERIES = (
    "The limit on queries cut the search short. Samples that did not get the minimum search are "
    "undecided and do not count as robust."
)
OUT_OF_TIME = (
    "The time limit ran out, and cut the search short. Samples that did not get the minimum search "
    "are undecided and do not count as robust."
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
