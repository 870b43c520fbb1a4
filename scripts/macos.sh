# shellcheck shell=bash disable=SC2154 # scripts/setup, which sources this, has sourced install.sh.
# What scripts/setup does on macOS, whose bash is 3.2. Packages come through Homebrew, and Metal
# needs none.

has_formula() { brew list --versions "$1"; }

set_up_macos() {
    [[ $1 == nvrtc ]] && return # A Mac has no CUDA.
    [[ $1 == build || $1 == demo || $1 == test ]] ||
        fail "on macOS the tasks are build, demo and test; the others need Linux"
    has_header stdio.h &>/dev/null ||
        fail "there is no C compiler. Run xcode-select --install, then try again."
    want cmake has_command cmake
    want ninja has_command ninja
    has_header json-c/json_tokener.h &>/dev/null || want json-c has_formula json-c
    if [[ $1 == test ]] && ! has_header cmocka.h &>/dev/null; then want cmocka has_formula cmocka; fi
    ((${#wanted[@]})) || return 0
    has_command brew >/dev/null ||
        fail "this Mac has no Homebrew. Install it, or else these in another way: ${wanted[*]}"
    say "installing with Homebrew: ${wanted[*]}"
    brew install --quiet "${wanted[@]}" || fail "Homebrew could not install: ${wanted[*]}"
}
