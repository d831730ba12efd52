"""What a Ray replica or worker does to requests and pictures. None of it needs Ray."""

import json
from typing import Any

import numpy as np
import onnx
import pytest
from cli_models import deep_png
from harness import Ferrule
from PIL import Image
from serving_models import RUNNING_SUM, SOFTMAX, TEXT, parse, pixels_of, sentence, sentence_answers

pytestmark = pytest.mark.slow  # Python cannot load a library that was built with sanitizers.


def build(model: onnx.ModelProto, **shapes: Any) -> Any:
    import ferrule

    return ferrule.build(model, shapes=shapes, device="cpu", cache="off")


def run(engine: Any, feeds: list[Any], **padding: float) -> tuple[list[Any], list[int]]:
    """The results, and how many requests each run served."""
    from ferrule_ray._batching import Batcher

    sizes = list[int]()
    batcher = Batcher(engine, padding, sizes.append)
    return batcher.run([batcher.admit(feed) for feed in feeds]), sizes


@pytest.fixture(scope="module")
def text() -> Any:
    extents = [(1, 2), (8, 8), (8, 16)]
    return build(TEXT, ids=extents, mask=extents)


def assert_right(feeds: list[Any], results: list[Any]) -> None:
    for feed, result in zip(feeds, results, strict=True):
        for actual, expected in zip(result.values(), sentence_answers(feed), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def ones(rows: int, length: int) -> dict[str, Any]:
    return {"ids": np.arange(rows * length).reshape(rows, length), "mask": np.ones((rows, length), np.int64)}


def test_only_equal_lengths_share_a_run(text: Any) -> None:
    feeds = [ones(1, 4), ones(2, 5), ones(3, 4), ones(1, 5), ones(1, 6), ones(5, 4)]
    results, sizes = run(text, feeds)
    assert_right(feeds, results)
    assert sorted(sizes) == [1, 1, 2, 2]


def test_declared_padding_joins_any_lengths_and_is_cut_off_again(text: Any) -> None:
    feeds = [sentence(seed) for seed in range(20)]
    results, sizes = run(text, feeds, ids=7, mask=0)
    assert_right(feeds, results)
    assert len(sizes) <= 6


def test_declared_padding_lengthens_a_request_that_is_too_short(text: Any) -> None:
    feed = {"ids": np.array([[3]]), "mask": np.array([[1]])}
    (result,), _ = run(text, [feed], ids=7, mask=0)
    assert (result["squares"].tolist(), result["total"].tolist()) == ([[9, 49]], [9])


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        (ones(9, 4), "9x4"),
        (ones(0, 4), "0x4"),
        (ones(1, 17), "1x17"),
        ({"ids": ones(1, 4)["ids"], "mask": ones(1, 5)["mask"]}, "mask"),
        ({"ids": ones(2, 4)["ids"], "mask": ones(1, 4)["mask"]}, "mask"),
    ],
)
def test_shapes_are_refused_before_padding_can_hide_them(text: Any, feed: Any, cause: str) -> None:
    with pytest.raises(ValueError, match=cause):
        run(text, [ones(1, 16), feed], ids=0, mask=0)


def test_rows_that_affect_each_other_run_alone() -> None:
    x = np.ones((2, 2), np.float32)
    results, sizes = run(build(RUNNING_SUM, x=[(1, 2), (4, 2), (8, 2)]), [{"x": x}] * 3)
    assert sizes == [1, 1, 1] and all(result["y"].tolist() == [[1, 1], [2, 2]] for result in results)


def test_a_batch_that_no_profile_takes_is_split() -> None:
    import ferrule

    profiles = [{name: [(1, 2), most, most] for name in ("ids", "mask")} for most in ((8, 4), (2, 16))]
    feeds = [ones(1, length) for length in (3, 3, 4, 4, 12, 16)]
    results, sizes = run(ferrule.build(TEXT, shapes=profiles, device="cpu", cache="off"), feeds, ids=0, mask=0)
    assert_right(feeds, results)
    assert sizes == [3, 1, 2]


def answer(engine: Any, header: Any, binary: bytes = b"") -> Any:
    from ferrule_ray._protocol import decode, encode

    text = json.dumps(header).encode()
    request = decode(text + binary, str(len(text)) if binary else None, engine)
    return json.loads(encode("m", request, engine(request.inputs).as_dict())[0])


IDS = {"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [2**31, 3]}
MASK = {**IDS, "name": "mask", "data": [[1, 0]]}
BINARY_IDS = {**IDS, "parameters": {"binary_data_size": 16}}


def test_a_request_chooses_its_outputs_and_mixes_encodings(text: Any) -> None:
    header = {"id": "a", "inputs": [MASK, BINARY_IDS], "outputs": [{"name": "total"}]}
    outputs = [{"name": "total", "datatype": "INT64", "shape": [1], "data": [25]}]
    assert answer(text, header, np.array([5, 6]).tobytes()) == {"model_name": "m", "id": "a", "outputs": outputs}
    assert answer(text, {"inputs": [IDS, MASK]})["outputs"][0]["data"] == [2**62, 9]


@pytest.mark.parametrize(
    ("header", "binary", "cause"),
    [
        ([], b"", "not a JSON object"),
        ({}, b"", "'inputs' to be an array"),
        ({"inputs": [3]}, b"", "an input is not a JSON object"),
        ({"inputs": [IDS]}, b"", "'mask' is missing"),
        ({"inputs": [IDS, IDS, MASK]}, b"", "'ids' is given twice"),
        ({"inputs": [IDS, MASK], "outputs": [{"name": "z"}]}, b"", "no output 'z'"),
        ({"inputs": [IDS, MASK]}, b"12", "2 bytes that belong to no input"),
        ({"inputs": [BINARY_IDS, MASK]}, b"12", "ends within"),
        *(
            ({"inputs": [{**IDS, **change}, MASK]}, b"", cause)
            for change, cause in list[tuple[Any, str]](
                [
                    ({"datatype": "FP32"}, "'ids' is FP32, not INT64"),
                    ({"shape": [2]}, "must be 2 integers"),
                    ({"shape": [-1, -2]}, "negative"),
                    ({"shape": [2**40, 2**40]}, "has 2 values"),
                    ({"shape": [0, 2**62], "data": []}, "too large"),
                    ({"data": [1.5, 2]}, "INT64 values"),
                    ({"data": ["1", None]}, "INT64 values"),
                    ({"data": [[1], [2, 3]]}, "regular"),
                    ({"data": [2**63, 1]}, "cannot hold"),
                    ({"parameters": {"binary_data_size": 8}}, "its shape needs 16"),
                    ({"parameters": {"shared_memory_region": "a"}}, "shared_memory_region"),
                ]
            )
        ),
    ],
)
def test_a_malformed_request_is_refused_by_cause(text: Any, header: Any, binary: bytes, cause: str) -> None:
    from ferrule.errors import InvalidArgumentError

    with pytest.raises(InvalidArgumentError, match=cause):
        answer(text, header, binary)


def test_floats_are_rounded_but_do_not_overflow() -> None:
    engine, x = build(SOFTMAX, x=(1, 3)), {"name": "x", "datatype": "FP32", "shape": [1, 3]}
    assert answer(engine, {"inputs": [x | {"data": [0.1, 0.1, -1000]}]})["outputs"][0]["data"] == [0.5, 0.5, 0]
    with pytest.raises(ValueError, match="FP32 cannot hold"):
        answer(engine, {"inputs": [x | {"data": [1e39, 0, 0]}]})


@pytest.mark.parametrize(
    ("shape", "mode", "flags", "settings"),
    [
        ("1, 3, 14, 21", "RGB", [], {}),
        ("1, 14, 21, 3", "RGBA", ["--resize", "letterbox", "--bgr"], {"resize": "letterbox", "bgr": True}),
        ("1, 1, 14, 21", "RGB", ["--resize", "stretch"], {"resize": "stretch"}),
        ("4, 3, 14, 21", "L", ["--mean", "127", "--std", "60"], {"mean": [127], "std": [60]}),
    ],
)
def test_pictures_are_prepared_as_the_command_line_does_it(
    ferrule: Ferrule, rng: np.random.Generator, shape: str, mode: str, flags: list[str], settings: Any
) -> None:
    from ferrule_ray import PictureScorer

    cpu, picture = ferrule.on("cpu"), ferrule.new_path(".png")
    Image.fromarray(rng.integers(0, 256, (45, 37, 4), np.uint8)).convert(mode).save(picture)
    engine = cpu.build(pixels_of(shape))
    report = cpu.report("run", engine, "--input", picture, "--output-dir", cpu.new_path(), *flags)
    expected = np.load(report["results"][0]["outputs"][0]["file"])[0]
    scored = PictureScorer(engine, **settings)({"bytes": [b"", picture.read_bytes()], "path": ["a", "b"]})
    assert scored["path"] == ["a", "b"] and scored["error"] == ["it is not a JPEG or PNG picture", ""]
    assert np.isnan(scored["y"][0]).all()
    np.testing.assert_allclose(scored["y"][1], expected, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_pictures_keep_their_levels(ferrule: Ferrule, rng: np.random.Generator, channels: int) -> None:
    from ferrule_ray import PictureScorer

    cpu, picture = ferrule.on("cpu"), ferrule.new_path(".png")
    picture.write_bytes(deep_png(rng.integers(0, 65536, (9, 11, channels))))
    engine = cpu.build(pixels_of("1, 3, 6, 6"))
    (expected,) = cpu.run(engine, {}, picture, "--resize", "letterbox", "--mean", "0", "--std", "1")
    scored = PictureScorer(engine, resize="letterbox", mean=[0], std=[1])({"bytes": [picture.read_bytes()]})
    np.testing.assert_allclose(scored["y"], expected, atol=2 / 65535)


def test_a_fault_fails_only_its_own_request_or_picture() -> None:
    from ferrule_ray import PictureScorer

    from ferrule.errors import ValueFaultError

    lookup = "(uint8[n, 1, 1, 1] x) => (float[n, 1, 1, 1] y) <float[2] t = {5, 6}>"
    lookup += "{ i = Cast<to = 7>(x) y = Gather(t, i) }"
    engine, levels = build(parse(lookup), x=[(rows, 1, 1, 1) for rows in (1, 8, 8)]), [0, 1, 2, 1, 0]
    results, sizes = run(engine, [{"x": np.full((1, 1, 1, 1), level, np.uint8)} for level in levels])
    assert isinstance(results.pop(2), ValueFaultError) and [y["y"].item() for y in results] == [5, 6, 6, 5]
    assert sizes == [2, 2]
    scored = PictureScorer(engine)({"bytes": [deep_png(np.full((1, 1, 1), 257 * level)) for level in levels]})
    np.testing.assert_array_equal(scored["y"].ravel(), [5, 6, np.nan, 6, 5])
    assert ["Gather" in error for error in scored["error"]] == [level == 2 for level in levels]


def test_an_engine_that_cannot_score_pictures_is_refused(text: Any) -> None:
    from ferrule_ray import PictureScorer

    import ferrule

    with pytest.raises(ferrule.Error, match="one input, of rank 4"):
        PictureScorer(text)
    total = parse("(float[n, 3, 8, 8] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    with pytest.raises(ferrule.Error, match="'y' does not have a row"):
        PictureScorer(build(total, x=(2, 3, 8, 8)))
