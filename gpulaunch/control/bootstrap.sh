# Finds a Python on the host and becomes it. POSIX sh; the login's own input waits on fd 9.
# Given: setup, conda_env, python (stated), likely_python, python_flags, program, and
# export_variables(). Each `stage` line tells the controller what failed if nothing follows it.

stage() { printf '\n@gpulaunch stage %s\n' "$1"; }

from_home() {
    case $1 in "~/"*) printf %s "$HOME/${1#??}" ;; *) printf %s "$1" ;; esac
}

conda_roots() {
    printf '%s\n' "${MAMBA_ROOT_PREFIX:-$HOME/micromamba}" "$HOME/.local/share/mamba" "$HOME/.conda"
    for parent in "$HOME" /opt /usr/local; do
        for root in conda miniforge3 mambaforge miniconda3 miniconda anaconda3; do
            printf '%s\n' "$parent/$root"
        done
    done
}

# Where an environment of this name, or with this prefix, may be.
conda_prefixes() {
    case $1 in
        */*) printf '%s\n' "$1" ;;
        base) conda_roots ;;
        *)
            cat "$HOME/.conda/environments.txt" 2>/dev/null | while IFS= read -r known; do
                [ "${known##*/}" = "$1" ] && printf '%s\n' "$known"
            done
            conda_roots | while IFS= read -r root; do printf '%s\n' "$root/envs/$1"; done
            ;;
    esac
}

# A login without a terminal seldom has conda in its PATH, so look where it tends to be.
conda_programs() {
    printf '%s\n' "$CONDA_EXE" "$MAMBA_EXE" "$1/bin/conda" "$1/../../bin/conda"
    sed -n 's/^# cmd: \(\/[^ ]*\).*/\1/p' "$1/conda-meta/history" 2>/dev/null
    for name in conda mamba micromamba; do command -v $name; done
    sed -n "s/^ *export MAMBA_EXE=[\"']\([^\"']*\).*/\1/p" "$HOME/.bashrc" "$HOME/.zshrc" 2>/dev/null
    conda_roots | while IFS= read -r root; do
        printf '%s\n' "$root/bin/conda" "$root/bin/micromamba"
    done
    printf '%s\n' "$HOME/.local/bin/micromamba" "$HOME/bin/micromamba" /usr/local/bin/micromamba
}

conda_activation() {
    prefix=$(conda_prefixes "$1" | while IFS= read -r each; do
        [ -d "$each/conda-meta" ] && printf %s "$each" && break
    done)
    conda_programs "$prefix" | while IFS= read -r tool; do
        [ -f "$tool" ] && [ -x "$tool" ] || continue
        case ${tool##*/} in
            conda) "$tool" shell.posix activate "${prefix:-$1}" ;;
            *mamba) "$tool" shell activate --shell bash "${prefix:-$1}" ;;
            *) false ;;
        esac && break
    done
}

python_before=$(command -v python3)
if [ -n "$setup" ]; then
    stage setup
    eval "$setup" || exit
fi
if [ -n "$conda_env" ]; then
    stage conda
    activation=$(conda_activation "$(from_home "$conda_env")")
    [ -n "$activation" ] && eval "$activation"
    [ -n "$activation" ] && [ -d "$CONDA_PREFIX/conda-meta" ] || exit
    likely_python=$CONDA_PREFIX/bin/python
elif [ "$(command -v python3)" != "$python_before" ]; then
    likely_python=python3 # The setup has activated an environment.
fi

stage python
export_variables
if [ -n "$python" ]; then
    python=$(from_home "$python")
elif [ -x "$likely_python" ] || [ -n "$conda_env" ]; then
    python=$likely_python
else
    python=python3
fi
exec "$python" $python_flags -c "$program" <&9 9<&-
