"""The value layer: gives small device tensors their true values, although no kernel runs.

install.py           puts a wrapper in front of each CUDA operator
operator.py          what they share
wrapper.py           the usual wrapper: runs the operator on the CPU too, if its inputs are known
special_wrappers.py  those of operators that must answer even if their inputs are not known
made_up.py           what they take unknown data to be
recipes.py           how a random or a large tensor was made, for when it is read
deferring.py         which calls get such a recipe
store.py             reads and writes a device tensor's bytes, and how certain they are
signature.py         which arguments an operator reads and writes
shortcut.py          C++ that takes most calls past all this Python
"""
