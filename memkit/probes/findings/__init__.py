"""Says why the memory at a peak is held, and what would free it, from what attribution recorded.

evidence.py       what the rules look at
rules.py          the list of them, and those that need only the blocks at the peak
holding.py        what holds memory that grows, and the cure that follows
unusual.py        what sets the peak's step apart, and savings that do nothing
surplus.py        memory that is held twice, or after its last use
growth.py         memory that grows in a loop
fragmentation.py  why more is reserved than allocated
"""
