"""An image as people have it gives the pixels that a viewer shows, or a quick refusal that names the cause."""

import io
import subprocess
import sys
import zlib

import numpy as np
import pytest
from benchmarks.pictures import png
from PIL import ExifTags, Image

from llmrun import ArgumentError
from llmrun.chat.images import files
from llmrun.chat.images.parts import ImagePart

UPRIGHT = Image.new("RGB", (64, 32), "white")
UPRIGHT.paste((200, 30, 30), (0, 0, 32, 16))
UPRIGHT.paste((30, 30, 200), (32, 16, 64, 32))


def saved(picture, format, **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def pixels_of(source):
    file = ImagePart.of_argument("images[0]", source).file
    _, width, height = file.image()
    return np.frombuffer(file.pixels(), np.uint8).reshape(height, width, 3).astype(int)


def turned(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(UPRIGHT.transpose(Image.Transpose.ROTATE_90), format, exif=exif, quality=95)


def with_hidden_black():
    pixels = np.asarray(UPRIGHT.convert("RGBA")).copy()
    pixels[(pixels == 255).all(axis=2)] = 0
    return Image.fromarray(pixels)


def png_that_claims(width, height):
    data = bytearray(png(UPRIGHT))
    data[16:24] = width.to_bytes(4) + height.to_bytes(4)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


SAME_PICTURE = {
    "a JPEG with EXIF rotation": lambda: turned("JPEG"),
    "a WebP with EXIF rotation": lambda: turned("WEBP"),
    "a Pillow image with EXIF rotation": lambda: Image.open(io.BytesIO(turned("JPEG"))),
    "a PNG with faulty EXIF data": lambda: saved(UPRIGHT, "PNG", exif=b"Exif\0\0faulty"),
    "a JPEG in CMYK": lambda: saved(UPRIGHT.convert("CMYK"), "JPEG", quality=95),
    "a progressive JPEG": lambda: saved(UPRIGHT, "JPEG", progressive=True, quality=95),
    "a phone's JPEG with a second picture": lambda: saved(UPRIGHT, "MPO", save_all=True, append_images=[UPRIGHT]),
    "a PNG with alpha": lambda: png(with_hidden_black()),
    "a PNG with a transparent palette entry": lambda: png(with_hidden_black().quantize()),
    "a WebP with alpha": lambda: saved(with_hidden_black(), "WEBP", lossless=True),
    "an animated GIF": lambda: saved(UPRIGHT, "GIF", save_all=True, append_images=[Image.new("RGB", (64, 32))]),
    "a BMP": lambda: saved(UPRIGHT, "BMP"),
    "a TIFF": lambda: saved(UPRIGHT, "TIFF"),
    "an AVIF": lambda: saved(UPRIGHT, "AVIF", quality=95),
}


@pytest.mark.parametrize("kind", SAME_PICTURE)
def test_each_kind_of_file_gives_the_upright_picture_on_white(kind):
    pixels = pixels_of(SAME_PICTURE[kind]())
    assert pixels.shape == (32, 64, 3) and np.abs(pixels - np.asarray(UPRIGHT)).mean() < 5


def test_sixteen_bits_and_half_transparency_keep_their_greys():
    assert pixels_of(png(Image.fromarray(np.full((4, 4), 0x4000, np.uint16)))).max() == 0x40
    assert pixels_of(saved(Image.new("I;16", (4, 4), 7), "PNG", transparency=7)).min() == 255
    assert np.abs(pixels_of(png(Image.new("LA", (4, 4), (100, 128)))) - 177).max() <= 1


def test_a_pillow_image_is_copied_and_has_its_files_name():
    picture = UPRIGHT.copy()
    file = ImagePart.of_argument("images[0]", picture).file
    picture.paste("black", (0, 0, 64, 32))
    assert file.image() == files.ImageFile.of("a.png", png(UPRIGHT)).image()


@pytest.mark.parametrize(
    ("size", "kept"), [((3840, 2160), (3840, 2160)), ((5000, 1), (5000, 40)), ((1, 100_000), (128, 16384))]
)
def test_a_screenshot_is_kept_whole_and_a_strip_is_stretched(size, kept):
    pixels = pixels_of(png(Image.new("RGB", size, "red")))
    assert pixels.shape == (kept[1], kept[0], 3) and (pixels == (255, 0, 0)).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an image"),
        (b"<svg></svg>", "not an image"),
        (saved(UPRIGHT, "EPS"), "not an image"),
        (png(UPRIGHT)[:80], "cut short"),
        (saved(UPRIGHT.resize((640, 320)), "JPEG")[:2000], "cut short"),
        (png_that_claims(9000, 9000), "9000 x 9000 pixels"),
        (png_that_claims(60_000, 60_000), "more than 80,000,000 pixels"),
        (png_that_claims(1, 300_000), "on a side"),
        (saved(Image.new("F", (4, 4)), "TIFF"), "32 bits"),
        (b"RIFF\0\0\0\0WAVEfmt ", "is audio"),
        (b"\0\0\0\x18ftypmp42", "is a video"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"%PDF-1.7", "is a PDF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_file_is_refused_by_its_name_and_kind(data, message, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(data)
    with pytest.raises(ArgumentError, match=rf"photo\.jpg .*{message}"):
        pixels_of(tmp_path / "photo.jpg")


def test_a_file_that_is_missing_or_too_large_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ArgumentError, match=r"none at .*gone\.png"):
        pixels_of(tmp_path / "gone.png")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    (tmp_path / "large.bmp").write_bytes(saved(UPRIGHT, "BMP"))
    with pytest.raises(ArgumentError, match=r"large\.bmp is larger than"):
        pixels_of(tmp_path / "large.bmp")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_a_phones_48_megapixels_are_scaled_down_in_little_memory(tmp_path):
    UPRIGHT.resize((8000, 6000), Image.Resampling.NEAREST).save(tmp_path / "phone.jpg")
    code = (
        "import sys; from llmrun.chat.images.parts import ImagePart;"
        "print(*ImagePart.of_argument('', sys.argv[1]).file.image()[1:]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    width, height, peak_kib = map(
        int, subprocess.check_output([sys.executable, "-c", code, tmp_path / "phone.jpg"]).split()
    )
    assert (width, height) == (3344, 2508) and peak_kib < 300 * 1024
