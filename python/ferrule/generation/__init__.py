"""Text from a language model's folder, as Optimum or onnxruntime-genai writes it.

It needs the packages tokenizers, jinja2 and onnx: pip install 'ferrule[generate]'.
"""

from ._generator import Generator, generate
from ._sampler import Sampling

__all__ = ["Generator", "Sampling", "generate"]
