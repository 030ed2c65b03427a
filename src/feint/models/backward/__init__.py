"""Changes to the backward pass that leave the logits as they are."""
