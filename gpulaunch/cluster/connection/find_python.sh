# Finds a Python on the host and becomes it. POSIX sh; the login's own input waits on fd 9.
# Given: _gl_setup, _gl_conda_env, _gl_python (stated), _gl_likely_python, _gl_flags, _gl_program,
# _gl_tag, _gl_cache, _gl_portable and _gl_export().
# The prefix keeps these clear of the user's own variables and functions.

# Tells the controller what has failed, if nothing follows.
_gl_stage() { printf '\n@gpulaunch stage %s\n' "$1"; }
_gl_fail() { _gl_stage "$1"; exit 1; }

_gl_from_home() {
    case $1 in "~/"*) printf %s "$HOME/${1#??}" ;; *) printf %s "$1" ;; esac
}

# The loader reads $ORIGIN as each program's own directory, so no other program gets these libraries.
_gl_use_portable() {
    export LD_LIBRARY_PATH="\$ORIGIN/../lib/gpulaunch${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    _gl_python=$1/bin/python3
}

_gl_conda_roots() {
    printf '%s\n' "${MAMBA_ROOT_PREFIX:-$HOME/micromamba}" "$HOME/.local/share/mamba" "$HOME/.conda"
    for parent in "$HOME" /opt /usr/local; do
        for root in conda miniforge3 mambaforge miniconda3 miniconda anaconda3; do
            printf '%s\n' "$parent/$root"
        done
    done
}

# Where an environment of this name, or with this prefix, may be.
_gl_conda_prefixes() {
    case $1 in
        */*) printf '%s\n' "$1" ;;
        base) _gl_conda_roots ;;
        *)
            _gl_conda_roots | while IFS= read -r root; do printf '%s\n' "$root/envs/$1"; done
            cat "$HOME/.conda/environments.txt" 2>/dev/null | while IFS= read -r known; do
                [ "${known##*/}" = "$1" ] && printf '%s\n' "$known"
            done
            ;;
    esac
}

# A login without a terminal seldom has conda in its PATH, so look where it tends to be.
_gl_conda_programs() {
    printf '%s\n' "$CONDA_EXE" "$MAMBA_EXE" "$1/bin/conda" "$1/../../bin/conda"
    sed -n 's/^# cmd: \(\/[^ ]*\).*/\1/p' "$1/conda-meta/history" 2>/dev/null
    for name in conda mamba micromamba; do command -v $name; done
    sed -n "s/^ *export MAMBA_EXE=[\"']\([^\"']*\).*/\1/p" "$HOME/.bashrc" "$HOME/.zshrc" 2>/dev/null
    _gl_conda_roots | while IFS= read -r root; do
        printf '%s\n' "$root/bin/conda" "$root/bin/micromamba"
    done
    printf '%s\n' "$HOME/.local/bin/micromamba" "$HOME/bin/micromamba" /usr/local/bin/micromamba
}

# The shell code that activates it, from the first program that knows how.
_gl_conda_code() {
    _gl_conda_programs "$1" | while IFS= read -r tool; do
        [ -f "$tool" ] && [ -x "$tool" ] || continue
        case ${tool##*/} in
            conda) code=$("$tool" shell.posix activate "$1") ;;
            *mamba) code=$("$tool" shell activate --shell bash "$1") ;;
            *) false ;;
        esac && printf %s "$code" && break
    done
}

_gl_activate() {
    _gl_prefix=$(_gl_conda_prefixes "$1" | while IFS= read -r each; do
        [ -d "$each/conda-meta" ] && printf %s "$each" && break
    done)
    _gl_code=$(_gl_conda_code "${_gl_prefix:-$1}")
    if [ -n "$_gl_code" ]; then
        eval "$_gl_code" >&2 9<&-
        [ -d "$CONDA_PREFIX/conda-meta" ] && return
    fi
    [ -n "$_gl_prefix" ] || _gl_fail no_environment
    _gl_fail no_conda
}

# Without a terminal nothing hangs up on us, so find out by writing whether the login is gone,
# and then end the login's own process group. Prints the watcher's pid.
_gl_watch_login() {
    (
        trap '' PIPE
        while sleep 1 2>&- && kill -0 $$ 2>&-; do echo >&2 || kill 0; done
    ) >/dev/null 9<&- &
    echo $!
}

# Tags what the setup and the activation start, so that `stop` finds it: see cluster/host/sweep.py. If the
# script gets no further, nobody else would end those processes.
_gl_set_tag() { ulimit -S -x "$1" 2>/dev/null || ulimit -S -w "$1" 2>/dev/null; }
_gl_end_tagged() {
    _gl_set_tag unlimited
    kill $(grep -ls "^Max file locks *$_gl_tag " /proc/[0-9]*/limits | cut -d/ -f3) 2>/dev/null
}
if [ -n "$_gl_setup$_gl_conda_env" ] && [ -n "$_gl_tag" ] && _gl_set_tag "$_gl_tag"; then
    export _GPULAUNCH_SETUP="$_gl_tag"
    trap _gl_end_tagged EXIT
fi

_gl_python_before=$(command -v python3)
if [ -n "$_gl_setup" ]; then
    _gl_stage setup
    _gl_watcher=$(_gl_watch_login)
    # The redirections also give us these descriptors back, whatever the setup does to them.
    eval "$_gl_setup" >&2 9<&-
    _gl_status=$? # Not with `||`, which would turn off a `set -e` in the setup.
    set +eux
    kill "$_gl_watcher"
    [ "$_gl_status" = 0 ] || { echo "exit status $_gl_status" >&2; exit 1; }
fi
if [ -n "$_gl_conda_env" ]; then
    _gl_stage conda
    _gl_activate "$(_gl_from_home "$_gl_conda_env")"
    _gl_likely_python=$CONDA_PREFIX/bin/python
elif [ "$(command -v python3)" != "$_gl_python_before" ]; then
    _gl_likely_python=python3 # The setup has activated an environment.
fi

_gl_stage env
_gl_export || exit

# As in files/host/cache.py.
[ -z "$_gl_cache" ] || _gl_cache=$_gl_cache/gpulaunch-$(id -u)
_gl_cache=${_gl_cache:-${XDG_CACHE_HOME:-.cache}/gpulaunch}
case $_gl_cache in /*) ;; *) _gl_cache=$HOME/${_gl_cache#"~/"} ;; esac

if [ -n "$_gl_python" ]; then
    _gl_python=$(_gl_from_home "$_gl_python")
elif [ -n "$_gl_portable" ] && ! { [ -n "$_gl_flags" ] && [ -x "$_gl_likely_python" ]; }; then
    _gl_choose_or_receive_python
elif [ -x "$_gl_likely_python" ] || [ -n "$_gl_conda_env" ]; then
    _gl_python=$_gl_likely_python
else
    _gl_python=python3
    if [ -n "$_gl_flags" ] && ! command -v python3 >/dev/null; then # One that was sent will do.
        for _gl_sent in "$_gl_cache"/pythons/*/bin; do
            [ -d "$_gl_sent" ] && _gl_use_portable "${_gl_sent%/bin}" && break
        done
    fi
fi
command -v -- "$_gl_python" >/dev/null || _gl_fail no_python
_gl_stage python
exec "$_gl_python" $_gl_flags -c "$_gl_program" <&9 9<&-
