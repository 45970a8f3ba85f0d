"""This package takes a prompt's images through the decode loop.

`inputs` turns a prompt into tokens and `prompt_images`, from the images' sizes alone. When a running request needs
cells that no cache has, `encoder` asks the parent for that image's pixels, and puts its rows into `encoder_cache`, from
where the request's spans take them. `projector_loader` loads the projector at the first image.
"""
