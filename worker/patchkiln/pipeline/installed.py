"""Read the dependencies that are installed in a draft's sandbox. This needs no `allow_exec`.

The script is fixed. The caller's path and pattern reach it only as the values of variables.
"""

import posixpath
import shlex
from contextlib import suppress
from dataclasses import replace

from patchkiln.errors import BadRequest
from patchkiln.jobs import steps
from patchkiln.jobs.job import JobOutcome, rejected
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.rules import CandidateUnderPolicy, check_request
from patchkiln.text import MAX_LINE_CHARS, MAX_WINDOW_LINES, numbered_window
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import ENV, REPO, ROOT

TIMEOUT = 60
_REFUSED = 3  # the script's exit status when it has printed why it gives nothing

# Where the installers of Python, Node, Go and Rust put packages, and then the image's own.
_FOLDERS = f"""
{ROOT}/{ENV}/lib/python*/site-packages "$project"/.venv/lib/python*/site-packages "$project"/node_modules
{ROOT}/{ENV}/lib/node_modules {ROOT}/{ENV}/go/pkg/mod {ROOT}/{ENV}/cargo/registry/src/*
/opt/patchkiln/tools /usr/local/lib/python3*/*-packages /usr/lib/python3/dist-packages /usr/lib/python3.*
""".split()

# Its output is "text" or the file's number of lines, and then what was asked for.
_SCRIPT = f"""
refuse() {{ printf '%s\\n' "$1"; exit {_REFUSED}; }}
if [ -z "$path" ]; then
    [ -z "$pattern" ] || refuse "Name the package to search in."
    echo text
    for folder in {" ".join(_FOLDERS)}; do
        [ -d "$folder" ] && echo "$folder/" && ls -p "$folder" | grep -v __pycache__ | tr '\\n' ' ' && echo
    done
    exit 0
fi
case $path in
/*) found=$path ;;
*) for folder in {" ".join(_FOLDERS)} {ROOT}/{REPO}; do
       for found in "$folder/$path" "$folder/$path.py"; do [ -e "$found" ] && break 2; done
   done ;;
esac
[ -e "$found" ] || refuse "Nothing is installed at $path. An empty path lists what is installed."
found=$(realpath -- "$found")
case $found/ in {ROOT}/{ENV}/* | {ROOT}/{REPO}/* | /opt/* | /usr/*) ;; *) refuse "$path is not a dependency." ;; esac
if [ -n "$pattern" ]; then
    problem=$(grep -E -e "$pattern" /dev/null 2>&1)
    [ $? = 1 ] || refuse "The pattern is not valid: $problem"
    echo text
    grep -rnHIsE -e "$pattern" -- "$found" | cut -b -300 | head -n 1000
elif [ -d "$found" ]; then
    printf 'text\\n%s/\\n' "$found"
    ls -Ap -- "$found"
else
    [ ! -s "$found" ] || LC_ALL=C grep -Iq '' -- "$found" || refuse "$path is a binary file."
    LC_ALL=C grep -ac '' -- "$found"
    tail -n "+$start" -- "$found" | head -n {MAX_WINDOW_LINES} | cut -b -{4 * MAX_LINE_CHARS + 1} | head -c 100000
fi
exit 0
"""
_MAX_TEXT = 16 << 10


def read_installed(context: Context, subject: CandidateUnderPolicy, step: steps.Installed) -> JobOutcome:
    """In a monorepo the environments are tried in turn, starting with those of the draft's own projects."""
    requests = context.checks.environments(check_request(context, subject))
    *others, last = [one for one in requests if one.policy.setup] or requests[:1]
    for request in others:
        with suppress(BadRequest):
            return _read(context, request, step)
    return _read(context, last, step)


def _read(context: Context, request: CheckRequest, step: steps.Installed) -> JobOutcome:
    # Neither is needed to read a package, and a draft that breaks the build may need to read one most.
    policy = request.policy.model_copy(update={"build": [], "services": {}})
    request = replace(request, policy=policy, emit=lambda _: None)
    values = {"path": step.path, "pattern": step.pattern or "", "start": str(step.start or 1)}
    values["project"] = posixpath.normpath(f"{ROOT}/{REPO}/{policy.folder}")
    variables = "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items())
    verdict = context.checks.execute(request, variables + _SCRIPT, TIMEOUT)
    if verdict.checks and verdict.checks[0].name == "exec" and verdict.checks[0].exit_code == _REFUSED:
        raise BadRequest(verdict.checks[0].log.strip())
    if verdict.reason:
        return rejected(verdict.reason, verdict.summary)
    kind, _, text = verdict.checks[0].log.partition("\n")
    if kind.isdigit():
        lines = text.removesuffix("\n").split("\n")
        text = numbered_window(lines, step.path, total=int(kind), start=step.start, end=step.end)
    elif len(text) > _MAX_TEXT:
        text = f"{text[:_MAX_TEXT]}\n[cut at {_MAX_TEXT} characters; name a folder further down]\n"
    if "\ufffd" in text:
        text += "[\ufffd may stand for bytes that are not UTF-8]\n"
    return JobOutcome(status="unchanged", text=text)
