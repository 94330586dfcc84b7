"""Refusing the system calls that namespaces do not confine."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from patchkiln_sandbox.api import SandboxUnavailable

T = TypeVar("T")


class Architecture(NamedTuple):
    audit: int
    socket: int  # refused for AF_VSOCK, which reaches a virtual machine's host from any network namespace
    # add_key, request_key and keyctl reach the caller's keyrings. io_uring_setup is a way round this filter.
    refused: tuple[int, ...]


ARCHITECTURES = {
    "x86_64": Architecture(0xC000003E, 41, (248, 249, 250, 425)),
    "aarch64": Architecture(0xC00000B7, 198, (217, 218, 219, 425)),
}
LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06  # classic BPF
NUMBER, AUDIT, FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
ALLOW, REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM
X32_CALLS = 0x40000000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_SET_NO_NEW_PRIVS = 22, 2, 38


def architecture() -> Architecture:
    machine = os.uname().machine
    if machine not in ARCHITECTURES:
        raise SandboxUnavailable(f"The bubblewrap sandbox does not run on {machine}. Use a Docker engine.")
    return ARCHITECTURES[machine]


def filtered(spawn: Callable[[], T]) -> T:
    """Start a process under the filter, from a thread that then ends: a filter binds one thread and its children.

    bwrap's --seccomp would miss the commands that enter the sandbox later.
    """

    def in_thread() -> T:
        program = _program(architecture())
        instructions = ctypes.create_string_buffer(program)
        header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
        prctl = ctypes.CDLL(None, use_errno=True).prctl
        prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
        if prctl(PR_SET_NO_NEW_PRIVS, 1, None, 0, 0) or prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0):
            raise OSError(ctypes.get_errno(), "the kernel refused a seccomp filter")
        return spawn()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_thread).result()


def _program(calls: Architecture) -> bytes:
    refuse, allow = (RETURN, 0, 0, REFUSE), (RETURN, 0, 0, ALLOW)
    # Each test says how many instructions to skip if it holds, and how many if not.
    steps = [(LOAD, 0, 0, AUDIT), (IF_EQUAL, 1, 0, calls.audit), refuse]
    steps += [(LOAD, 0, 0, NUMBER), (IF_AT_LEAST, 0, 1, X32_CALLS), refuse]
    for number in calls.refused:
        steps += [(IF_EQUAL, 0, 1, number), refuse]
    steps += [(IF_EQUAL, 1, 0, calls.socket), allow]
    steps += [(LOAD, 0, 0, FIRST_ARGUMENT), (IF_EQUAL, 0, 1, socket.AF_VSOCK), refuse, allow]
    return b"".join(struct.pack("HBBI", *step) for step in steps)
