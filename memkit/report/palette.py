"""One colour for each kind, in every picture. Okabe and Ito chose them for colour-blind eyes."""

from memkit.records.attribution import KINDS

BLUE, SKY, GREEN, ORANGE = "#0072b2", "#56b4e9", "#009e73", "#e69f00"
VERMILION, PURPLE, YELLOW, GREY, DARK = "#d55e00", "#cc79a7", "#f0e442", "#bbbbbb", "#555555"

SAND, TEAL = "#ddcc77", "#44aa99"  # two of Paul Tol's
KIND_COLOURS = dict(
    zip(
        KINDS,
        (BLUE, SKY, PURPLE, GREEN, ORANGE, VERMILION, SAND, TEAL, YELLOW, GREY, DARK),
        strict=True,
    )
)
COMPONENT_COLOURS = (BLUE, SKY, PURPLE, GREEN, VERMILION, YELLOW, GREY, ORANGE, DARK)
# From the bottom of a stack up: what stays comes before what comes and goes.
STACKING = (
    *("parameters", "buffers", "library_workspace", "other", "optimizer_state", "gradients"),
    *("transfer_buffers", "autocast_cache", "activations", "temporaries", "allocator_padding"),
)
