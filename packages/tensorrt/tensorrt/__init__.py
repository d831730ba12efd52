"""`ferrule.tensorrt`, for tools that import `tensorrt` by name."""

from ferrule.tensorrt import *  # noqa: F403
from ferrule.tensorrt import __version__ as __version__
