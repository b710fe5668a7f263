"""Finds where a made-up value has chosen what the user's own code did.

numbers.py  what `item` returns for one: a number that tells when it is compared
source.py   what a test in the user's code chooses between
watch.py    puts the two together, and makes the caveats
"""
