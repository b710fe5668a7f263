"""Runs a command on a kernel that seems to lack something: restricted.py WHAT COMMAND..."""

import errno
import os
import platform
import sys

from memkit.sandbox.calls import ALLOW, FAIL, IF_EQUAL, LOAD, RETURN, install_filter

UNSHARE, SECCOMP = {"x86_64": (272, 317), "aarch64": (97, 277)}[platform.machine()]
REFUSED = {"namespaces": [UNSHARE], "seccomp": [SECCOMP], "both": [UNSHARE, SECCOMP]}

program = [(LOAD, 0, 0, 0)]
for number in REFUSED[sys.argv[1]]:  # as Docker's default profile refuses the first
    program += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | errno.EPERM)]
install_filter([*program, (RETURN, 0, 0, ALLOW)])
os.execvp(sys.argv[2], sys.argv[2:])
