"""The cards, optimizers and models that memkit knows, and how people spell them."""
