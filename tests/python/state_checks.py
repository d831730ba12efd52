"""What a user does with state, held against ONNX Runtime. As a script, it runs the named checks on the GPU."""

import ctypes
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from decoder_checks import decoder_model, merged_decoder, step_feed
from harness import make_model, onnxruntime_outputs
from onnx import helper
from seeded_decoders import Decoder

import ferrule
from ferrule.errors import InvalidArgumentError, LimitExceededError, ValueFaultError

RNG = np.random.default_rng(0)


def assert_close(actual, expected, options):
    tolerance = 5e-3 if options.get("precision") == "fp16" else 1e-5
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


class Conversation:
    """A state, and the tokens that each of its rows should hold."""

    def __init__(self, decoder, options, rows, capacity):
        with tempfile.TemporaryDirectory() as folder:
            self.model = decoder_model(decoder, Path(folder))
        self.decoder, self.options, self.history = decoder, options, [[] for _ in range(rows)]
        self.engine = ferrule.load(
            ferrule.build(self.model, state="auto", **options).serialize(), device=options["device"]
        )
        self.state = self.engine.create_state(rows, capacity)

    def feed(self, tokens, first_row):
        tokens = np.array(tokens)
        feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        starts = [[len(row)] for row in self.history[first_row:][: len(tokens)]]
        return feed if self.decoder.fused else feed | {"position_ids": starts + np.arange(tokens.shape[1])}

    def say(self, rows, count, first_row=0):
        """Each row's logits must be those of its whole history, taken at once with no cache."""
        tokens = RNG.integers(0, self.decoder.vocabulary, (rows, count))
        (logits,) = self.state(self.feed(tokens, first_row), first_row=first_row)
        for row, new, actual in zip(self.history[first_row:], tokens, logits, strict=False):
            row += list(new)
            whole = {**step_feed(RNG, self.decoder, 1, len(row), 0), "input_ids": np.array([row])}
            assert_close(actual, onnxruntime_outputs(self.model, whole)[0][0, -count:], self.options)
        assert self.state.lengths == [len(row) for row in self.history]


def check_rows(options, decoder, prompt=(19,)):
    talk = Conversation(decoder, options, rows=4, capacity=27)
    for row, count in (*((0, piece) for piece in prompt), (1, 2), (2, 1)):
        talk.say(1, count, row)
    talk.say(4, 1)
    talk.say(4, 1)

    sources = [1, 2, 0, 0]
    talk.state.reorder(sources)
    talk.history = [list(talk.history[source]) for source in sources]
    talk.state.truncate([4, 0, 21, 7])
    talk.history = [row[:length] for row, length in zip(talk.history, [4, 0, 21, 7], strict=True)]
    talk.say(4, 2)

    with pytest.raises(ValueFaultError, match="an index in 'input_ids' is out of range"):
        talk.state(talk.feed([[1], [decoder.vocabulary], [2], [3]], 0))
    with pytest.raises(LimitExceededError, match="holds 23 positions, and 5 more would pass its capacity of 27"):
        talk.state(talk.feed(np.ones((4, 5), int), 0))
    with pytest.raises(InvalidArgumentError, match="the inputs have 2 rows, but the state has 1 from row 3 on"):
        talk.state(talk.feed([[1], [2]], 2), first_row=3)
    with pytest.raises(InvalidArgumentError, match="there is no row 4294967296"):
        talk.state(talk.feed([[1]], 0), first_row=2**32)
    with pytest.raises(InvalidArgumentError, match="row 1 has length 2, so it cannot be truncated to 3"):
        talk.state.truncate(3)
    talk.say(4, 4)

    talk.state.reset()
    talk.history = [[] for _ in talk.history]
    talk.say(2, 3, 2)


def check_plain(options):
    check_rows(options, Decoder(layers=1))


def check_steps(options):
    """No call has over 16 tokens, so only the kernels for decoding run."""
    check_rows(options | {"guard": "off"}, Decoder(layers=1), prompt=(10, 9))


def check_fused(options):
    check_rows(options, Decoder(layers=1, fused=True, bits=4))


def check_merged(options):
    model = merged_decoder(RNG)
    state = ferrule.build(model, state="auto", **options).create_state(2, 8)
    assert [info.name for info in state.inputs] == ["x", "encoded"]
    for length in 5, 9:
        encoded = RNG.standard_normal((2, length, 32), np.float32)
        past = {info.name: np.zeros((2, 2, 1, 16), np.float32) for info in model.graph.input[2:-1]}
        for step, count in enumerate([2, 1, 1]):
            x = RNG.standard_normal((2, count, 32), np.float32)
            y, *present = onnxruntime_outputs(
                model, {"x": x, "encoded": encoded, **past, "has_past": np.array([step > 0])}
            )
            past |= dict(zip(past, present[: 2 if step else 4], strict=False))
            assert_close(state(x, encoded)["y"], y, options)
        with pytest.raises(InvalidArgumentError, match="reset the state first"):
            state(x, encoded[:, 1:])
        state.reset()


def check_recurrent(options):
    """A hidden state with its rows on the second axis, and a cache that TensorScatter updates."""
    feed = {"ids": np.zeros((1, 3), np.int64), "h": np.zeros((1, 3, 8), np.float32)}
    feed |= {"past": np.zeros((3, 4, 8), np.float32), "at": np.zeros(3, np.int64)}
    constants = {
        name: RNG.standard_normal(shape, np.float32) / 3
        for name, shape in {"t": (5, 8), "w": (1, 24, 8), "r": (1, 24, 8)}.items()
    }
    nodes = [
        helper.make_node("Gather", ["t", "ids"], ["x"]),
        helper.make_node("GRU", ["x", "w", "r", "", "", "h"], ["", "next_h"], hidden_size=8),
        helper.make_node("Transpose", ["next_h"], ["row"], perm=[1, 0, 2]),
        helper.make_node("TensorScatter", ["past", "row", "at"], ["present"]),
        helper.make_node("Neg", ["present"], ["y"]),
    ]
    shapes = {"ids": [1, "b"], "h": [1, "b", 8], "past": ["b", 4, 8], "at": ["b"]}
    model = make_model(nodes, feed, ["y", "next_h", "present"], constants, 24, shapes)
    state = ferrule.build(model, state=["auto", "h=next_h"], **options).create_state(3)
    for step in range(4):
        feed |= {"ids": RNG.integers(0, 5, (1, 3)), "at": np.array([step, 3 - step, 1])}
        with pytest.raises(ValueFaultError):
            state(feed["ids"], feed["at"] + 4)
        y, feed["h"], feed["past"] = onnxruntime_outputs(model, feed)
        assert_close(state(feed["ids"], feed["at"])[0], y, options)
        state.reorder([2, 0, 1])
        feed |= {"h": feed["h"][:, [2, 0, 1]], "past": feed["past"][[2, 0, 1]]}
    state.reset()
    assert not state(feed["ids"], [0, 0, 0])[0][:, 1:].any()


def check_capture(options):
    """A capture fails at any wait or allocation. One graph then serves each later length, up to the capacity."""
    cuda, stream, graph, runnable = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_void_p() for _ in range(3))
    engine = ferrule.build(merged_decoder(RNG), state="auto", **options)
    state = engine.create_state(1, 6)
    context, memory = state.create_context(), ctypes.c_void_p()
    assert not ferrule._native.library.ferrule_device_enter(0)
    assert not cuda.cuStreamCreate(ctypes.byref(stream), 1) and not cuda.cuMemAlloc_v2(ctypes.byref(memory), 1024)
    assert not cuda.cuMemcpyHtoD_v2(memory, bytes(1024), 1024)
    for name, length, offset in ("x", 1, 0), ("encoded", 3, 256):
        context.set_shape(name, (1, length, 32))
        context.set_address(name, memory.value + offset)
    context.set_address("y", memory.value + 768)
    context.enqueue(stream.value)
    context.enqueue(stream.value)
    assert not cuda.cuStreamBeginCapture_v2(stream, 0)
    context.enqueue(stream.value)
    assert not cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
    assert not cuda.cuGraphInstantiateWithFlags(ctypes.byref(runnable), graph, ctypes.c_uint64(0))
    for _ in range(5):
        assert not cuda.cuGraphLaunch(runnable, stream)
    assert not cuda.cuStreamSynchronize(stream)
    with pytest.raises(ValueFaultError, match="do not fit in the state's capacity"):
        context.check()
    assert state.lengths == [6]


if __name__ == "__main__":
    for check in sys.argv[1:]:
        globals()[f"check_{check}"]({"device": "cuda", "precision": "fp16", "level": 0, "strict": True})
    print("ok")
