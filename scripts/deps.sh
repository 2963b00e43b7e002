#!/usr/bin/env bash
# Installs what is missing of one group of dependencies: system packages through apt, Python ones into VENV.
# Usage: deps.sh VENV {build,documents,test,lint,bench,emulated}
set -euo pipefail
venv=$1
group=$2
cd "$(dirname "$0")/.."

case $group in
  build) packages=(g++ cmake ninja-build ccache python3-dev python3-venv ca-certificates libfmt-dev
                   nlohmann-json3-dev libxxhash-dev libgtest-dev libgmock-dev librapidcheck-dev
                   libhwloc-dev libopenmpi-dev openmpi-bin) ;;
  test) packages=(git) ;;
  lint) packages=(clang-format clang-tidy) ;;
  documents | bench) packages=() ;;
  emulated) packages=(g++-aarch64-linux-gnu qemu-user googletest) ;;
  *) echo "deps.sh: unknown group '$group'" >&2; exit 2 ;;
esac
if [[ ${CXX-} == g++-[0-9]* ]]; then packages+=("$CXX"); fi
# Ubuntu has Chromium only as a snap, which a container cannot run.
if [[ $group == test ]] && grep -qsx ID=debian /etc/os-release; then packages+=(chromium); fi

# Checkouts share the environment, so one installs at a time. One that misses nothing does not wait.
lock() {
  mkdir -p "${venv%/*}"
  exec 9> "$venv.lock"
  flock 9
}

install_system_packages() {
  # On other systems CMake names what it misses.
  command -v apt-get > /dev/null || return 0
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2> /dev/null) =~ (^|$'\n')installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  lock
  echo "Installing ${missing[*]}"
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  # One unreachable source fails the update, though the others may have all that is needed.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
}

install_python_packages() {
  local stamp pip=("$venv/bin/python" -m pip install --disable-pip-version-check)
  stamp=$venv/installed/$group-$(sha256sum < pyproject.toml | cut -c 1-16)
  [[ -e $stamp ]] && return 0
  lock
  echo "Installing the Python packages of group '$group' into $venv"
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "${pip[@]}" -q 'pip>=26.2' # for --group and --only-deps
  "${pip[@]}" -q --group "$group"
  if [[ $group == build ]]; then "${pip[@]}" -q --no-build-isolation --only-deps .; fi
  mkdir -p "${stamp%/*}"
  touch "$stamp"
}

# The tests of the server's page take the system's Chromium, or else Playwright's own.
install_browser() {
  local stamp options=(--only-shell)
  stamp=$venv/installed/browser-$(sha256sum < pyproject.toml | cut -c 1-16)
  [[ -x /usr/bin/chromium || -e $stamp ]] && return 0
  lock
  if command -v apt-get > /dev/null; then options+=(--with-deps); fi
  "$venv/bin/python" -m playwright install "${options[@]}" chromium
  touch "$stamp"
}

install_system_packages
[[ $group == emulated ]] || install_python_packages
[[ $group != test ]] || install_browser
