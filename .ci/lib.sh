# Shared by the CI scripts: moves to the repository's root and defines helpers.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tools=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/goccl-ci

if [[ -d ../shared/topologies ]]; then
	GOCCL_TOPOLOGY_CORPUS=$(realpath ../shared/topologies)
	export GOCCL_TOPOLOGY_CORPUS
fi

# step COMMAND... prints a command and runs it.
step() {
	echo "== $*"
	"$@"
}

# apt_install PACKAGE... installs those of the Debian packages that are missing.
apt_install() {
	local package missing=()
	for package; do
		[[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
	done
	if ((${#missing[@]})); then
		step apt-get update -qq
		step env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}"
	fi
}

# conda_bin NAME=VERSION installs a conda-forge package once, and prints its bin folder.
conda_bin() {
	local prefix=$tools/${1/=/-}
	if [[ ! -e $prefix/.complete ]]; then
		rm -rf "$prefix"
		step micromamba create -q -y -p "$prefix" -c conda-forge "$1" >&2 || return
		touch "$prefix/.complete"
	fi
	echo "$prefix/bin"
}
