"""Non-maximum suppression. The plugin operators are held against a direct statement of what they compute."""

from functools import partial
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


def overlap(a: Array, b: Array, edge: float = 0, shared_edge: float = 0) -> float:
    """Caffe counts the far edges of what boxes share, and then has those that lie apart share one pixel."""
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    common = np.prod(sides + shared_edge) if sides.min() >= 0 else shared_edge
    return float(common / (np.prod(a[2:] - a[:2] + edge) + np.prod(b[2:] - b[:2] + edge) - common))


def rotated_overlap(first: Array, second: Array) -> float:
    """As TensorRT-YOLO's plugin weighs the terms of ProbIoU."""
    covariances = []
    for *corners, angle in (first, second):
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        covariances.append(turn @ np.diag(np.square([corners[3] - corners[1], corners[2] - corners[0]]) / 12) @ turn.T)
    (a, c), (_, b) = both = sum(covariances)
    y, x = (first[:2] + first[2:4] - second[:2] - second[2:4]) / 2
    spread = np.log(np.linalg.det(both) / (4 * np.prod(np.linalg.det(covariances))))
    distance = ((a * y * y + b * x * x + c * x * y) / 4 + spread / 2) / np.linalg.det(both)
    return float(1 - np.sqrt(1 - np.exp(-np.clip(distance, 1e-7, 100))))


def detections(boxes: Array, scores: Array, limit: int, absent: int, agnostic=False, measure=overlap) -> list[Array]:
    """Greedy suppression at an overlap of 0.4 among the positive scores [B, N, C]; boxes are [B, N, 1 or C, F].

    Gives the counts, boxes, scores, classes and the boxes' positions.
    """
    batch, fields = len(scores), boxes.shape[-1]
    boxes = np.broadcast_to(boxes, (*scores.shape, fields))
    counts, best_boxes = np.zeros((batch, 1), np.int32), np.zeros((batch, limit, fields), np.float32)
    best_scores, (classes, places) = np.zeros((batch, limit), np.float32), np.full((2, batch, limit), absent, np.int32)
    for image in range(batch):
        for flat in np.argsort(-scores[image], axis=None, kind="stable"):
            place, count = (image, *np.unravel_index(flat, scores.shape[1:])), counts[image, 0]
            rivals = [best_boxes[image, i] for i in range(count) if agnostic or classes[image, i] == place[2]]
            if scores[place] > 0 and count < limit and all(measure(boxes[place], box) <= 0.4 for box in rivals):
                best_boxes[image, count], best_scores[image, count] = boxes[place], scores[place]
                places[image, count], classes[image, count] = place[1:]
                counts[image] += 1
    return [counts, best_boxes, best_scores, classes, places]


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
    ferrule.expect(model, (feed, detections(boxes, eligible, limit, 0, bool(agnostic))[:4]))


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
    ferrule.expect(model, (feed, detections(boxes, (feed["logits"] >= 0) / (1 + np.exp(-feed["logits"])), 12, 0)[:4]))


def test_efficient_nms_suppresses_at_the_threshold_and_ranks_logits(ferrule: Ferrule) -> None:
    feed = {"boxes": floats([[[0, 0, 10, 10], [0, 0, 10, 20]]]), "logits": floats([[[30], [40]]])}
    fields = {"iou_threshold": 0.5, "max_output_boxes": [2], "score_activation": 1}
    model = node_model("EfficientNMS_TRT", "boxes,logits", feed, outputs="n,b,s,c", domain="TRT", **fields)
    count, boxes, scores, _ = ferrule.run(model, feed)
    assert (count.item(), boxes.tolist(), scores.tolist()) == (1, [[[0, 0, 10, 20], [0, 0, 0, 0]]], [[1, 0]])


def test_efficient_nms_with_indices(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"boxes": corner_boxes(rng, 2, 40), "scores": floats(rng.random((2, 40, 3)))}
    fields = {"score_threshold": 0.8, "iou_threshold": 0.4, "max_output_boxes": 30}
    model = node_model("EfficientIdxNMS_TRT", "boxes,scores", feed, outputs="n,b,s,c,i", domain="TRT", **fields)
    ferrule.expect(
        model, (feed, detections(feed["boxes"][:, :, None], feed["scores"] * (feed["scores"] >= 0.8), 30, 0))
    )


def test_rotated_nms(ferrule: Ferrule, gpu: Ferrule, rng: Generator) -> None:
    centres, sides, angles = (
        rng.uniform(0, 60, (2, 40, 2)),
        rng.uniform(5, 40, (2, 40, 2)),
        rng.uniform(-2, 2, (2, 40, 1)),
    )
    feed = {"boxes": floats(np.concatenate([centres, sides, angles], -1)), "scores": floats(rng.random((2, 40, 2)))}
    fields = {"score_threshold": 0.0, "iou_threshold": 0.4, "max_output_boxes": 80, "box_coding": 1}
    model = node_model("EfficientRotatedNMS_TRT", "boxes,scores", feed, outputs="n,b,s,c", domain="TRT", **fields)
    corners = np.concatenate([centres - sides / 2, centres + sides / 2, angles], -1)[:, :, None]
    expected = detections(corners, feed["scores"], 80, 0, measure=rotated_overlap)[:4]
    assert 10 < expected[0].min() <= expected[0].max() < 70
    for device in (ferrule, gpu):
        device.expect(model, (feed, expected))


def within_top(scores: Array, count: int) -> Array:
    return scores * (scores > 0.2) * (scores >= np.sort(scores, axis=1)[:, -count:][:, :1]) * floats([0, 1, 1])


@pytest.mark.parametrize(
    ("name", "normalised", "caffe", "scale"),
    [
        ("BatchedNMS_TRT", 1, 1, 1),
        ("BatchedNMSDynamic_TRT", 0, 1, 10),
        ("BatchedNMSDynamic_TRT", 0, 1, 1),
        ("BatchedNMSDynamic_TRT", 0, 0, 20),
    ],
)
def test_batched_nms(ferrule: Ferrule, rng: Generator, name: str, normalised: int, caffe: int, scale: int) -> None:
    feed = {"boxes": corner_boxes(rng, 2, 40, 1) * scale, "scores": floats(rng.random((2, 40, 3)))}
    fields = {"shareLocation": 1, "backgroundLabelId": 0, "numClasses": 3, "topK": 15, "keepTopK": 30}
    fields |= {"scoreThreshold": 0.2, "iouThreshold": 0.4, "isNormalized": normalised, "clipBoxes": normalised}
    model = node_model(name, "boxes,scores", feed, outputs="n,b,s,c", domain="TRT", caffeSemantics=caffe, **fields)
    measure = partial(overlap, edge=1 - normalised, shared_edge=caffe * (1 - normalised))
    counts, kept, best, classes, _ = detections(feed["boxes"], within_top(feed["scores"], 15), 30, -1, measure=measure)
    counts = counts if "Dynamic" in name else counts[:, 0]
    ferrule.expect(model, (feed, [counts, kept.clip(0, 1) if normalised else kept, best, floats(classes)]))


@pytest.mark.parametrize(("box_classes", "top"), [(1, 15), (3, -1)])
def test_mmdeploys_nms(ferrule: Ferrule, rng: Generator, box_classes: int, top: int) -> None:
    feed = {"boxes": corner_boxes(rng, 2, 40, box_classes) * 5, "scores": floats(rng.random((2, 40, 3)))}
    fields = {"num_classes": 3, "background_label_id": 0, "iou_threshold": 0.4, "score_threshold": 0.2, "topk": top}
    fields |= {"keep_topk": 50, "is_normalized": 0, "clip_boxes": 0, "return_index": 1}
    model = node_model("TRTBatchedNMS", "boxes,scores", feed, outputs="d,l,i", domain="mmdeploy", **fields)
    _, boxes, scores, classes, places = detections(feed["boxes"], within_top(feed["scores"], top % 41), 50, -1)
    places += 40 * np.maximum(classes, 0) * (box_classes > 1)
    ferrule.expect(model, (feed, [np.concatenate([boxes, scores[..., None]], -1), classes, places]))
