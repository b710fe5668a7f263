"""A command's view of the file system, in which nothing that was there before can be lost.

record.py        what a view is given, and the journal that it leaves
caches.py        the folders that libraries download and compile into
entering.py      chooses between the next three
overlay.py       mounts in front of each writable tree, which take the command's writes
calls.py         has the kernel ask before each system call that would change a file
guard.py         answers it, for all that no overlay covers
function_guard.py answers it for a function, which has no view
contents.py      tells logs and plots from what may be weights
settling.py      after the run: puts new logs in place, and holds back the rest
earlier_runs.py  remembers those logs, which the next run may replace
clearing.py      removes the rest, also after a kill

None of it imports torch.
"""
