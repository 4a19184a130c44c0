# Receives gpulaunch's own Python on a host that has none, with sh, head, tar and gzip alone.
# Given: _gl_portable (its name), and the functions and _gl_cache of find_python.sh.

_gl_can_run_agent() {
    "$1" -S -c 'import ctypes, ssl, sys, zlib; sys.exit(sys.version_info < (3, 10))' 2>/dev/null
}

# Unpacks into a directory of its own and tries it there, so that half a Python is never used.
_gl_receive_python() (
    umask 077
    mkdir -p "$_gl_cache/pythons" && cd "$_gl_cache/pythons" || _gl_fail cache
    staged=$(mktemp -d .staged.XXXXXX) || _gl_fail cache
    trap 'rm -rf "$staged"' EXIT
    trap exit HUP PIPE TERM
    echo '#!/bin/sh' >"$staged/test" && chmod +x "$staged/test" || _gl_fail cache
    "$staged/test" || _gl_fail noexec
    rm "$staged/test"

    glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null)
    free=$(df -Pk . | { read -r _; read -r _ _ _ kibibytes _; echo "$kibibytes"; })
    printf '\n@gpulaunch send %s,%s,%s\n' "$(uname -m)" "${glibc#glibc }" "$free"
    read -r size <&9 || exit
    _gl_stage unpack
    head -c "$size" <&9 | tar -xzmf - -C "$staged" || exit
    (_gl_use_portable "$staged" && "$_gl_python" -S -c 'import ctypes, ssl') || exit
    mv -T "$staged" "$_gl_portable" 2>/dev/null || [ -d "$_gl_portable" ] # Another login was faster.
)

_gl_choose_or_receive_python() {
    for _gl_python in "$_gl_likely_python" python3; do
        _gl_can_run_agent "$_gl_python" && return
    done
    (umask 077 && mkdir -p "$_gl_cache") && [ -O "$_gl_cache" ] || _gl_fail cache
    [ -d "$_gl_cache/pythons/$_gl_portable" ] || _gl_receive_python || exit
    _gl_use_portable "$_gl_cache/pythons/$_gl_portable"
}
