import pytest

from memkit.catalog.gpus import find_gpu, gpu_profiles
from memkit.common.words import AssumedWarning


def test_every_card_has_a_source_and_room_beside_its_context():
    for card in gpu_profiles():
        assert card.source.startswith("http")
        assert 0 < card.context < card.memory / 20


def test_every_card_has_rates_for_just_the_dtypes_that_its_generation_computes():
    first_sm = {"fp32": 0, "fp16": 70, "tf32": 80, "bf16": 80, "fp8": 89}
    for card in gpu_profiles():
        assert set(card.rates.flops) == {d for d, sm in first_sm.items() if card.sm >= sm}
        assert card.rates.memory_bandwidth > card.rates.host_bandwidth
        assert {source[:8] for source in card.rates.sources} == {"https://"}


def test_rates_are_in_flops_and_bytes_a_second():
    rates = find_gpu("a100-80gb").rates
    assert (rates.flops["bf16"], rates.memory_bandwidth) == (312 * 10**12, 2039 * 10**9)
    assert (rates.host_bandwidth // 10**8, rates.peer_bandwidth) == (315, 300 * 10**9)
    assert find_gpu("t4").rates.peer_bandwidth is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("4090", "rtx4090"),
        (" RTX 4090 24GB", "rtx4090"),
        ("A100_40GB", "a100-40gb"),
        ("a10040gb", "a100-40gb"),
        ("A100 80G", "a100-80gb"),
        ("H100 SXM5", "h100"),
        ("NVIDIA A10", "a10"),
        ("nvidia a10g", "a10g"),
        ("nvidia-tesla-t4", "t4"),
        ("4070", "rtx4070"),
        ("4070Ti", "rtx4070ti"),
        ("4070tisuper", "rtx4070ti-super"),
        ("4060 Ti 8 GB", "rtx4060ti-8gb"),
        ("RTX A6000", "a6000"),
        ("6000 Ada", "rtx6000ada"),
        ("GPU 0: NVIDIA L4 (UUID: GPU-1f2e-3d)", "l4"),
        ("Tesla T4:8GiB", "t4:8GiB"),
    ],
)
def test_a_name_is_understood_as_people_type_it(typed, key):
    assert find_gpu(typed).key == key


@pytest.mark.filterwarnings("error")
def test_every_card_is_found_by_its_key_and_by_what_nvidia_smi_prints():
    names = [card.name for card in gpu_profiles()]
    for card in gpu_profiles():
        assert find_gpu(card.key) == card
        assert names.count(card.name) > 1 or find_gpu(card.name) == card


@pytest.mark.parametrize(
    ("typed", "key", "said"),
    [
        ("A100", "a100-80gb", "could also mean a100-40gb$"),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx4060ti-16gb", "could also mean rtx4060ti-8gb$"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb", "which is the NVIDIA A100-SXM4-40GB"),
        ("Tesla V100-SXM2-16GB", "v100", "on another board"),
    ],
)
def test_what_is_assumed_is_said(typed, key, said):
    with pytest.warns(AssumedWarning, match=said):
        assert find_gpu(typed).key == key


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "from rtx4090, or"),
        ("RTX 4090 D", "from rtx4090, or"),
        ("3090 Ti", "from rtx3090, or"),
        ("NVIDIA H100 NVL", "from h100, or"),
        ("Quadro RTX 6000", "from rtx6000ada, or"),
        ("RTX 6000", "from rtx6000ada, or"),
        ("A100-SXM4-40GB MIG 1g.5gb", "from a100-40gb, a100-80gb, or"),
        ("Tesla V100-SXM2-32GB", "as in 'v100:32GiB'"),
        ("RTX 3060 8GB", "as in 'rtx3060:8GiB'"),
        ("NVIDIA L40", "from t4, v100"),
        ("GH200", "from t4, v100"),
        ("NVIDIA", "from t4, v100"),
    ],
)
def test_another_card_is_not_taken_for_a_listed_one(typed, hint):
    with pytest.raises(ValueError, match=hint):
        find_gpu(typed)


def test_a_custom_size_changes_only_the_memory():
    card = find_gpu("rtx4090:48 GiB")
    assert (card.key, card.memory, card.sm) == ("rtx4090:48GiB", 48 * 2**30, 89)


@pytest.mark.parametrize(
    ("text", "hint"),
    [("t4:48", "CUDA context"), ("t4:lots", "not a size")],
)
def test_a_bad_size_says_what_would_do(text, hint):
    with pytest.raises(ValueError, match=hint):
        find_gpu(text)
