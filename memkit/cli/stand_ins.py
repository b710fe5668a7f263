"""Get a model's folder from the hub without its weights, for a trainer that wants one on disk."""

import argparse
import fnmatch
import re
import sys
from pathlib import Path

from memkit.catalog.hub_configs import hub_errors
from memkit.catalog.models import HUB_PREFIX, model_key
from memkit.common.errors import missing_package
from memkit.common.sizes import format_bytes
from memkit.common.words import printable
from memkit.integrations.hub_files import HubFile
from memkit.integrations.weight_files import is_stand_in, write_stand_in

# These have no header that could be fetched alone.
_OTHER_WEIGHTS = re.compile(r".*\.(bin|pth?|ckpt|gguf|h5|msgpack|onnx|onnx_data|ot|tflite|pb)")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="its name on the Hugging Face Hub")
    add("files", nargs="*", metavar="FILE", help="only these; patterns such as 'unet/*' work")
    add("--to", type=Path, metavar="DIR", help="the folder to fill (default: the model's name)")
    add("--revision", help="a branch, a tag or a commit (default: main)")
    parser.epilog = (
        "Each safetensors file of weights becomes a stand-in of a few KiB, which only `memkit run` "
        "without a GPU can read. No file is replaced but an earlier stand-in."
    )


def run(options: argparse.Namespace) -> int:
    with missing_package("huggingface_hub", needed_by="a model from the hub"):
        import huggingface_hub as hub
    name = model_key(HUB_PREFIX + options.model.removeprefix(HUB_PREFIX)).removeprefix(HUB_PREFIX)
    folder: Path = (options.to or Path(name.rpartition("/")[2])).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; --to takes a folder")
    with hub_errors(name):
        names = _chosen(hub.list_repo_files(name, revision=options.revision), options.files, name)
        where = {"repo_id": name, "revision": options.revision}
        for file in names:
            target = folder / file
            if ".." in Path(file).parts or Path(file).is_absolute():
                continue
            if target.exists() and not is_stand_in(target):
                outcome = "kept as it is"
            elif _OTHER_WEIGHTS.fullmatch(file):
                outcome = "left out, as it has no header"
            elif file.endswith(".safetensors") and (outline := HubFile(file, where).outline(False)):
                write_stand_in(target, outline)
                outcome = f"a stand-in for {format_bytes(outline.size)}"
            else:
                hub.hf_hub_download(name, file, revision=options.revision, local_dir=folder)
                outcome = "downloaded"
            print(printable(f"{target}: {outcome}"), flush=True)
    print("To train for real, download the weights over the stand-ins.", file=sys.stderr)
    return 0


def _chosen(names: list[str], patterns: list[str], model: str) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ValueError(f"{model} has no file {pattern}; it has {', '.join(names[:12])}")
    return [n for n in names if any(fnmatch.fnmatch(n, each) for each in patterns or ["*"])]
