# Sourced by the other scripts and by .ci/run. It moves to the repository's root and defines `set_up`.
#
#   PYTHON            the interpreter that .venv is made from (python3)
#   TORCH_VERSION     the torch release to install (2.13.0)
#   UV_TORCH_BACKEND  if set, uv installs that build of torch; `cpu` is gigabytes smaller than the one that pip takes

cd "$(dirname "${BASH_SOURCE[0]}")/.."
TORCH="torch==${TORCH_VERSION:-2.13.0}"

say() { echo "==> $*" >&2; }
fail() { echo "error: $*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  elif has sudo; then
    sudo "$@"
  else
    fail "there is no sudo here. Run this as root, and then try again: $*"
  fi
}

# Takes the packages' names for apt, for dnf and for pacman, each as one space-separated list.
install_packages() {
  if has apt-get; then
    as_root apt-get update -qq || say "apt-get update failed; going on with the lists that it has"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      -o DPkg::Lock::Timeout=600 $1
  elif has dnf; then
    as_root dnf install -y $2
  elif has pacman; then
    as_root pacman -S --needed --noconfirm $3
  else
    fail "found none of apt-get, dnf and pacman. Install this system's equivalent of: $1"
  fi
}

install_lavapipe() {
  install_packages "libvulkan1 mesa-vulkan-drivers" "vulkan-loader mesa-vulkan-drivers" "vulkan-icd-loader vulkan-swrast"
}

make_venv() {
  local python=${PYTHON:-python3}
  .venv/bin/python -m pip --version >/dev/null 2>&1 && return
  if [ -z "${PYTHON:-}" ] && ! python3 -c "import ensurepip" 2>/dev/null; then
    say "Python or its venv module is missing: installing it"
    install_packages "python3 python3-venv" python3 python
  fi
  "$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" ||
    fail "$python is not Python 3.10 or later. Set PYTHON to an interpreter that is."
  say "Creating .venv"
  "$python" -m venv --clear .venv
}

# Takes the environment's folder.
install_chosen_torch() {
  [ -z "${UV_TORCH_BACKEND:-}" ] || uv pip install --quiet --python "$1/bin/python" "$TORCH"
}

# Does nothing if these extras were installed from the same pyproject.toml.
install_project() {
  local project=".${1:+[$1]}" record=.venv/installed state
  state="$TORCH $(pwd -P) $(cksum <pyproject.toml)"
  grep -qsxF "$state" "$record" || echo "$state" >"$record"
  grep -q "^\..*${1:-}" "$record" && return
  say "Installing $TORCH and $project into .venv"
  install_chosen_torch .venv
  .venv/bin/python -m pip install --quiet "$TORCH" --editable "$project"
  echo "$project" >>"$record"
}

# Our own settings are left out: a device that they hide or refuse is no reason to install a driver.
has_driver() {
  env -u VKOPS_DEVICE -u VKOPS_DISABLE -u VKOPS_FALLBACK -u VKOPS_VALIDATE .venv/bin/python -c \
    "import sys, torch, torch_vkops; sys.exit(0 if torch.vulkan.is_available() else 3)" && return
  [ $? = 3 ] || fail "torch_vkops does not import. Delete .venv, and try again."
  return 1
}

# Takes the extras to install, if any.
set_up() {
  make_venv
  install_project "${1:-}"
  has_driver && return
  say "There is no usable Vulkan driver: installing lavapipe, which runs Vulkan on the CPU and is slow"
  install_lavapipe
  has_driver || { .venv/bin/python -m torch_vkops info || true; fail "there is still no usable Vulkan driver"; }
}

set_up_tests() {
  set_up test
  if ! has glslc; then
    say "Installing glslc, for the tests of users' own shaders"
    (install_packages glslc glslc shaderc) || say "Going on without glslc"
  fi
  if ! has spirv-val; then
    say "Installing spirv-val, for the tests of generated shaders"
    (install_packages spirv-tools spirv-tools spirv-tools) || say "Going on without spirv-val"
  fi
}

# On lavapipe most of the time goes to compiling pipelines. So LLVM is told not to optimise them and to use subgroups
# of 4, and Mesa keeps them between runs. Cooperative matrices need a vector width of 256.
set_up_lavapipe_for_tests() {
  export GALLIVM_PERF=${GALLIVM_PERF-nopt} LP_NATIVE_VECTOR_WIDTH=${LP_NATIVE_VECTOR_WIDTH:-128}
  export MESA_SHADER_CACHE_DIR=${MESA_SHADER_CACHE_DIR:-$PWD/.mesa_cache/$LP_NATIVE_VECTOR_WIDTH}
  mkdir -p "$MESA_SHADER_CACHE_DIR"
  unset PYTHONDONTWRITEBYTECODE
}
