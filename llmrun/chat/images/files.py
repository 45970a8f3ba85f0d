"""Decodes an image's file into upright RGB pixels, within limits on its bytes and pixels.

A client sends every image of a conversation again with each turn, so a file that has been seen is only hashed.
"""

import contextlib
import functools
import hashlib
import io
import math
import re
import threading
from dataclasses import dataclass, field

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps

from llmrun.config.units import MIB, size
from llmrun.errors import ArgumentError
from llmrun.system.ram import return_freed_memory
from llmrun.types.images import Image

MAX_FILE_BYTES = 128 * MIB
MAX_PIXELS = 52_000_000
MAX_JPEG_PIXELS = 80_000_000  # it is decoded at a fraction of its size
MAX_SIDE = 2**18

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow has others, for which it runs programs
_SAVE_AS = "Save it as JPEG, PNG or WebP."
_OTHER_MEDIA = {
    rb"....ftyp(hei[cxms]|mif1)": f"is a HEIC image, which llmrun can't decode. {_SAVE_AS}",
    rb"RIFF....WAVE|ID3|fLaC|OggS|\xff[\xf2\xf3\xfb]|....ftypM4A": "is audio, which llmrun doesn't take. Send text.",
    rb"....ftyp(?!avi)|\x1aE\xdf\xa3|RIFF....AVI ": "is a video, which llmrun doesn't take. Send frames as images.",
    rb"%PDF": "is a PDF, which llmrun doesn't take. Send its pages as images.",
}
# A larger image is scaled down to this, which holds a 4K screenshot and twice what Qwen's encoder takes.
_KEPT_PIXELS = 2**23
_KEPT_SIDE = 2**14
_MOST_ASPECT = 128  # a thinner strip is stretched, since libmtmd aborts where it would scale a side to nothing
_SEEN_FILES = 4096
_DECODED_IMAGES = 2  # that are kept, since the engine asks for a new image's pixels just after they were checked

# A large image takes hundreds of megabytes and a second or two, for which small ones needn't wait.
_decoding_large = threading.Lock()
_decoding_small = threading.Lock()
_seen: dict[bytes, Image] = {}  # by the file's hash


@dataclass(frozen=True)
class ImageFile:
    """The bytes of a file that may be an image. Its methods raise ArgumentError if it is not, and name it then."""

    name: str = field(compare=False)
    data: bytes = field(compare=False, repr=False)
    sha256: bytes

    @classmethod
    def of(cls, name: str, data: bytes) -> "ImageFile":
        if len(data) > MAX_FILE_BYTES:
            raise ArgumentError(f"{name} is larger than {size(MAX_FILE_BYTES)}. Scale it down.")
        return cls(name, data, hashlib.sha256(data).digest())

    def header_pixels(self) -> int:
        """Returns how many pixels the file says that it has. It decodes none."""
        width, height = _opened(self).size
        return width * height

    def media_type(self) -> str:
        return _opened(self).get_format_mimetype() or "image/png"

    def image(self) -> Image:
        """Returns the name of its content, once all of it has been found sound."""
        image = _seen.get(self.sha256)
        if not image:
            image, _ = self._decode()
            if len(_seen) >= _SEEN_FILES:
                _seen.clear()
            _seen[self.sha256] = image
        return image

    def pixels(self) -> bytes:
        _, pixels = self._decode()
        return pixels

    def _decode(self) -> tuple[Image, bytes]:
        with _decoding_large if self.header_pixels() > _KEPT_PIXELS else _decoding_small:
            try:
                return _decoded(self)
            finally:
                return_freed_memory()  # or each of a server's threads would keep its peak


def file_of_picture(name: str, picture: PIL.Image.Image) -> ImageFile:
    """Returns a copy of a Pillow image as it is now, which its owner may go on to change or close."""
    _check_size(name, picture)
    file = io.BytesIO()
    try:
        _plain(picture.copy()).save(file, "BMP")
    except Exception as error:
        raise ArgumentError(f"{name} can't be read ({error!r}). Give one that is still open, or in RGB.") from None
    return ImageFile.of(name, file.getvalue())


def _opened(file: ImageFile) -> PIL.ImageFile.ImageFile:
    for signature, refusal in _OTHER_MEDIA.items():
        if re.match(signature, file.data, re.DOTALL):
            raise ArgumentError(f"{file.name} {refusal}")
    try:
        picture = PIL.Image.open(io.BytesIO(file.data), formats=_FORMATS)
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ArgumentError(f"{file.name} has more than {MAX_JPEG_PIXELS:,} pixels. Scale it down.") from None
    except Exception:  # Pillow has many kinds of error for a damaged header
        raise ArgumentError(
            f"{file.name} is not an image of a kind that llmrun reads, or is damaged. {_SAVE_AS}"
        ) from None
    _check_size(file.name, picture)
    return picture


def _check_size(name: str, picture: PIL.Image.Image) -> None:
    width, height = picture.size
    most = MAX_JPEG_PIXELS if picture.format in ("JPEG", "MPO") else MAX_PIXELS
    if not 0 < width * height <= most or max(width, height) > MAX_SIDE:
        limits = f"{most:,} in all and {MAX_SIDE:,} on a side"
        raise ArgumentError(f"{name} has {width} x {height} pixels, and the limits are {limits}. Resize it.")
    if picture.mode in ("I", "F"):
        raise ArgumentError(f"{name} has samples of 32 bits, whose range is unknown. Save it with 8 or 16.")


@functools.lru_cache(_DECODED_IMAGES)
def _decoded(file: ImageFile) -> tuple[Image, bytes]:
    with _opened(file) as picture:
        try:
            picture.draft(None, _kept_size(picture))  # a JPEG can be decoded at a fraction of its size
            plain = _plain(picture)
            pixels = plain.tobytes()
        except MemoryError:
            raise ArgumentError(f"There is not enough memory to decode {file.name}. Scale it down.") from None
        except Exception as error:
            raise ArgumentError(f"{file.name} is damaged or cut short: {error}. Save it again.") from None
    digest = hashlib.sha256(pixels).hexdigest()
    return Image(digest, *plain.size), pixels


def _plain(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Returns a picture's first frame as a viewer shows it on white, in RGB. It may change the picture."""
    picture.load()
    with contextlib.suppress(Exception):  # faulty EXIF data spoils no pixel
        PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16"):  # Pillow would clip its values to 255
        values = np.asarray(picture)
        greys = (values >> 8).astype(np.uint8)
        greys[values == picture.info.get("transparency", -1)] = 255
        picture = PIL.Image.fromarray(greys)
    mode = "RGBa" if picture.has_transparency_data else "RGB"  # colours that are multiplied by alpha scale rightly
    if mode == "RGBa" and picture.mode != "RGBA":
        picture = picture.convert("RGBA")
    if picture.mode != mode:
        picture = picture.convert(mode)
    if (kept := _kept_size(picture)) != picture.size:
        picture = picture.resize(kept, PIL.Image.Resampling.BICUBIC, reducing_gap=2)
    if mode == "RGB":
        return picture
    white = PIL.Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white


def _kept_size(picture: PIL.Image.Image) -> tuple[int, int]:
    width, height = picture.size
    scale = min(1, math.sqrt(_KEPT_PIXELS / (width * height)), _KEPT_SIDE / max(width, height))
    least = math.ceil(max(width, height) * scale / _MOST_ASPECT)
    return max(least, int(width * scale)), max(least, int(height * scale))
