#!/usr/bin/env bash
# Installs the last commit as a wheel, and by its git address, each in a clean environment outside the checkout, and
# builds and runs a model there. It needs a package index, and compiles the library twice.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH LD_LIBRARY_PATH FERRULE_LIBRARY FERRULE_NVRTC CUDA_HOME CUDA_PATH
export FERRULE_CACHE=off PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1
cp "$source/tests/stored/model.onnx" .

check() {
  "$1/bin/ferrule" build model.onnx -o gpu.engine --arch sm_90 --precision fp16 --quiet
  "$1/bin/ferrule" verify model.onnx --quiet
  "$1/bin/python" - <<'PYTHON'
import pathlib, re, numpy, ferrule
engine = ferrule.build("model.onnx", precision="fp32")
shapes = engine.profiles[0]
outputs = engine({x.name: numpy.ones(shapes[x.name][1], x.dtype) for x in engine.inputs})
assert all(numpy.isfinite(y).all() for y in outputs) and engine.describe()["verdict"]["status"] == "passed"
ferrule.build("model.onnx", arch="sm_90")
loaded = set(re.findall(r"\S+/lib(?:ferrule|jansson|xxhash|nvrtc)\S+", pathlib.Path("/proc/self/maps").read_text()))
assert all(path.startswith(str(pathlib.Path.cwd())) for path in loaded), loaded
print(engine, "with", sorted(pathlib.Path(path).name for path in loaded))
PYTHON
  ldd "$1"/lib/python*/site-packages/ferrule/bin/ferrule >needs.txt
  if grep -E 'jansson|xxhash|jpeg|png|zip|exif|crypto' needs.txt | grep -v "$work"; then
    echo "The command takes these from the system" >&2
    exit 1
  fi
}

python3 -m venv by-wheel
by-wheel/bin/pip wheel --no-deps "git+file://$source"
wheel=$(echo ferrule-*.whl)
echo "$wheel: $(stat -c %s "$wheel") bytes"
(($(stat -c %s "$wheel") < 30000000))
by-wheel/bin/pip install "$wheel"
check by-wheel
by-wheel/bin/pip install "git+file://$source#subdirectory=packages/tensorrt"
by-wheel/bin/python -c 'import tensorrt; tensorrt.Builder(tensorrt.Logger())'
by-wheel/bin/trtexec --onnx=model.onnx --duration=0 | tail -n 1

python3 -m venv by-git
by-git/bin/pip install "git+file://$source"
check by-git
echo "Both installations work"
