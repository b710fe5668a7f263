"""What a job may touch: nothing that it makes up reaches the user's folders or another program.

policy.py          what is real, and the journal of what happened
supervisor.py      the process between the caller and a command
entering.py        chooses the protection that the kernel allows
overlay.py         mounts in front of each writable tree, which take the command's writes
calls.py           has the kernel ask before each system call that could change something
files.py           answers it for files that no overlay covers
network.py         answers it for sockets, and leads connections to the proxy
proxy.py           passes on what only reads, and refuses the rest
holding_back.py    after the run: takes away what the job wrote, also if memkit was killed
function_guard.py  the part of all this that a function under `measure` gets
checkpoints.py     diverts such a function's checkpoints

Only the last imports torch.
"""
