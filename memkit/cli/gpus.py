"""List the GPUs that the null backend can play."""

import argparse

from memkit.catalog.gpus import DEFAULT_GPU, gpu_profiles
from memkit.common.sizes import format_bytes
from memkit.report.terminal import render_table, wrap


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(options: argparse.Namespace) -> int:
    cards = gpu_profiles()
    rows = [
        [
            c.key,
            c.name,
            c.capability,
            str(c.multiprocessors),
            *map(format_bytes, (c.memory, c.context)),
        ]
        for c in cards
    ]
    header = ["gpu", "name", "capability", "SMs", "memory", "context"]
    print(render_table("GPU profiles", header, rows, left=(0, 1)))
    notes = (
        "\nmemory: the total that CUDA reports. context: the part allowed for the CUDA context.\n"
        f"The default is {DEFAULT_GPU}. Give any card another size like this: rtx4090:48GiB.\n"
        "Names such as 4090 and Tesla T4 work too; of a card's two sizes, the larger is taken.\n"
        "v100 needs a torch built with CUDA 12.6.\n\nSources"
    )
    print(wrap(notes))
    for card in cards:
        print(wrap(f"{card.key}: {card.source}"))
    return 0
