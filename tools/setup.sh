#!/usr/bin/env bash
# Installs what a Makefile target needs, if it is missing. It uses apt on Debian and Ubuntu, and elsewhere only says
# what to install.
#
#   setup.sh build | test | fuzz | lint   system packages
#   setup.sh browser                      Chromium, for the tests of the HTML report
#   setup.sh onnxruntime                  its C headers, into .venv
#   setup.sh tritonserver                 NVIDIA's build of it, into .venv
#   setup.sh python GROUP                 tools/requirements/GROUP.txt, into .venv
#   setup.sh nvrtc | nvrtc-if-gpu BUILD   NVIDIA's run-time compiler, into .venv, with a link to it in BUILD
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
need_program() { command -v "$1" >/dev/null || missing+=("${2:-$1}"); }
need_library() { pkg-config --exists "$1" 2>/dev/null || missing+=("$2"); }

install_missing() {
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalents of these Debian packages: ${missing[*]}" >&2
    exit 1
  fi
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  echo "Installing ${missing[*]}"
  "${apt[@]}" update
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
  missing=()
}

need_to_build() {
  need_program cc build-essential
  need_program cmake
  need_program ninja ninja-build
  need_program pkg-config
  need_library jansson libjansson-dev
  need_library libxxhash libxxhash-dev
  need_library libjpeg libjpeg-dev
  need_library libpng libpng-dev
  need_library libzip libzip-dev
  need_library libexif libexif-dev
  install_nvtx_headers
}

need_to_test() {
  need_to_build
  need_program g++
  need_library cmocka libcmocka-dev
}

make_venv() {
  [[ -x .venv/bin/pip ]] && return
  python3 -c 'import ensurepip, venv' 2>/dev/null || missing+=(python3 python3-venv ca-certificates)
  install_missing
  python3 -m venv .venv
}

install_python() {
  local stamp=.venv/installed-$1 wanted
  wanted=$(cat tools/requirements/*.txt | cksum)
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  make_venv
  echo "Installing the Python packages of tools/requirements/$1.txt"
  local pip=(.venv/bin/pip install -q --disable-pip-version-check) list=(-r "tools/requirements/$1.txt")
  # pip takes minutes over Ray and PyTorch. Only pip may know the local mirror, so it is the fallback.
  if ! { "${pip[@]}" uv && .venv/bin/uv pip install -q -p .venv "${list[@]}"; }; then
    "${pip[@]}" "${list[@]}"
  fi
  echo "$wanted" >"$stamp"
}

# Drivers before 580 cannot run what NVRTC 13 compiles.
install_nvrtc() {
  local driver major=13 package='nvidia-cuda-nvrtc==13.0.*' folder known
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1) || driver=
  if [[ $driver =~ ^[0-9]+ ]] && ((BASH_REMATCH[0] < 580)); then major=12 package='nvidia-cuda-nvrtc-cu12==12.9.*'; fi
  known=$(/sbin/ldconfig -p)
  [[ -n ${FERRULE_NVRTC:-} || $known == *libnvrtc.so.$major* ]] && return
  local libraries=${LD_LIBRARY_PATH:-}
  # shellcheck disable=SC2086 # the list is split on purpose
  for folder in "$1/nvrtc" "${CUDA_HOME:-}/lib64" "${CUDA_PATH:-}/lib64" /usr/local/cuda/lib64 ${libraries//:/ }; do
    [[ -e $folder/libnvrtc.so.$major ]] && return
  done
  make_venv
  echo "Installing $package"
  .venv/bin/pip install -q --disable-pip-version-check "$package"
  ln -sfn "$(dirname "$(find "$PWD/.venv" -name "libnvrtc.so.$major" -print -quit)")" "$1/nvrtc"
}

# A build goes on without them, and says what it then lacks.
install_nvtx_headers() {
  local folder
  for folder in "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda /usr .venv/nvtx/nvidia/cu13; do
    [[ -f $folder/include/nvtx3/nvToolsExt.h ]] && return
  done
  make_venv
  echo "Installing NVTX's headers"
  .venv/bin/pip install -q --disable-pip-version-check --no-deps --target .venv/nvtx 'nvidia-nvtx>=13,<14' || true
}

install_onnxruntime_headers() {
  [[ -n ${ONNXRUNTIME_ROOT:-} || -d .venv/onnxruntime/include ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "The ONNX Runtime provider needs that project's C headers: set ONNXRUNTIME_ROOT, or install micromamba" >&2
    exit 1
  fi
  echo "Installing ONNX Runtime's headers"
  micromamba create -q -y -p "$PWD/.venv/onnxruntime" -c conda-forge --no-deps 'onnxruntime-cpp=1.24.*=*cpu' >/dev/null
}

# Of this package, only the server's binary and its libraries are used.
install_tritonserver() {
  local server=.venv/triton/pytriton/tritonserver/bin/tritonserver
  [[ -n ${TRITONSERVER:-} || -x $server ]] && return
  make_venv
  echo "Installing Triton Inference Server"
  .venv/bin/pip install -q --disable-pip-version-check --no-deps --no-compile --target .venv/triton nvidia-pytriton==0.7.0
  chmod +x "$server"
}

case ${1:-} in
build) need_to_build ;;
c++) need_program g++ ;;
test) need_to_test ;;
fuzz)
  need_to_test
  need_program clang
  [[ -n $(compgen -G '/usr/lib/llvm-*/lib/clang/*/lib/linux/libclang_rt.fuzzer-*.a') ]] || missing+=(libclang-rt-dev)
  ;;
lint)
  need_to_test
  need_program clang-format-14
  need_program clang-tidy-14
  need_program shellcheck
  ;;
browser) command -v chromium >/dev/null || command -v google-chrome >/dev/null || need_program chromium-headless-shell ;;
python) install_python "$2" ;;
onnxruntime) install_onnxruntime_headers ;;
tritonserver) install_tritonserver ;;
nvrtc) install_nvrtc "$2" ;;
nvrtc-if-gpu) if nvidia-smi -L &>/dev/null; then install_nvrtc "$2"; fi ;;
*)
  echo "usage: $0 build | test | fuzz | lint | browser | onnxruntime | tritonserver | python GROUP | nvrtc BUILD | nvrtc-if-gpu BUILD" >&2
  exit 2
  ;;
esac
install_missing
