"""Compares greedy replies. The shape of a batch changes logits slightly, so they may part, but only at a near tie."""

GREEDY = {"temperature": 0, "top_logprobs": 5}


def assert_same(reply, reference, tolerance=0.35):
    """Both were made with GREEDY. The default tolerance is for Q8_0, whose kernels round activations to 8 bits."""
    assert reference.logprobs
    for ours, theirs in zip(reply.logprobs, reference.logprobs, strict=False):
        assert abs(ours.logprob - theirs.logprob) < tolerance
        if ours.id != theirs.id:
            assert theirs.logprob - {each.id: each.logprob for each in theirs.top}[ours.id] < tolerance
            return
    assert reply.tokens == reference.tokens
