"""The loop and the inputs of embedding and reranking models live here.

They share the inbox, the input processor and the controls with the generating loop, and use no scheduler or sampler.
"""
