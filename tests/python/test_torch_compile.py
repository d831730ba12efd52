"""The torch.compile back end, against eager PyTorch."""

import pytest

torch = pytest.importorskip("torch")

from ferrule_torch import backend  # noqa: E402

import ferrule  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_a_compiled_model_follows_its_inputs_and_weights(pytestconfig: pytest.Config) -> None:
    device, nn = "cuda" if pytestconfig.getoption("--device") == "cuda" else "cpu", torch.nn
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5))
    model = model.to(device).eval()
    compiled = torch.compile(model, backend=backend, options={"precision": "fp32", "strict": True, "cache": "off"})
    with torch.inference_mode():
        for batch in 2, 2, 3:
            x = torch.randn(batch, 3, 6, 6, device=device)
            torch.testing.assert_close(compiled(x), model(x))
    with torch.no_grad():
        x = x.clone()
        compiled(x)
        model[1].running_mean.add_(0.5)
        torch.testing.assert_close(compiled(x), model(x))
    with pytest.raises(ferrule.Error, match="no_grad"):
        compiled(x)
    with torch.no_grad(), pytest.raises(ferrule.Error, match="in place"):
        torch.compile(lambda y: y.add_(1) * 2, backend=backend)(x)
