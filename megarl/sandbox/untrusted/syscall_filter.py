"""A seccomp filter that refuses the system calls which get round namespaces and resource limits."""

import errno
import os
import socket
import struct

# Each pair of numbers is for these two machines.
MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_CLONE = (56, 220)
_SOCKET = (41, 198)
_REFUSED = {
    # In a user namespace of its own, a program could mount a disk without a limit.
    "unshare": (272, 97),
    "clone3": (435, 435),  # its flags are out of a filter's sight; the C library falls back on `clone`
    # These hold memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # These look into other processes, such as the one that holds the tests.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # No namespace hides the user's keyrings or the kernel's log.
    "keyctl": (250, 219),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "syslog": (103, 116),
    # These open large parts of the kernel, and io_uring bypasses the filter.
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
# Other families, such as a virtual machine's link to its host, are not confined to a network namespace.
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
_CLONE_NEWUSER = 0x10000000
_X32_CALLS = 0x40000000  # a second set of numbers on x86_64

_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16  # offsets in the kernel's `seccomp_data`
_LOAD, _RETURN, _EQUALS, _AT_LEAST, _HAS_BITS = 0x20, 0x06, 0x15, 0x35, 0x45  # classic BPF's opcodes


def compile_filter() -> bytes:
    """Returns the filter for this machine. A refused call fails as if the kernel lacked it."""
    machine = MACHINES.index(os.uname().machine)
    allow = _instruction(_RETURN, 0x7FFF0000)
    refuse = _instruction(_RETURN, 0x00050000 | errno.ENOSYS)
    first_argument = _instruction(_LOAD, _FIRST_ARGUMENT)
    on_clone = first_argument + _when(_HAS_BITS, _CLONE_NEWUSER, refuse) + allow
    on_socket = first_argument + b"".join(_when(_EQUALS, each, allow) for each in _SOCKET_FAMILIES) + refuse
    on_own_arch = [
        _instruction(_LOAD, _NUMBER),
        _when(_AT_LEAST, _X32_CALLS, refuse),
        *(_when(_EQUALS, numbers[machine], refuse) for numbers in _REFUSED.values()),
        _when(_EQUALS, _CLONE[machine], on_clone),
        _when(_EQUALS, _SOCKET[machine], on_socket),
        allow,
    ]
    return _instruction(_LOAD, _ARCH) + _when(_EQUALS, _AUDIT_ARCH[machine], b"".join(on_own_arch)) + refuse


def _when(comparison: int, value: int, instructions: bytes) -> bytes:
    return _instruction(comparison, value, skip_if_false=len(instructions) // 8) + instructions


def _instruction(opcode: int, value: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", opcode, 0, skip_if_false, value)
