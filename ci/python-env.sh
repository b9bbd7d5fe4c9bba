# The Python that tests run in. Source it, then call make_test_python.

has_torch() { "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' 2>/dev/null; }

# Sets `python` to an interpreter with torch, pytest, ruff and mypy, which it installs once.
make_test_python() {
  local base venv producer
  local cache=${XDG_CACHE_HOME:-$HOME/.cache}/moecheck
  local tools=(pytest pytest-xdist 'ruff==0.17.*' 'mypy==2.5.*' scikit-build-core numpy transformers pydantic
    loguru psutil)
  # They write test checkpoints. Their own requirements would replace torch and transformers.
  local producers=(compressed-tensors==0.20.1 autoawq==0.2.7.post3 auto-gptq==0.7.1 accelerate)

  # conda-forge has a CPU build of torch; PyPI's brings several GB of CUDA libraries.
  base=${MOECHECK_PYTHON:-python3}
  if ! has_torch "$base" && command -v micromamba >/dev/null; then
    base=$cache/torch/bin/python
    has_torch "$base" || micromamba create --quiet --yes --prefix "$cache/torch" --channel conda-forge \
      python=3.11 pytorch-cpu || base=python3
  fi

  base=$("$base" -c 'import sys; print(sys.executable)')
  venv=$cache/venv-$(cksum <<<"$base ${tools[*]} ${producers[*]}" | cut -d' ' -f1)
  python=$venv/bin/python
  if [[ ! -e $venv/complete ]] || ! has_torch "$python"; then
    "$base" -m venv --clear "$venv"
    # Unlike --system-site-packages, this also works when the base is itself a virtual environment.
    "$base" -c 'import site; print(*site.getsitepackages(), sep="\n")' \
      >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/base.pth"
    has_torch "$python" || tools+=(torch)
    "$python" -m pip install --quiet --disable-pip-version-check "${tools[@]}"
    for producer in "${producers[@]}"; do
      "$python" -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: "$producer" ||
        echo "$producer does not install here, so its tests will skip."
    done
    touch "$venv/complete"
  fi
}
