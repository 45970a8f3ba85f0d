"""The sampler lives here, with its stages, which turn a row of logits into a token.

`sampler.py` lists the stages in their order, and `stage.py` says what a stage is. They use numpy and llguidance, and
know nothing of the scheduler or of llama.cpp.
"""
