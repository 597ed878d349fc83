"""The switches in which model families differ. Each is checked once, when it is built."""

import math
from dataclasses import dataclass

import torch

SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
FUNCTIONS = ("silu", "gelu_tanh", "relu2")
RULES, GATES = ("delta", "mamba2"), ("silu", "sigmoid")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_counts(**counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a gate turns logits into experts and weights.

    Attributes:
        top_k: Experts for each token.
        score: "softmax", "sigmoid" or "sqrtsoftplus".
        normalize: Divide the chosen scores by max(their sum + `epsilon`, `min_sum`), even when `top_k` is 1.
        scale: Multiplies the weights last.
        groups: Cut the experts into this many equal runs, and choose only from the best `top_groups`.
        top_groups: None keeps every group.
        group_top: A group is rated by the sum of this many of its largest entries.
        group_fill: What the entries of the other groups become before the choice.
        select_on_logits: Choose by logit + bias instead of score + bias.
        round_scores: Choose as a gate that scores in the logits' own dtype does. The weights stay exact.
    """

    top_k: int
    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    epsilon: float = 1e-20
    min_sum: float = 0.0
    groups: int = 1
    top_groups: int | None = None
    group_top: int = 2
    group_fill: float = -math.inf
    select_on_logits: bool = False
    round_scores: bool = False

    def __post_init__(self) -> None:
        require_counts(top_k=self.top_k, groups=self.groups, group_top=self.group_top)
        if self.top_groups is not None:
            require_counts(top_groups=self.top_groups)
            require(
                self.top_groups <= self.groups, f"top_groups {self.top_groups} exceeds groups {self.groups}"
            )
        require(self.score in SCORES, f"unknown score {self.score!r}: use one of {SCORES}")
        require(-math.inf < self.scale < math.inf, f"scale must be finite, not {self.scale}")
        require(0 <= self.epsilon < math.inf, f"epsilon must be finite and not negative, not {self.epsilon}")
        require(0 <= self.min_sum < math.inf, f"min_sum must be finite and not negative, not {self.min_sum}")
        require(self.group_fill < math.inf, f"group_fill must be finite or -inf, not {self.group_fill}")

    @property
    def _kept_groups(self) -> int:
        return self.top_groups or self.groups

    def _check_fits(self, experts: int) -> None:
        if self.top_k > experts:
            raise ValueError(f"top_k is {self.top_k}, but there are only {experts} experts")
        if self._kept_groups < self.groups:
            size = experts // self.groups
            require(
                experts % self.groups == 0, f"{experts} experts do not split into {self.groups} equal groups"
            )
            require(
                self.group_top <= size, f"group_top is {self.group_top}, but a group has only {size} experts"
            )
            kept = self._kept_groups * size
            require(self.top_k <= kept, f"top_k is {self.top_k}, but the top_groups hold only {kept} experts")


@dataclass(frozen=True, kw_only=True)
class Activation:
    """What an expert computes between its two projections, from its gate g and its up value u.

    Attributes:
        function: "silu" is g * sigmoid(`alpha` * g) * (u + `up_offset`), and "gelu_tanh" has GELU in place of
            SiLU. "relu2" is relu(u)², and has no gate and no other switch.
        limit: First limit g to at most this, and u to plus or minus this.
        limit_after: Limit the gate after its function instead of before.
        gate_cap: With "silu", the g outside the sigmoid becomes cap * tanh(g / cap).
        up_cap: u becomes cap * tanh(u / cap).
        interleaved: Gate and up rows alternate, instead of all gate rows coming first.
    """

    function: str = "silu"
    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float | None = None
    limit_after: bool = False
    gate_cap: float | None = None
    up_cap: float | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        require(self.function in FUNCTIONS, f"unknown function {self.function!r}: use one of {FUNCTIONS}")
        for name in ("alpha", "limit", "gate_cap", "up_cap"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} must be positive and finite, not {value}")
        require(-math.inf < self.up_offset < math.inf, f"up_offset must be finite, not {self.up_offset}")
        if self.function != "silu":
            require(self.alpha == 1 and self.gate_cap is None, "alpha and gate_cap need function='silu'")
        if self.function == "relu2":
            plain = not (self.up_offset or self.limit or self.up_cap or self.interleaved)
            require(plain, "function='relu2' has no gate, so it takes no other switch")

    @property
    def _inputs(self) -> int:
        """Projected values for each activated one."""
        return 1 if self.function == "relu2" else 2


@dataclass(frozen=True, kw_only=True)
class Norm:
    """An RMSNorm: (weight + `weight_offset`) * x / sqrt(mean(x²) + `epsilon`).

    With `round_before_weight`, the normalised x is rounded to x's dtype and the product takes the wider of
    the two dtypes. Otherwise the product is rounded once, to x's dtype.
    """

    epsilon: float
    weight_offset: float = 0.0
    round_before_weight: bool = False

    def _output_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
        same = x.dtype == weight.dtype or not self.round_before_weight
        return x.dtype if same else torch.promote_types(x.dtype, weight.dtype)


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A layer of linear attention. Each head has a state S [K, V], which decays before each token.

    Attributes:
        rule: "delta" adds beta * k (v - Sᵀk)ᵀ to the state, for k of length 1, and q of length 1 / sqrt(K).
            The norm is of each head, and the gate follows it. "mamba2" adds beta * k vᵀ. Its gate comes
            before the norm, which is of all the heads that share a key.
        key_heads: Each serves as many neighbouring heads. They are Mamba-2's groups.
        key_width: K, which is Mamba-2's state size.
        gate_function: "silu" or "sigmoid".
        epsilon: The norm's.
    """

    rule: str = "delta"
    key_heads: int
    key_width: int
    gate_function: str = "silu"
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        require(self.rule in RULES, f"rule must be one of {RULES}, not {self.rule!r}")
        function = self.gate_function
        require(function in GATES, f"gate_function must be one of {GATES}, not {function!r}")
        require_counts(key_heads=self.key_heads, key_width=self.key_width)
        require(0 <= self.epsilon < math.inf, f"epsilon must be finite and at least 0, not {self.epsilon!r}")


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How logits become a loss: the softmax is of s = `scale` * logits, or of `cap` * tanh(s / `cap`).

    Attributes:
        label_smoothing: The share of each target that is spread evenly over the vocabulary.
        vocabulary: Its size, which `head_loss` fills in, since a kernel may get only some of the columns.
    """

    scale: float = 1.0
    cap: float | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0
    vocabulary: int = 1


@dataclass(frozen=True, kw_only=True)
class Mixing:
    """How a hyper-connection turns its streams into mixes.

    Attributes:
        iterations: Of Sinkhorn's normalisation. All of them run: the iteration as written is the model.
        epsilon: Added to pre, to the softmax of comb, and to each of Sinkhorn's divisors.
        norm_epsilon: Of the RMS of the streams, and of the norm that follows the collapse.
        clamp_min: comb's logits are clamped to this and to `clamp_max` before the softmax. None is no bound.
        post_scale: post is `post_scale` * sigmoid + `post_epsilon`.
        round_before_gain: The norm rounds to the streams' dtype before it multiplies by its gain, as GLM's
            does.
    """

    iterations: int = 20
    epsilon: float = 1e-6
    norm_epsilon: float = 1e-6
    clamp_min: float | None = None
    clamp_max: float | None = None
    post_scale: float = 2.0
    post_epsilon: float = 0.0
    round_before_gain: bool = False

    def __post_init__(self) -> None:
        require_counts(iterations=self.iterations)
        for name in ("epsilon", "norm_epsilon", "post_scale", "post_epsilon"):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"{name} must be finite and not negative, not {value}")
        low, high = self._bounds
        require(low <= high, f"clamp_min {low} must not exceed clamp_max {high}")

    @property
    def _bounds(self) -> tuple[float, float]:
        low, high = self.clamp_min, self.clamp_max
        return -math.inf if low is None else low, math.inf if high is None else high


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """Which keys belong to a query of sparse attention, and which of the compressed entries it sees.

    The queries are the last tokens of their sequence. Entry j stands for `ratio` tokens from token j *
    `ratio` on, and is visible from the last of them.

    Attributes:
        ratio: Tokens for each entry. 1 is plain causal attention.
        causal: False makes every entry of the sequence visible.
        key_length: The tokens of each sequence in a padded batch. Only the indexer needs it, and only for
            several queries that follow cached tokens.
        cu_seq_lens_q: Makes the batch packed: its sequences lie end to end, and start at these offsets.
        cu_seq_lens_k: The offsets of their tokens. By default the queries'.
        cu_seq_lens_cmp: The offsets of their entries. By default each has one for every whole `ratio` tokens.
        visible: For each query, the end of the entries that it sees, in place of the rule above.
        first: For each query, the first entry that it sees. By default 0.
    """

    ratio: int = 1
    causal: bool = True
    key_length: int | None = None
    cu_seq_lens_q: torch.Tensor | None = None
    cu_seq_lens_k: torch.Tensor | None = None
    cu_seq_lens_cmp: torch.Tensor | None = None
    visible: torch.Tensor | None = None
    first: torch.Tensor | None = None

    def __post_init__(self) -> None:
        require_counts(ratio=self.ratio)
        if self.cu_seq_lens_q is None:
            keys_packed = self.cu_seq_lens_k is not None or self.cu_seq_lens_cmp is not None
            require(not keys_packed, "packed keys need packed queries: give cu_seq_lens_q too")
        else:
            require(self.key_length is None, "a packed batch takes cu_seq_lens_k, not key_length")
