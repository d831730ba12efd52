"""Ferrule on Ray: a Ray Serve application, and a Ray Data callable that scores pictures.

Importing this does not import Ray, which reads some of its settings then.
"""

from ._application import application
from ._scoring import PictureScorer, score_pictures

__all__ = ["PictureScorer", "application", "score_pictures"]
