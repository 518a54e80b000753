"""What a decoder is made of, layer by layer, in one spelling for every family."""

from dataclasses import dataclass

from jaxmm.models.rotary import Rotary


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm."""

    eps: float
    zero_centered: bool  # the checkpoint holds the weight minus one


@dataclass(frozen=True)
class NormNames:
    """A layer's norms, as its checkpoint names them. One that follows a branch is optional."""

    before_mixer: str = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are scaled by 1 + rate * log(1 + the whole periods before their position)."""

    rate: float
    period: int  # tokens


@dataclass(frozen=True)
class AttentionSpec:
    kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    qkv_bias: bool
    qk_norm: bool  # whether each head's query and key are normalised
    norm: NormSpec  # how they are
    output_gate: bool  # a sigmoid gate scales the heads' output
    fused: bool  # the checkpoint holds q, k and v as one tensor
    grouped: bool = False  # in which each KV head has its queries, its key and its value together
    adjacent_pairs: int = 0  # the rotary pairs, if the checkpoint has each as two neighbours
    query_growth: QueryGrowth | None = None
    window: int | None = None  # the most tokens that a query sees, with its own
    images_both_ways: bool = False  # an image's tokens also see its later ones
    shares_kv: bool = False  # it reads the pages of the last layer that has its window and a cache
    keys_as_values: bool = False  # one product gives both, before their norms
    norm_values: bool = False  # with no weight
    scale: float | None = None  # of the scores, if not one over the root of the head's size

    @property
    def products(self) -> str:
        """Which of the queries, keys and values have weights of their own."""
        if self.shares_kv:
            return "q"
        return "qk" if self.keys_as_values else "qkv"

    def divides_among(self, devices: int) -> bool:
        """Devices take whole query heads, and either take whole KV heads or share one."""
        if (self.kv_heads * self.group) % devices != 0:
            return False
        return self.kv_heads % devices == 0 or devices % self.kv_heads == 0


@dataclass(frozen=True)
class DeltaSpec:
    """Linear attention by the gated delta rule."""

    key_heads: int
    group: int  # value heads per key head
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    eps: float  # of the output's norm

    def divides_among(self, devices: int) -> bool:
        return self.key_heads % devices == 0


@dataclass(frozen=True)
class MLPSpec:
    inner: int
    fused: bool  # the checkpoint holds gate and up as one tensor
    gelu_gate: bool = False  # the tanh form of GELU, in place of SiLU


@dataclass(frozen=True)
class ExpertSpec:
    total: int
    chosen: int  # for each token
    inner: int
    shared_inner: int  # of an expert that every token uses; 0 if there is none
    normalised: bool  # whether the chosen experts' weights are scaled to sum to 1
    gelu_gate: bool = False


@dataclass(frozen=True)
class LayerSpec:
    """Layers with equal specs differ only in their weights' values, and are traced once."""

    mixer: AttentionSpec | DeltaSpec
    mlp: MLPSpec | ExpertSpec
    norm: NormSpec  # of each that is named
    norm_names: NormNames
    rotary: Rotary  # a delta-rule mixer does not use it

    @property
    def has_experts(self) -> bool:
        return isinstance(self.mlp, ExpertSpec)


@dataclass(frozen=True)
class DecoderSpec:
    vocab: int
    width: int
    context: int  # the most tokens of a request
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    rotary: Rotary  # the config's, whose `short_context` holds for all layers

    @property
    def has_experts(self) -> bool:
        return any(layer.has_experts for layer in self.layers)

    @property
    def device_counts(self) -> list[int]:
        """The tensor-parallel sizes that divide the heads of every layer."""
        mixers = {layer.mixer for layer in self.layers}
        query_heads = [m.kv_heads * m.group for m in mixers if isinstance(m, AttentionSpec)]
        counts = range(1, max(query_heads, default=1) + 1)
        return [count for count in counts if all(mixer.divides_among(count) for mixer in mixers)]
