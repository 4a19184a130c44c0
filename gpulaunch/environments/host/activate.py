"""What `source bin/activate` or `conda activate` would do, as variables."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path

from ...base.rpc import RemoteError
from ...cluster.facts import WorkloadPython
from ...cluster.host.activation import activated, is_search_path
from ..messages import BUNDLED_LIBRARIES, INSPECTION_TIMEOUT, OWN_CERTIFICATES, EnvironmentDetails

_CERTIFICATES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch
    "/etc/pki/tls/certs/ca-bundle.crt",  # Red Hat, Amazon Linux
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Newer Fedora
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",
)
_TERMINALS = "/etc/terminfo:/lib/terminfo:/usr/share/terminfo"
_OF_THE_SHELL = {"_", "PWD", "OLDPWD", "SHLVL", "LC_CTYPE"}
_ACTIVATE = """
for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script" >&2; done
exec "$0" -I -S -c 'import json, os; print(json.dumps(dict(os.environ)))'
"""


def activate(executable: str, variables: dict[str, str]) -> WorkloadPython:
    """For the environment of this Python, with these variables besides."""
    prefix = Path(executable).parents[1]
    env = {"PATH": str(prefix / "bin"), "_GPULAUNCH_PREFIX": str(prefix), **variables}
    if (prefix / "pyvenv.cfg").exists():
        env["VIRTUAL_ENV"] = str(prefix)
    if (prefix / "conda-meta").is_dir():
        env = _activate_conda(prefix, executable, env)
    return WorkloadPython(executable=executable, env=env)


def activate_sent(prefix: Path, details: EnvironmentDetails) -> WorkloadPython:
    """For what has been built in the cache."""
    variables = details["variables"].copy()
    if details["extends"]:
        variables["PATH"] = f"{os.path.dirname(details['extends'])}:{prefix}/bin"
        if (prefix / "lib").exists():
            variables["PYTHONPATH"] = f"{prefix}/lib"
        return activate(details["extends"], variables)
    python = activate(str(prefix / "bin/python"), variables)
    if details["bundled_certificates"] is not None:
        python["env"]["LD_LIBRARY_PATH"] = BUNDLED_LIBRARIES
        python["defaults"] = _for_bundled_libraries(prefix, details["bundled_certificates"])
    return python


def _for_bundled_libraries(prefix: Path, certificates: str) -> dict[str, str]:
    """OpenSSL and ncurses look for their data where the controller's distribution has it."""
    defaults = {"TERMINFO_DIRS": f"{_TERMINALS}:{prefix}/base/terminfo"}
    found = filter(os.path.isfile, (certificates, *_CERTIFICATES, str(prefix / OWN_CERTIFICATES)))
    chosen = next(found, certificates)
    if chosen != certificates:
        defaults["SSL_CERT_FILE"] = chosen
    return defaults


def _activate_conda(prefix: Path, python: str, variables: dict[str, str]) -> dict[str, str]:
    env = {**variables, "CONDA_PREFIX": str(prefix), "CONDA_DEFAULT_ENV": str(prefix)}
    for file in sorted(prefix.glob("etc/conda/env_vars.d/*")):
        env |= json.loads(file.read_bytes())
    state = prefix / "conda-meta/state"
    if state.exists():
        env |= json.loads(state.read_bytes()).get("env_vars", {})
    if not any(prefix.glob("etc/conda/activate.d/*.sh")):
        return env
    command = [shutil.which("bash") or "sh", "-c", _ACTIVATE, python]
    before = activated(WorkloadPython(executable=python, env=env), os.environ, {})
    try:
        done = subprocess.run(command, env=before, capture_output=True, timeout=INSPECTION_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise RemoteError("the conda environment's activation scripts did not finish") from None
    if done.returncode:
        evidence = done.stderr.decode(errors="replace").splitlines()[-12:]
        raise RemoteError("the conda environment's activation scripts failed", "", evidence)
    for name, value in json.loads(done.stdout).items():
        if before.get(name) != value and name not in _OF_THE_SHELL:
            inherited = os.environ.get(name) if is_search_path(name) else None
            env[name] = value.replace(f":{inherited}", "") if inherited else value
    return env
