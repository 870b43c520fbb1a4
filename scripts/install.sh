# shellcheck shell=bash disable=SC2154 # scripts/setup, which sources this, sets root and tools.
# How scripts/setup installs things: through apt, pip and conda.

rattler_package=py-rattler==0.30.0
wanted=()

say() { echo "setup: $*" >&2; }
fail() {
    say "$@"
    exit 1
}

has_command() { command -v "$1"; }
# Not through a pipe, whose writer dies of SIGPIPE if the compiler is done first.
has_header() { ${CC:-cc} -E - <<<"#include <$1>"; }
has_library() { grep -F "$1 " <(PATH=$PATH:/sbin ldconfig -p); }

# want PACKAGE PROBE...: notes a system package for install_wanted if the probe command fails.
want() {
    "${@:2}" &>/dev/null || wanted+=("$1")
}

want_python() {
    want python3-venv python3 -c "import ensurepip"
    want ca-certificates compgen -G "/etc/ssl/certs/*"
}

install_wanted() {
    ((${#wanted[@]})) || return 0
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    local by_hand="apt-get update && apt-get install ${wanted[*]}"
    has_command apt-get >/dev/null ||
        fail "this system has no apt-get. Install its equivalents of these Debian packages," \
            "then try again: ${wanted[*]}"
    if [[ $(id -u) != 0 ]]; then
        has_command sudo >/dev/null ||
            fail "packages are missing and there is no sudo. Run as root: $by_hand"
        apt=(sudo "${apt[@]}")
    fi
    say "installing with apt: ${wanted[*]}"
    # One unreachable third-party source fails the update, but need not stop the installation.
    "${apt[@]}" update || say "apt-get update failed; trying the package lists at hand"
    "${apt[@]}" install -y --no-install-recommends "${wanted[@]}" >/dev/null ||
        fail "apt could not install the packages. Run as root: $by_hand"
    wanted=()
}

# A folder's stamp is written last and names the folder, whose files hold absolute paths. So an
# interrupted installation, a changed pin and a moved folder all lead to a fresh one. A link to the
# folder does not.
stamp_of() { echo "$(cd -P "$1" && pwd)" "${@:2}"; }
is_current() { [[ -f $1/.installed && $(<"$1/.installed") == "$(stamp_of "$@")" ]]; }
mark_current() { stamp_of "$@" >"$1/.installed"; }

# python_venv FOLDER REQUIREMENTS: makes a virtual environment from a requirements file's text.
python_venv() {
    is_current "$@" && return
    want_python
    install_wanted
    say "installing with pip into $1: $(grep -v '^#' <<<"$2" | xargs -d '\n')"
    python3 -m venv --clear "$1" || fail "python3 could not make a virtual environment in $1"
    echo "$2" >"$1/requirements.txt"
    "$1/bin/python" -m pip install -q --disable-pip-version-check -r "$1/requirements.txt" ||
        fail "pip could not install the packages. It needs Python 3.11 or later and access to PyPI."
    mark_current "$@"
}

conda_create() {
    local client
    for client in micromamba mamba conda; do
        if has_command $client >/dev/null; then
            $client create -y -q -p "$1" --override-channels -c conda-forge "${@:2}" >/dev/null
            return
        fi
    done
    python_venv "$tools/rattler" $rattler_package
    "$tools/rattler/bin/python" "$root/scripts/conda_create.py" "$1" "$tools/cache" "${@:2}"
}

# conda_prefix FOLDER SPEC...: installs conda-forge packages into a folder of their own.
conda_prefix() {
    is_current "$@" && return
    say "installing from conda-forge into $1: ${*:2}"
    rm -rf "$1"
    mkdir -p "$tools"
    conda_create "$@" ||
        fail "could not install ${*:2} from conda-forge for $(uname -sm). Check the network;" \
            "docs/building.md tells how to use tools of your own instead."
    mark_current "$@"
}
