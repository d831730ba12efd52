"""Models as people download or export them, each with real inputs of two sizes."""

from collections.abc import Callable
from pathlib import Path

from . import speech, vision
from .case import Case

__all__ = ["CASES", "Case"]

# Each takes a folder that it may keep files in.
CASES: dict[str, Callable[[Path], Case]] = {
    "silero_repository": speech.silero_repository,
    "silero_package": speech.silero_package,
    "piper": speech.piper,
    "kokoro": speech.kokoro,
    "kokoro_cut": speech.kokoro_cut,
    "kokoro_quantised": speech.kokoro_quantised,
    "kokoro_quantised_cut": speech.kokoro_quantised_cut,
    "wav2vec2": speech.wav2vec2,
    "mask_rcnn": vision.mask_rcnn,
    "retinanet": vision.retinanet,
    "sam_decoder": vision.sam_decoder,
    "rapidocr_detector": vision.rapidocr_detector,
    "rapidocr_classifier": vision.rapidocr_classifier,
    "rapidocr_recogniser": vision.rapidocr_recogniser,
}
