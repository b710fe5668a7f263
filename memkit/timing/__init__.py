"""How long a step's counted work would take on a card. Nothing here imports torch."""
