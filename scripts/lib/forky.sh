# shellcheck shell=bash
# Programs from Debian forky, which is newer than the machine. Source common.sh first.

# need_forky NAME APT_VERB PACKAGE...: unpacks them under target/ and prints the directory.
# The verb `download` takes only the named packages, and `install` also all that they depend on.
need_forky() {
  local root=$TARGET/tools/$1
  shift
  mkdir -p "$TARGET/tools"
  # Tests start services side by side, and only one of them should fetch.
  (
    flock 9
    [ -d "$root" ] || unpack_forky "$root" "$@" >&2
  ) 9>"$root.lock" || return 1
  echo "$root"
}

# Prints the address from which the machine's apt takes Debian's main archive.
debian_mirror() {
  # shellcheck disable=SC2016 # The field is apt's to expand.
  apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Component: main' | sed -n 1p
}

# Every step is checked by hand, because `set -e` does not reach into a command substitution.
unpack_forky() {
  local root=$1 verb=$2 work=$1.partial mirror package
  shift 2
  may_install || die "fetching $* from Debian forky needs Debian and root"
  say "fetching from Debian forky: $*"
  # A new machine has no package lists yet, and they are what tells Debian's mirror from others.
  [ -n "$(debian_mirror)" ] || apt-get update -qq || true
  mirror=$(debian_mirror)
  [ -n "$mirror" ] || die "apt has no Debian mirror among its sources"

  rm -rf "$work"
  mkdir -p "$work"/{lists/partial,archives/partial,empty,root} || return 1
  : >"$work/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror forky main" >"$work/sources.list"
  # Apt keeps the machine's proxy and credentials, but gets sources and state of its own, and no
  # hooks, so that nothing of the machine's changes.
  cat >"$work/apt.conf" <<END
Dir::Etc::SourceList "$work/sources.list";
Dir::Etc::SourceParts "$work/empty";
Dir::Etc::Preferences "$work/empty/none";
Dir::Etc::PreferencesParts "$work/empty";
Dir::State "$work";
Dir::State::Lists "$work/lists";
Dir::State::status "$work/status";
Dir::Cache "$work";
Dir::Cache::Archives "$work/archives";
APT::Default-Release "";
APT::Install-Recommends "false";
APT::Get::Download-Only "true";
APT::Sandbox::User "root";
Acquire::Retries "3";
#clear APT::Update;
#clear Acquire::IndexTargets::deb::DEP-11;
END
  apt-get -qq -c "$work/apt.conf" update --error-on=any || die "could not read forky's package list"
  (cd "$work/archives" && apt-get -qq -y -c "$work/apt.conf" "$verb" "$@") || die "could not fetch $*"
  # Forky is not released yet and its versions move, so say which one came.
  say "unpacking $(basename "$work/archives/$1"_*.deb)"
  for package in "$work"/archives/*.deb; do
    dpkg-deb -x "$package" "$work/root" || die "could not unpack $package"
  done
  # The directory appears only when it is complete, so an interrupted run is not taken for a cache.
  mv "$work/root" "$root" && rm -rf "$work"
}
