"""From a picture's file to a row of an engine's input, as the command line does it."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

import ferrule
from ferrule.errors import InvalidArgumentError

from ._protocol import Array

RESIZES = ("crop", "stretch", "letterbox", "none")
CROP_FRACTION = 0.875  # ImageNet models are scored on the middle 224 pixels of 256
MOST_PIXELS = 100_000_000
LETTERBOX_GREY = 114
LUMA = (0.299, 0.587, 0.114)
PNG_DEPTH, PNG_GREY_ALPHA = 24, 4  # where a file has its bits for each level; the colour type that follows them
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# What Pillow raises for a damaged file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def open_upright(data: bytes, raw_mode: str | None = None) -> Image.Image:
    picture = Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
    if raw_mode:
        picture.tile = [(*tile[:3], raw_mode) for tile in picture.tile]
    return ImageOps.exif_transpose(picture)


def deep_levels(data: bytes) -> Array:
    """The red, green and blue of a 16-bit PNG. Of colours Pillow keeps one byte, so they are read once for each."""
    picture, colour_type = open_upright(data), data[PNG_DEPTH + 1]
    levels = np.atleast_3d(np.asarray(picture)).astype(np.float64)
    if colour_type == PNG_GREY_ALPHA:
        levels = np.ascontiguousarray(open_upright(data, "RGBA")).view(">u2").astype(np.float64)
    elif not picture.mode.startswith("I"):
        levels = 256 * levels + np.asarray(open_upright(data, f"{picture.mode};16L"))
    if levels.shape[2] in (2, 4):
        levels, opacity = levels[..., :-1], levels[..., -1:] / 65535
    else:
        opacity = (levels != picture.info.get("transparency", -1)).any(axis=2, keepdims=True)
    return np.broadcast_to(levels * opacity + 65535 * (1 - opacity), (*levels.shape[:2], 3))


def decode(data: bytes) -> list[Image.Image]:
    """Upright, from 0 to 255, with transparency lying on white: one RGB picture, or three planes of floats."""
    if data.startswith(b"\x89PNG") and data[PNG_DEPTH : PNG_DEPTH + 1] == b"\x10":
        return [Image.fromarray((plane / 257).astype(np.float32)) for plane in deep_levels(data).transpose(2, 0, 1)]
    picture = open_upright(data)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return [picture.convert("RGB")]


def crop(picture: Image.Image, width: int, height: int) -> Image.Image:
    wide, high = int(width / CROP_FRACTION), int(height / CROP_FRACTION)
    if wide * picture.height > high * picture.width:
        high = wide * picture.height // picture.width
    else:
        wide = high * picture.width // picture.height
    left, top = round((wide - width) / 2), round((high - height) / 2)
    if wide * high > MOST_PIXELS:
        raise ValueError("it is too long and narrow to be cropped")
    return picture.resize((wide, high), Image.Resampling.BILINEAR).crop((left, top, left + width, top + height))


def letterbox(picture: Image.Image, width: int, height: int) -> Image.Image:
    scale = min(width / picture.width, height / picture.height)
    wide, high = (max(1, round(extent * scale)) for extent in picture.size)
    boxed = Image.new(picture.mode, (width, height), (LETTERBOX_GREY,) * len(picture.getbands()))
    boxed.paste(picture.resize((wide, high), Image.Resampling.BILINEAR), ((width - wide) // 2, (height - high) // 2))
    return boxed


class PictureReader:
    """For the engine's one input, at the size that its first profile is tuned for."""

    def __init__(
        self, engine: ferrule.Engine, resize: str, mean: Sequence[float] | None, std: Sequence[float] | None, bgr: bool
    ) -> None:
        tuned = [shapes[1] for shapes in engine.profiles[0].values()]
        if len(tuned) != 1 or len(tuned[0]) != 4 or not {1, 3} & {tuned[0][1], tuned[0][3]}:
            raise InvalidArgumentError(f"pictures need one input, of rank 4 with 1 or 3 channels, unlike {engine}")
        info, self.resize, self.bgr = engine.inputs[0], resize, bgr
        if info.dtype != np.uint8 and "float" not in info.dtype.name:
            raise InvalidArgumentError(f"input '{info.name}' is {info.dtype}, and pictures need floats or uint8")
        if resize not in RESIZES:
            raise InvalidArgumentError(f"resize is '{resize}', which is not one of {', '.join(RESIZES)}")
        self.dtype, self.shape, self.channels_last = info.dtype, tuned[0][1:], tuned[0][1] not in (1, 3)
        self.height, self.width, self.channels = self.shape if self.channels_last else (*self.shape[1:], self.shape[0])
        given = [np.array(values, np.float32).ravel() for values in (mean, std) if values is not None]
        if any(len(values) not in (1, self.channels) for values in given) or (std is not None and not given[-1].all()):
            raise InvalidArgumentError(f"mean and std each need 1 or {self.channels} numbers, and std none that is 0")
        if given and self.dtype == np.uint8:
            raise InvalidArgumentError(f"mean and std do not apply to input '{info.name}', which takes uint8 pixels")
        top = 1 if any((values > 1).any() for values in given) else 255
        self.mean = top * given[0] if mean is not None else self.usual(IMAGENET_MEAN)
        self.std = top * given[-1] if std is not None else self.usual(IMAGENET_STD)

    def usual(self, rgb: Sequence[float]) -> Array:
        values = 255 * np.array(rgb[::-1] if self.bgr else rgb, np.float32)
        return values if self.channels == 3 else values.mean(keepdims=True)

    def fit(self, picture: Image.Image) -> Image.Image:
        size = self.width, self.height
        if picture.size == size:
            return picture
        if self.resize == "none":
            raise ValueError(f"its width and height are {picture.size}, and with no resizing they must be {size}")
        if self.resize == "stretch":
            return picture.resize(size, Image.Resampling.BILINEAR)
        return (crop if self.resize == "crop" else letterbox)(picture, *size)

    def read(self, data: bytes) -> Array:
        planes = decode(data)
        if len(planes) == 1:
            picture = self.fit(planes[0])
            pixels = np.asarray(picture) if self.channels == 3 else np.asarray(picture.convert("L"))[..., None]
        else:
            if self.dtype == np.uint8 and (np.stack(planes) % 1).any():
                raise ValueError("it has 16-bit levels, which an input of type uint8 cannot hold")
            pixels = np.stack([self.fit(plane) for plane in planes], axis=2)
            pixels = pixels if self.channels == 3 else (pixels @ LUMA)[..., None]
            pixels = np.rint(pixels) if self.dtype == np.uint8 else pixels
        pixels = pixels[..., ::-1] if self.bgr else pixels
        values = pixels if self.dtype == np.uint8 else (pixels - self.mean) / self.std
        return values if self.channels_last else values.transpose(2, 0, 1)
