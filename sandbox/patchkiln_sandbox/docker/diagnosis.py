"""Trying the engine, for `patchkiln doctor`."""

from collections.abc import Callable
from contextlib import closing

import docker

from patchkiln_sandbox.api import Backend, Command, SandboxError, Spec
from patchkiln_sandbox.docker.engine import engine_errors

CONTROLLERS = {"memory": "MemoryLimit", "swap": "SwapLimit", "cpu": "CpuCfsQuota", "pids": "PidsLimit"}
PLAIN = "not on this engine, so each sandbox copies the whole tree; a rootful engine on Linux is faster"


def diagnose(api: docker.APIClient, backend: Backend, uses_overlay: Callable[[], bool]) -> list[tuple[str, bool, str]]:
    findings = []
    step = "Docker engine"
    try:
        with engine_errors("describe itself"):
            info = api.info()
        findings.append((step, True, f"{info['ServerVersion']}, with runtimes {', '.join(info['Runtimes'])}"))
        missing = ", ".join(name for name, key in CONTROLLERS.items() if not info.get(key))
        advice = f"turn on these cgroup controllers for the engine: {missing}"
        findings.append(("Limits", not missing, advice if missing else "memory, CPU, processes, disk, time and output"))

        step = "Default image"
        spec = Spec(backend.pin(None))
        findings.append((step, True, spec.image[:19]))

        step = "Sandbox"
        with closing(backend.open(spec)) as sandbox:
            [outcome] = sandbox.run([Command("echo >probe && echo >/tmp/probe && echo >~/probe", timeout=30)])
        findings.append((step, outcome.ok, "runs a command" if outcome.ok else outcome.log or outcome.ending))
        findings.append(("Copy-on-write", True, "in use" if uses_overlay() else PLAIN))
    except SandboxError as error:
        findings.append((step, False, str(error)))
    return findings
