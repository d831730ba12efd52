"""Recurrent networks, linear algebra, Fourier transforms and random numbers."""

from typing import Any

import numpy as np
import pytest
from harness import Ferrule, make_model
from numpy.random import Generator
from onnx import helper
from single_node import floats, ints, node_model, normal, with_reference

CELLS: list[tuple[str, dict[str, Any]]] = [
    ("RNN", {}),
    ("RNN", {"activations": ["Relu", "Softsign"]}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
    ("LSTM", {}),
    ("LSTM", {"input_forget": 1, "clip": 0.7}),
    (
        "LSTM",
        {
            "activations": ["HardSigmoid", "LeakyRelu", "Tanh", "Sigmoid", "ScaledTanh", "Elu"],
            "activation_alpha": [0.3, 0.1, 1.5, 0.8],
            "activation_beta": [0.4, 0.6],
        },
    ),
]


@pytest.mark.parametrize(("cell", "attributes"), CELLS)
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize("ragged", [False, True])
def test_recurrent(
    ferrule: Ferrule, rng: Generator, cell: str, attributes: dict[str, Any], direction: str, ragged: bool
) -> None:
    ways, width = 2 if direction == "bidirectional" else 1, 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[cell]
    if "activations" in attributes:
        attributes = {
            **attributes,
            "activations": attributes["activations"][: len(attributes["activations"]) * ways // 2],
        }
    constants = {
        "w": normal(rng, ways, width, 3) / 2,
        "r": normal(rng, ways, width, 5) / 2,
        "b": normal(rng, ways, 2 * width),
    }
    inputs, outputs = f"x,w,r,b,{'lengths' if ragged else ''},h", "y,last"
    if cell == "LSTM":
        constants["p"] = normal(rng, ways, 15)
        inputs, outputs = inputs + ",h,p", outputs + ",cell"
    feeds: list[dict[str, Any]] = [
        {"x": normal(rng, t, n, 3), "h": normal(rng, ways, n, 5)} for t, n in [(6, 3), (1, 1), (9, 2)]
    ]
    for feed in feeds if ragged else []:
        feed["lengths"] = rng.integers(1, len(feed["x"]) + 1, feed["x"].shape[1], dtype=np.int32)
    shapes: dict[str, list[int | str]] = {"x": ["t", "n", 3], "h": [ways, "n", 5], "lengths": ["n"]}
    model = node_model(
        cell,
        inputs,
        feeds[0],
        constants,
        outputs=outputs,
        shapes=shapes,
        hidden_size=5,
        direction=direction,
        **attributes,
    )
    ferrule.compare(model, *feeds)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(3, 1, 4, 5), (2, 5, 6)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,kjj->ki", [(3, 3, 4), (2, 4, 4)]),
        ("aB,c", [(2, 3), (4,)]),
        ("abc,cbd,d->", [(2, 3, 4), (4, 3, 5), (5,)]),
        ("ij,ij,ij->i", [(2, 3), (2, 1), (2, 3)]),
        (",i...->...i", [(), (2, 3, 4)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(ferrule: Ferrule, rng: Generator, equation: str, shapes: list[tuple[int, ...]]) -> None:
    feed = {f"x{i}": normal(rng, *shape) for i, shape in enumerate(shapes)}
    ferrule.expect(
        node_model("Einsum", ",".join(feed), feed, equation=equation), (feed, [np.einsum(equation, *feed.values())])
    )


@pytest.mark.parametrize("equation", ["ij,jk,kl", "ijk,jk", "ij,jk->ii", "ij,jk->z", "i1,jk", "ij"])
def test_einsum_refuses_a_bad_equation(ferrule: Ferrule, rng: Generator, equation: str) -> None:
    feed = {"a": normal(rng, 2, 2), "b": normal(rng, 2, 2)}
    assert "equation" in ferrule.refusal(node_model("Einsum", "a,b", feed, equation=equation))


def test_determinants(ferrule: Ferrule, rng: Generator) -> None:
    awkward = floats([[[0, 1, 0], [0, 0, 1], [1, 0, 0]], [[0, 1, 2], [0, 3, 4], [0, 5, 6]]])
    feeds = [{"x": x} for x in (awkward, normal(rng, 2, 9, 9), normal(rng, 2, 1, 1))]
    model = node_model("Det", "x", feeds[0], shapes={"x": [2, "n", "n"]})
    ferrule.expect(model, *((feed, [np.linalg.det(feed["x"])]) for feed in feeds))


@pytest.mark.parametrize("length", [1, 67, 400, 16384])
def test_fourier_transforms(ferrule: Ferrule, rng: Generator, length: int) -> None:
    feed, constants = {"x": normal(rng, 2, 300, 2)}, {"n": ints(length)}
    signal = feed["x"].astype(np.float64) @ [1, 1j]
    for attributes, exact in [({}, np.fft.fft(signal, length)), ({"inverse": 1}, np.fft.ifft(signal, length))]:
        options: dict[str, Any] = attributes
        ferrule.expect(
            node_model("DFT", "x,n", feed, constants, **options),
            (feed, [floats(np.stack([exact.real, exact.imag], -1))]),
        )
    model = node_model("DFT", "x,n", feed, constants, inverse=1, onesided=1)
    ferrule.expect(model, (feed, [floats(np.fft.irfft(signal, length)[..., None])]))


def test_short_time_transform_of_any_length(ferrule: Ferrule, rng: Generator) -> None:
    feeds = [{"x": normal(rng, 2, samples, 1)} for samples in (1000, 400, 1601)]
    constants = {"hop": ints(160), "window": floats(np.hanning(400))}
    model = node_model("STFT", "x,hop,window", feeds[0], constants, shapes={"x": [2, "t", 1]})
    ferrule.expect(model, *(with_reference(model, feed) for feed in feeds))


def test_random_numbers_follow_their_distributions(ferrule: Ferrule) -> None:
    count, chances = 100_000, floats([0.1, 0, 0.6, 0.3])
    nodes = [
        helper.make_node("RandomUniform", [], ["u"], shape=[count], low=2.0, high=6.0),
        helper.make_node("RandomNormalLike", ["u"], ["n"], mean=1.0, scale=3.0),
        helper.make_node("Log", ["p"], ["logits"]),
        helper.make_node("Multinomial", ["logits"], ["m"], sample_size=count),
    ]
    uniform, gaussian, classes = ferrule.run(make_model(nodes, {}, ["u", "n", "m"], {"p": chances[None]}), {})
    assert uniform.min() >= 2 and uniform.max() <= 6
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [2.4, 4, 5.6], atol=0.04)
    np.testing.assert_allclose(np.quantile(gaussian, [0.02275, 0.5, 0.84134]), [-5, 1, 4], atol=0.13)
    assert abs(np.corrcoef(uniform, gaussian)[0, 1]) < 0.02
    assert classes.dtype == np.int32 and 1 not in classes
    np.testing.assert_allclose(np.bincount(classes[0]) / count, chances, atol=0.01)


def test_random_numbers_depend_on_the_seed_alone(ferrule: Ferrule) -> None:
    seeds = {"a": 1.0, "b": 1.0, "c": 2.0, "d": None, "e": None}
    nodes = [helper.make_node("RandomNormal", [], [name], shape=[64], seed=seed) for name, seed in seeds.items()]
    model = make_model(nodes, {}, list(seeds))
    first, again = ferrule.run(model, {}), ferrule.run(model, {})
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(first[0], first[1])
    assert len({draws.tobytes() for draws in first}) == 4
