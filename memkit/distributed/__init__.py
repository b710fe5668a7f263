"""Several ranks without their cards: which ones run, their process group, and their launchers."""
