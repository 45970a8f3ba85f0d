"""The sampler and its stages, which turn a row of logits into a token."""
