# Sourced after scripts/setup.sh. It downloads Debian's packages without installing them, so it needs no root.

# Takes a folder, a Debian release (or "" for this system's), and the packages to put in that folder as .deb files.
# The package lists go there too, so the system's own are left alone.
download_packages() (
  local folder=$1 release=$2 keyring=/usr/share/keyrings/debian-archive-keyring.gpg mirror
  source /etc/os-release
  [ "${ID:-}" = debian ] || fail "this check downloads Debian's packages, so it needs Debian"
  mkdir -p "$folder/lists/partial"
  cd "$folder"
  local apt=(apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)")
  if [ -n "$release" ]; then
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" | sed -n 1p)
    [ -n "$mirror" ] || fail "apt has no source for $VERSION_CODENAME, so there is no mirror to download from"
    echo "deb [signed-by=$keyring] $mirror $release main" >sources.list
    apt+=(-o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null -o Dir::State::status=/dev/null)
  fi
  "${apt[@]}" update
  "${apt[@]}" download "${@:3}"
)
