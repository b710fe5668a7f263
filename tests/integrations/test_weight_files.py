import pytest
import torch

from memkit.integrations import weight_files
from memkit.integrations.weight_files import FROM_THE_HUB, outline_of

safetensors = pytest.importorskip("safetensors.torch")


def fetched(tensors, folder, is_of_a_model=False):
    """What a loader then gets, and the number of requests."""
    content, requests = safetensors.save(tensors), []

    def read(start, count):
        requests.append(count)
        return content[start : start + count]

    if (outline := outline_of(len(content), read, FROM_THE_HUB, is_of_a_model)) is None:
        return None, len(requests)
    weight_files.write_with_holes(folder / "file", outline)
    return safetensors.load_file(folder / "file"), len(requests)


@pytest.mark.parametrize(
    ("name", "shape", "is_left_out"),
    [
        ("lengths", [100_000], False),
        ("latents", [512, 512], False),
        ("weight", [100_000], False),  # of each sample
        ("sample_weight", [512, 512], False),
        ("weight", [512, 512], True),
        ("model.layers.3.mlp.experts.gate_up_proj", [4, 256, 256], True),
        ("decoder.fc.qweight", [512, 512], True),
    ],
)
def test_only_weights_are_left_out(name, shape, is_left_out, tmp_path):
    tensors, _ = fetched({name: torch.ones(shape)}, tmp_path)
    assert (tensors is not None) == is_left_out


def test_layers_of_one_shape_take_one_request_for_their_settings(tmp_path):
    tensors = {}
    for layer in range(40):
        rows = 2048 if layer == 39 else 1024
        tensors[f"layers.{layer}.fc.weight"] = torch.ones(rows, 512, dtype=torch.uint8)
        tensors[f"layers.{layer}.fc.weight.state"] = torch.tensor([rows // 256], dtype=torch.uint8)
    found, requests = fetched(tensors, tmp_path)
    assert requests == 2 + 2
    for name, tensor in tensors.items():
        assert torch.equal(found[name], tensor if name.endswith("state") else tensor * 0)


def test_a_read_that_fails_never_becomes_zeros():
    content = safetensors.save({"weight": torch.ones(512, 512), "steps": torch.tensor([7])})

    def read(start, count):
        if start > 8:
            raise OSError("429")
        return content[start : start + count]

    with pytest.raises(OSError, match="429"):
        outline_of(len(content), read, FROM_THE_HUB, True)


def test_no_loader_takes_a_stand_in_for_weights(tmp_path):
    file = tmp_path / "model.safetensors"
    weight_files.write_stand_in(file, weight_files.outline_for({"weight": torch.ones(512, 512)}))
    assert weight_files.is_stand_in(file) and b"NOT the weights" in file.read_bytes()
    for load in (safetensors.load_file, torch.load):
        with pytest.raises(Exception, match=r"(?i)header|load"):
            load(file)
