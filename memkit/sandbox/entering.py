"""Puts this process, and all that it starts, into the best sandbox that the kernel allows."""

import os
import queue
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from memkit.common.cache import cache_root
from memkit.integrations import libraries
from memkit.sandbox.calls import FILE_CHANGES, NETWORK, Action, Answer, Call, Listener
from memkit.sandbox.certificates import Certificates
from memkit.sandbox.files import FileGuard
from memkit.sandbox.network import NetworkGuard, open_sockets
from memkit.sandbox.overlay import Overlays, can_overlay
from memkit.sandbox.policy import Policy, Protection, Storage
from memkit.sandbox.proxy import Proxy


class NoProtectionError(Exception):
    pass


def enter_sandbox(policy: Policy, inherited: Mapping[str, str]) -> dict[str, str]:
    """Call it before any thread is started. Returns the variables that the job needs there."""
    overlays = files = network = None
    actions: set[Action] = set()
    variables: dict[str, str] = {}
    if policy.guards_files:
        storage = _find_storage(policy)
        overlays = Overlays(policy, storage, open_sockets(policy)) if storage else None
        overlays = overlays if overlays and overlays.trees else None
        files, actions = FileGuard(policy, overlays), {*FILE_CHANGES}
        if overlays is None or not overlays.has_every_id:
            actions.add(Action.ENTER if overlays else Action.READ)
        policy.note(Protection.OVERLAY if overlays else Protection.GUARD)
    if policy.guards_network:
        network, variables = guard_network(policy, inherited)
        network.on_new_file = files.note_new if files else network.on_new_file
        actions |= NETWORK

    def judge(call: Call) -> Answer | Path:
        guard = network if call.action in NETWORK else files
        return guard.judge(call) if guard and call.thread != os.getpid() else Answer.GO_AHEAD

    def serve() -> None:
        listener = handover.get()
        while True:
            listener.answer_one(judge)

    if actions:
        handover: queue.SimpleQueue[Listener] = queue.SimpleQueue()
        threading.Thread(target=serve, daemon=True).start()
        try:
            handover.put(Listener(actions))
        except OSError as error:
            if network or not overlays:
                raise NoProtectionError(
                    _refusal(error, has_overlays=bool(overlays or not files))
                ) from None
            overlays.make_the_rest_read_only()
    return variables


def guard_network(
    policy: Policy, inherited: Mapping[str, str]
) -> tuple[NetworkGuard, dict[str, str]]:
    """And the variables with which the job's clients trust the proxy, or do without a server."""
    certificates = Certificates(policy.folder, inherited)
    variables = dict(certificates.variables)
    for library in libraries():
        variables |= library.offline(inherited, policy.allows)
    return NetworkGuard(policy, Proxy(policy, certificates)), variables


def _refusal(error: OSError, has_overlays: bool) -> str:
    what, options = "the network cannot be guarded", "--allow-network all"
    if not has_overlays:
        what, options = (
            "neither your files nor the network can be guarded",
            f"--allow-writes / {options}",
        )
    return (
        f"{what} here, for want of seccomp's user notification ({error.strerror}). To run without "
        f"that, with trackers and uploads off and on a copy of your files, pass {options}"
    )


def _find_storage(policy: Policy) -> Path | None:
    """For the overlays' changes. NFS cannot hold them, nor can a container's own overlay."""
    if can_overlay(policy.folder / "layers"):
        return policy.folder / "layers"
    for place in (cache_root(), Path("/dev/shm")):
        with suppress(OSError):
            storage = Path(tempfile.mkdtemp(prefix="memkit-", dir=place)).resolve()
            policy.note(Storage(storage))
            if can_overlay(storage):
                return storage
    return None
