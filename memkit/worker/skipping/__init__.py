"""Fast-forwarding: the script runs to its end, and calls that can set no new peak are skipped.

docs/whole-job.md has the method.

forwarder.py   runs or skips each call of a model
situations.py  sorts calls by all that could change their memory
real_calls.py  follows one that runs through its backward
history.py     the calls that have run in one situation, and whether one of them covers a new one
dimensions.py  the sizes of a call's outputs, from those of its inputs
shadow.py      the memory that skipped calls would hold, and where that may have hidden a peak
arguments.py   what a call is given
model_state.py what else, in a model, could change the memory of a call
outputs.py     stand-ins for a call's outputs, and for its graph
updates.py     skips an optimizer's step
"""
