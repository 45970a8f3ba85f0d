"""This package takes a conversation's images from their parts to the prompt.

`parts` reads a message's part, and `files` decodes what it holds with Pillow. While the template renders, each image
is a marker in its message's text, and `markers` then cuts the prompt at those.
"""
