"""The torch.compile back end, against eager PyTorch."""

import gc
import weakref

import pytest
from harness import require

torch = require("torch")

import ferrule_torch  # noqa: E402
from ferrule_torch import _weights  # noqa: E402

import ferrule  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
nn = torch.nn


@pytest.fixture
def device(pytestconfig):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    torch._dynamo.reset()
    with torch.no_grad():
        yield "cuda" if pytestconfig.getoption("--device") == "cuda" else "cpu"


@pytest.fixture
def builds(monkeypatch):
    """Weak references to the engines that have been built."""
    engines, build = [], ferrule.build

    def counted(*arguments, **options):
        engine = build(*arguments, **options)
        engines.append(weakref.ref(engine))
        return engine

    monkeypatch.setattr(ferrule, "build", counted)
    return engines


def compiled(function, **how):
    options = {"precision": "fp32", "strict": True, "cache": "off", "level": 0}
    return torch.compile(function, backend=ferrule_torch.backend, options=options, **how)


def test_one_engine_serves_a_range_of_shapes(device, builds):
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.norm, self.out = nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 4)

        def forward(self, ids):
            h = self.out(self.norm(self.words(ids))) * ids.shape[1]
            return h.transpose(0, 1), h[:, 1:], ids.shape[1] + 1

    model = Text().to(device).eval()
    fast = compiled(model, dynamic=True)
    for length in [*range(3, 13), 200, 3]:
        ids = torch.randint(10, (2, length), device=device)
        torch.testing.assert_close(fast(ids), model(ids), check_stride=True, rtol=1e-4, atol=1e-4)
    assert len(builds) == 1
    # A fault fails its own call, and not the next.
    with pytest.raises(ferrule.errors.ValueFaultError, match="range"):
        fast(torch.full((2, 5), 10, device=device))
    torch.testing.assert_close(fast(ids), model(ids), rtol=1e-4, atol=1e-4)


def test_results_are_views_where_eager_ones_are(device):
    def function(x, mask):
        h = (x * 2).t()
        h += 1
        return h, h[1:, 0], x[:, 1::2], x[:, mask], (x + 1)[0].expand(3, 4), (x - 1).t()

    fast = compiled(function, fullgraph=True)
    for mask in torch.tensor([[1, 0, 0, 1], [1, 1, 0, 1], [0, 0, 0, 0]], device=device).bool():
        inputs = [torch.arange(12.0, device=device).reshape(3, 4)[1:] for _ in range(2)]
        got, wanted = fast(inputs[0], mask), function(inputs[1], mask)
        for results in got, wanted:
            results[1].zero_(), results[2].neg_(), results[4][0].fill_(7)
        torch.testing.assert_close((inputs[0], got), (inputs[1], wanted))
        assert [y.stride() for y in got if y.numel()] == [y.stride() for y in wanted if y.numel()]


@pytest.mark.parametrize("marked", [False, True])
def test_every_way_to_change_a_weight_is_noticed(device, monkeypatch, marked):
    monkeypatch.setattr(_weights, "MARKED_DEVICES", {device} if marked else set())
    with torch.inference_mode():
        frozen = torch.ones(4, device=device)
    whole = torch.arange(8.0, device=device)
    weights = [nn.Parameter(torch.ones(4, device=device)), frozen, nn.Parameter(whole[:4]), torch.ones(4)]
    array = weights[3].numpy()

    def in_inference_mode():
        with torch.inference_mode():
            frozen.mul_(2)

    changes = [
        (0, lambda: weights[0].add_(1)),
        (0, lambda: weights[0].data.mul_(2)),
        (0, lambda: setattr(weights[0], "data", torch.zeros(4, device=device))),
        (1, in_inference_mode),
        (2, lambda: whole.add_(1)),
        (2, lambda: setattr(weights[2], "data", whole[4:])),
        (3, lambda: array.fill(5)),
    ]
    for place, change in changes:
        first, second = (_weights.BuiltIn(weights, range(4)) for _ in range(2))
        assert (0 in first.digests) == marked
        address = weights[0].data_ptr()  # which hands the memory out, and changes nothing
        assert not first.changed(weights) and weights[0].data_ptr() == address and not first.changed(weights)
        change()
        assert first.changed(weights) == second.changed(weights) == first.changed(weights) == [place]


def test_instances_keep_their_own_engines_and_follow_their_weights(device, builds):
    models = [nn.Linear(4, 4).to(device).eval() for _ in range(2)]
    fast, x = [compiled(model) for model in models], torch.randn(2, 4, device=device)
    for i in 0, 1, 0, 1:
        torch.testing.assert_close(fast[i](x), models[i](x))
    assert len(builds) == 2
    # A weight that keeps changing becomes an input.
    for _ in range(4):
        models[0].bias.data.add_(1)
        torch.testing.assert_close(fast[0](x), models[0](x))
    assert len(builds) == 4
    models[1].weight = nn.Parameter(torch.eye(4, device=device))
    gc.collect()
    assert builds[1]() is None


def test_what_an_engine_cannot_follow(device, builds, caplog):
    x = torch.ones(2, 4, device=device)
    for function in lambda y: y + torch.randn_like(y), lambda y: (y * 2).as_strided((2, 2), (1, 1)) + 1:
        results = []
        for run in function, compiled(function):
            torch.manual_seed(1)
            results.append(run(x))
        torch.testing.assert_close(*results)
    assert not builds and caplog.text.count("left to PyTorch") == 2
    for function in lambda y: y.add_(1) * 2, lambda y: y.data.mul_(3) * 2:
        with pytest.raises(ferrule.Error, match="in place"):
            compiled(function)(x)
    with torch.enable_grad(), pytest.raises(ferrule.Error, match="no_grad"):
        compiled(nn.Linear(4, 4).to(device))(x)
