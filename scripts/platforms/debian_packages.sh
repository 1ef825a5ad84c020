# Sourced after scripts/setup.sh. It unpacks Debian's packages without installing them, so it needs no root.

# Takes a folder, a list of Debian releases, and the packages to unpack there unless the folder exists.
# With no release they are this system's. Otherwise all that they need comes too, even the C library, so that they run
# on an older system through that folder's loader. apt gets lists of its own, and the system's are left alone.
unpack_packages() (
  local folder=$1 releases=$2 keyring=/usr/share/keyrings/debian-archive-keyring.gpg mirror
  [ ! -d "$folder" ] || return 0
  source /etc/os-release
  [ "${ID:-}" = debian ] || fail "this check downloads Debian's packages, so it needs Debian"
  say "Downloading ${*:3}"
  cd "$(mktemp -d)"
  trap 'rm -rf "$PWD"' EXIT
  mkdir -p {lists,archives}/partial
  local apt=(apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)")
  local fetch=(download)
  if [ -n "$releases" ]; then
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" | sed -n 1p)
    [ -n "$mirror" ] || fail "apt has no source for $VERSION_CODENAME, so there is no mirror to download from"
    for release in $releases; do echo "deb [signed-by=$keyring] $mirror $release main"; done >sources.list
    touch status
    apt+=(-o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null -o Dir::State::status="$PWD/status")
    fetch=(install --yes --download-only --no-install-recommends)
  fi
  "${apt[@]}" update
  "${apt[@]}" "${fetch[@]}" "${@:3}"
  find . -name '*.deb' -print0 | xargs -0 -I PACKAGE dpkg-deb --extract PACKAGE root
  mkdir -p "$(dirname "$folder")"
  mv root "$folder"
)
