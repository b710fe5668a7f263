"""One colour for each kind, in every picture. Okabe and Ito chose them for colour-blind eyes."""

from memkit.records.attribution import KINDS

BLUE, SKY, GREEN, ORANGE = "#0072b2", "#56b4e9", "#009e73", "#e69f00"
VERMILION, PURPLE, YELLOW, GREY, DARK = "#d55e00", "#cc79a7", "#f0e442", "#bbbbbb", "#555555"

# Paul Tol's.
SAND, TEAL, WINE, OLIVE, INDIGO = "#ddcc77", "#44aa99", "#882255", "#999933", "#332288"
KIND_COLOURS = dict(
    zip(
        KINDS,
        (
            BLUE,
            SKY,
            PURPLE,
            GREEN,
            ORANGE,
            VERMILION,
            WINE,
            OLIVE,
            INDIGO,
            SAND,
            TEAL,
            YELLOW,
            GREY,
            DARK,
        ),
        strict=True,
    )
)
COMPONENT_COLOURS = (BLUE, SKY, PURPLE, GREEN, VERMILION, YELLOW, GREY, ORANGE, DARK)
# From the bottom of a stack up: what stays comes before what comes and goes.
STACKING = (
    *("parameters", "buffers", "library_workspace", "other", "optimizer_state", "gradients"),
    *("saved_state", "evaluation_buffers", "transfer_buffers", "autocast_cache"),
    *("second_order_graph", "activations", "temporaries", "allocator_padding"),
)
