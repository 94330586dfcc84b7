"""Diffs, diffstats and searches, with output of a bounded size."""

import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from patchkiln.errors import BadRequest, Fault
from patchkiln.git.objects import Objects
from patchkiln.git.process import GitFailed
from patchkiln.results import DiffStat
from patchkiln.tree import ChangedLines

TIMEOUT = 60.0
MATCH_BYTES = 1000  # of one matching line, so that a minified file does not fill the answer
MAX_ARGUMENT_BYTES = 100_000
HUNK_HEADER = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.M)
BAD_ARGUMENT = re.compile(r"-e option|pathspec|outside repository|pcre2|Invalid path", re.I)


def diffstat(objects: Objects, old: str, new: str) -> DiffStat:
    lines = objects.numstat(objects.commit(old).tree, objects.commit(new).tree)
    counts = [line.split(b"\t") for line in lines if not line.startswith(b"-")]  # "-" is a binary file's count
    insertions, deletions = (sum(int(count[column]) for count in counts) for column in (0, 1))
    return DiffStat(files=len(lines), insertions=insertions, deletions=deletions)


def diff(objects: Objects, old: str, new: str, paths: Sequence[str], limit: int, first: Sequence[str] = ()) -> str:
    """The files in `first` come before the others, in that order."""
    command = ["diff-tree", "-r", "-p", "-M", *(objects.commit(oid).tree for oid in (old, new))]
    with ExitStack() as stack:
        if first:
            order = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0))
            order.write(b"".join(re.sub(rb"[][*?#\\]", rb"\\\g<0>", os.fsencode(path)) + b"\n" for path in first))
            command.insert(1, f"-O{order.name}")
        return _run_bounded(objects, command, paths, limit, width=limit + 1)


def hunks(objects: Objects, old_blob: str, new_blob: str) -> list[ChangedLines]:
    options = ("--unified=0", "--text", "--histogram", "--ignore-all-space")
    hunks = []
    for header in HUNK_HEADER.findall(objects.cache.git("diff", *options, old_blob, new_blob, "--")):
        old_start, old_size, new_start, new_size = (int(number or 1) for number in header)
        # Git numbers an empty side by the line before it.
        old_start, new_start = old_start + (not old_size), new_start + (not new_size)
        hunks.append(ChangedLines(range(old_start, old_start + old_size), range(new_start, new_start + new_size)))
    return hunks


def grep(
    objects: Objects,
    commit: str,
    pattern: str,
    paths: Sequence[str],
    fixed: bool,
    ignore_case: bool,
    limit: int,
    *,
    context: int = 0,
    files_only: bool = False,
) -> str:
    tree = objects.commit(commit).tree
    options = ["-F" if fixed else "-P", *(["-i"] if ignore_case else [])]
    options += ["-l"] if files_only else [f"-C{context}"]
    if "$" in pattern and not fixed:
        pattern = f"(*ANYCRLF){pattern}"  # else `$` matches at the end of no line in a CRLF file
    command = ["grep", "-I", "-n", *options, "-e", pattern, tree]
    return _run_bounded(objects, command, paths, limit, width=MATCH_BYTES, prefix=f"{tree}:".encode())


def _run_bounded(
    objects: Objects, command: list[str], paths: Sequence[str], limit: int, width: int, prefix: bytes = b""
) -> str:
    """Git's output, cut at `limit` bytes. Each line loses `prefix` and is cut at `width` bytes."""
    args = [*command, "--", *filter(None, paths)]
    if re.search(r"[\0\ud800-\udc7f\udd00-\udfff]", "".join(args)):
        raise BadRequest("a pattern or path holds a NUL or is not valid Unicode")
    if len("".join(args).encode(errors="replace")) > MAX_ARGUMENT_BYTES:
        raise BadRequest(f"the pattern and paths are past {MAX_ARGUMENT_BYTES} bytes")
    git = objects.cache.ready()
    with tempfile.TemporaryFile() as stderr, git.start(*args, stdout=subprocess.PIPE, stderr=stderr) as process:
        assert process.stdout
        timer = threading.Timer(TIMEOUT, process.terminate)
        timer.start()
        try:
            output = _read_lines(process.stdout, limit, width, prefix)
            if len(output) > limit:
                process.terminate()
                kept = output[: output.rfind(b"\n", 0, limit) + 1 or limit].decode(errors="backslashreplace")
                return kept.removesuffix("\n") + f"\n[cut at {limit} bytes; name paths to see the rest]\n"
            status = process.wait()
        finally:
            timer.cancel()
        stderr.seek(0)
        failure = GitFailed(command[0], stderr.read())
    if status < 0:
        raise Fault(f"git {command[0]} was stopped; it may take {TIMEOUT:g} s at most")
    if status > 1 and BAD_ARGUMENT.search(failure.detail):
        raise BadRequest(f"bad pattern or path: {failure.detail.replace(str(objects.cache.path), '.')}")
    if status > 1 or "error: " in failure.detail:  # 1 is "no match", even when a file could not be read
        with objects.cache.watching():
            raise failure
    return output.decode(errors="backslashreplace")


def _read_lines(stream: IO[bytes], limit: int, width: int, prefix: bytes) -> bytearray:
    """Read until there is more than `limit`, with each line cut to `width`."""
    output = bytearray()
    while len(output) <= limit and (line := stream.readline(len(prefix) + width)):
        output += line.removeprefix(prefix)
        if not line.endswith(b"\n") and len(output) <= limit:
            output += b" [line cut]\n"
            while (rest := stream.readline(2**16)) and not rest.endswith(b"\n"):
                pass
    return output
