"""Writes GGUFs that have only the keys and the tensor names by which a kind of file is told."""

import gguf
import numpy as np


def write(path, architecture, tensors=("blk.0.attn_norm.weight",), metadata=None):
    """Returns the path. `tensors` is a list of names, or gives each name's number of rows."""
    writer = gguf.GGUFWriter(path, architecture)
    add = {str: writer.add_string, int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (metadata or {}).items():
        add[type(value)](key, value)
    for name, rows in (tensors if isinstance(tensors, dict) else dict.fromkeys(tensors, 2)).items():
        writer.add_tensor(name, np.zeros((rows, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
