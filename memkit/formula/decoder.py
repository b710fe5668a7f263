"""A decoder's shape: how many parameters it has, and what its layers keep for backward."""

from dataclasses import dataclass

# How many tensors of the MLP's width it keeps. A gated one has gate, up, activation and product.
_KEPT_BY_A_GATED_MLP = 4
# One of two matrices has the activation's input and output. ReLU needs only its output, and
# transformers spells "gelu_new" out in several operations, which keep three more.
_KEPT_BY_A_PLAIN_MLP = 2
_KEPT_BY_ACTIVATION = {"relu": 1, "gelu_new": 5}


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    shared_width: int  # of the MLP that every token passes through as well
    layers: frozenset[int]  # the others have the decoder's own MLP


@dataclass(frozen=True)
class Layer:
    """In elements. Tensor parallelism splits `matrices` and `kept_per_token`."""

    matrices: int
    replicated: int
    kept_per_token: int
    cost: int  # by which nanotron shares layers out among pipeline stages


@dataclass(frozen=True, kw_only=True)
class Decoder:
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    num_layers: int
    vocab_size: int
    intermediate_size: int
    tie_word_embeddings: bool
    gated_mlp: bool = True
    activation: str | None = None
    learned_positions: int = 0  # rows of their table
    longest_sequence: int | None = None  # rotary positions have no end
    experts: Experts | None = None

    def layer(self, index: int) -> Layer:
        """Biases, and norms beyond two, are left out."""
        h, experts, matrices = self.hidden_size, self.experts, 3 if self.gated_mlp else 2
        attention = 2 * self.head_dim * (self.num_attention_heads + self.num_key_value_heads)
        width = used_width = self.intermediate_size
        router = routed = 0
        if experts and index in experts.layers:
            width = experts.count * experts.width + experts.shared_width
            used_width = experts.per_token * experts.width + experts.shared_width
            router = experts.count * h
            # Each chosen expert keeps its own copy of the token, and its output for the router.
            routed = 2 * experts.per_token * h
        return Layer(
            matrices=h * (attention + matrices * width),
            replicated=2 * h + router,
            kept_per_token=6 * h + attention + self._kept_by_mlp() * used_width + routed,
            cost=h * (4 * self.num_attention_heads * self.head_dim + matrices * used_width),
        )

    def _kept_by_mlp(self) -> int:
        if self.gated_mlp:
            return _KEPT_BY_A_GATED_MLP
        return _KEPT_BY_ACTIVATION.get(self.activation or "", _KEPT_BY_A_PLAIN_MLP)
