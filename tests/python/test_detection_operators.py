"""Non-maximum suppression. The plugin operators are held against a direct statement of what they compute."""

from typing import Any

import numpy as np
import pytest
from harness import Array, Ferrule
from numpy.random import Generator
from single_node import floats, ints, node_model, normal


def corner_boxes(rng: Generator, *shape: int) -> Array:
    low = rng.uniform(-0.1, 0.7, (*shape, 2))
    return floats(np.concatenate([low, low + rng.uniform(0.2, 0.5, (*shape, 2))], axis=-1))


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limit", [0, 3, 2**63 - 1])
def test_non_max_suppression(ferrule: Ferrule, rng: Generator, centred: int, limit: int) -> None:
    feeds = [{"boxes": corner_boxes(rng, 2, n), "scores": normal(rng, 2, 3, n)} for n in (50, 1, 7)]
    constants = {"limit": ints([limit]), "iou": floats([0.3]), "least": floats([-0.2])}
    shapes: dict[str, list[int | str]] = {"boxes": [2, "n", 4], "scores": [2, 3, "n"]}
    model = node_model(
        "NonMaxSuppression",
        "boxes,scores,limit,iou,least",
        feeds[0],
        constants,
        shapes=shapes,
        center_point_box=centred,
    )
    ferrule.compare(model, *feeds)


def overlap(a: Array, b: Array, edge: float) -> float:
    common = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + edge, 0))
    return float(common / (np.prod(a[2:] - a[:2] + edge) + np.prod(b[2:] - b[:2] + edge) - common))


def detections(
    boxes: Array, scores: Array, limit: int, absent: int, agnostic: bool = False, edge: float = 0
) -> list[Array]:
    """Greedy suppression at an overlap of 0.4 among the positive scores [B, N, C]; boxes are [B, N, 1 or C, 4]."""
    batch = len(scores)
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    counts, best_boxes = np.zeros((batch, 1), np.int32), np.zeros((batch, limit, 4), np.float32)
    best_scores, classes = np.zeros((batch, limit), np.float32), np.full((batch, limit), absent, np.int32)
    for image in range(batch):
        for flat in np.argsort(-scores[image], axis=None, kind="stable"):
            place, count = (image, *np.unravel_index(flat, scores.shape[1:])), counts[image, 0]
            rivals = [best_boxes[image, i] for i in range(count) if agnostic or classes[image, i] == place[2]]
            if scores[place] > 0 and count < limit and all(overlap(boxes[place], box, edge) <= 0.4 for box in rivals):
                best_boxes[image, count], best_scores[image, count] = boxes[place], scores[place]
                classes[image, count] = place[2]
                counts[image] += 1
    return [counts, best_boxes, best_scores, classes]


@pytest.mark.parametrize(("limit", "box_classes", "agnostic"), [(10, 1, 0), (200, 1, 0), (30, 3, 0), (30, 1, 1)])
def test_efficient_nms(ferrule: Ferrule, rng: Generator, limit: int, box_classes: int, agnostic: int) -> None:
    boxes, scores = corner_boxes(rng, 2, 40, box_classes), floats(rng.random((2, 40, 3)))
    feed = {"boxes": boxes if box_classes > 1 else boxes[:, :, 0], "scores": scores}
    attributes: dict[str, Any] = {
        "score_threshold": 0.3,
        "iou_threshold": 0.4,
        "max_output_boxes": limit,
        "background_class": 1,
    }
    model = node_model(
        "EfficientNMS_TRT",
        "boxes,scores",
        feed,
        outputs="n,b,s,c",
        domain="TRT",
        plugin_version="1",
        class_agnostic=agnostic,
        **attributes,
    )
    eligible = scores * (scores >= 0.3) * floats([1, 0, 1])
    ferrule.expect(model, (feed, detections(boxes, eligible, limit, 0, bool(agnostic))))


def test_efficient_nms_decodes_logits_and_anchors(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"offsets": 0.2 * normal(rng, 2, 30, 4), "logits": normal(rng, 2, 30, 2)}
    anchors = floats(rng.uniform(0.3, 0.7, (1, 30, 4)))
    attributes: dict[str, Any] = {
        "score_threshold": 0.5,
        "iou_threshold": 0.4,
        "max_output_boxes": 12,
        "score_activation": 1,
    }
    model = node_model(
        "EfficientNMS_TRT",
        "offsets,logits,anchors",
        feed,
        {"anchors": anchors},
        outputs="n,b,s,c",
        domain="TRT",
        box_coding=1,
        **attributes,
    )
    centres = feed["offsets"][..., :2] * anchors[..., 2:] + anchors[..., :2]
    halves = np.exp(feed["offsets"][..., 2:]) * anchors[..., 2:] / 2
    boxes = np.concatenate([centres - halves, centres + halves], axis=-1)[:, :, None]
    ferrule.expect(model, (feed, detections(boxes, (feed["logits"] >= 0) / (1 + np.exp(-feed["logits"])), 12, 0)))


@pytest.mark.parametrize(
    ("name", "normalised"), [("BatchedNMS_TRT", 1), ("BatchedNMSDynamic_TRT", 1), ("BatchedNMSDynamic_TRT", 0)]
)
def test_batched_nms(ferrule: Ferrule, rng: Generator, name: str, normalised: int) -> None:
    boxes, scores = corner_boxes(rng, 2, 40, 1) * (1 if normalised else 10), floats(rng.random((2, 40, 3)))
    feed = {"boxes": boxes, "scores": scores}
    attributes: dict[str, Any] = {
        "shareLocation": 1,
        "backgroundLabelId": 0,
        "numClasses": 3,
        "topK": 15,
        "keepTopK": 20,
    }
    attributes |= {"scoreThreshold": 0.2, "iouThreshold": 0.4, "isNormalized": normalised, "clipBoxes": normalised}
    model = node_model(name, "boxes,scores", feed, outputs="n,b,s,c", domain="TRT", **attributes)
    eligible = scores * (scores > 0.2) * (scores >= np.sort(scores, axis=1)[:, -15:-14]) * floats([0, 1, 1])
    counts, kept, best, classes = detections(boxes, eligible, 20, -1, edge=1 - normalised)
    counts = counts if "Dynamic" in name else counts[:, 0]
    ferrule.expect(model, (feed, [counts, kept.clip(0, 1) if normalised else kept, best, floats(classes)]))
