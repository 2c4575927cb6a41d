"""Rotary position embedding: its fields in config.json, and the frequencies that they define."""

import math
from dataclasses import dataclass, replace

from .fields import ConfigFields

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")
# The sections of multimodal rotary embedding all have the same position for a text token. transformers and
# vLLM ignore `finetuned`, and the original length of a type that does not scale by it.
_INERT_FIELDS = ("mrope_section", "mrope_interleaved", "finetuned", "original_max_position_embeddings")


@dataclass(frozen=True)
class Rope:
    size: int  # the rotated elements of a head
    theta: float
    is_interleaved: bool = False
    rope_type: str = "default"
    factor: float = 1.0
    original_length: int = 0  # the context length before scaling
    amplitude: float = 1.0  # multiplies cos and sin
    latent_score_factor: float = 1.0  # multiplies the attention scores of MLA
    # In rotations over `original_length`: slower frequencies are scaled fully, and faster ones not at all.
    slow_rotations: float = 0.0
    fast_rotations: float = 0.0
    rounds_ramp: bool = True
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def compute_frequencies(self, context_length: int) -> list[float]:
        """Return the angle per position of each pair of elements."""
        theta, is_long = self.theta, context_length > self.original_length
        if self.rope_type == "dynamic" and is_long and self.size > 2:
            growth = self.factor * (context_length / self.original_length - 1) + 1
            theta *= growth ** (self.size / (self.size - 2))
        frequencies = [theta ** (-index / self.size) for index in range(0, self.size, 2)]
        if self.rope_type == "longrope":
            factors = self.long_factors if is_long else self.short_factors
            return [frequency / factor for frequency, factor in zip(frequencies, factors, strict=True)]
        shares = (min(max(share, 0.0), 1.0) for share in self._compute_scaled_shares(frequencies))
        return [
            frequency * (1 - share + share / self.factor)
            for frequency, share in zip(frequencies, shares, strict=True)
        ]

    def _compute_scaled_shares(self, frequencies: list[float]) -> list[float]:
        """Return the share of each frequency that is divided by `factor`, before clamping to [0, 1]."""
        slow, fast, turns = self.slow_rotations, self.fast_rotations, self.original_length / math.tau
        if self.rope_type == "llama3":
            return [(fast - frequency * turns) / max(fast - slow, 1e-9) for frequency in frequencies]
        if self.rope_type == "yarn":
            first, last = (self.size / 2 * math.log(turns / count, self.theta) for count in (fast, slow))
            if self.rounds_ramp:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.size - 1)
            return [(index - first) / (last - first or 0.001) for index in range(len(frequencies))]
        return [float(self.rope_type == "linear")] * len(frequencies)


def _compute_yarn_amplitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1.0))


def _read_scaling(rope: Rope, scaling: ConfigFields, fields: ConfigFields) -> Rope:
    if rope.rope_type == "linear":
        return replace(rope, factor=scaling.get_number("factor"))
    if rope.rope_type == "dynamic":
        length = fields.get_integer("max_position_embeddings")
        return replace(rope, factor=scaling.get_number("factor"), original_length=length)
    name = "original_max_position_embeddings"
    max_length = fields.get_optional_integer("max_position_embeddings")
    length = fields.get_integer(name, scaling.get_optional_integer(name) or max_length, minimum=2)
    factor = scaling.get_number(
        "factor", max_length / length if max_length and rope.rope_type != "llama3" else None
    )
    rope = replace(rope, factor=factor, original_length=length)
    if rope.rope_type == "llama3":
        slow, fast = scaling.get_number("low_freq_factor"), scaling.get_number("high_freq_factor")
        return replace(rope, slow_rotations=slow, fast_rotations=fast)
    if rope.rope_type == "longrope":
        names = ("short_factor", "long_factor")
        short_factors, long_factors = lists = [tuple(scaling.get_list(name, int, float)) for name in names]
        for name, factors in zip(names, lists, strict=True):
            if len(factors) != rope.size // 2 or min(factors) <= 0:
                scaling.reject_field(name, f"a list of {rope.size // 2} numbers above 0")
        amplitude = scaling.get_number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), length)))
        return replace(rope, amplitude=amplitude, short_factors=short_factors, long_factors=long_factors)
    weight, all_weight = scaling.get_optional_number("mscale"), scaling.get_optional_number("mscale_all_dim")
    amplitude = _compute_yarn_amplitude(factor, 1.0)
    if weight and all_weight:
        amplitude = _compute_yarn_amplitude(factor, weight) / _compute_yarn_amplitude(factor, all_weight)
    return replace(
        rope,
        amplitude=scaling.get_number("attention_factor", amplitude * scaling.get_number("attn_factor", 1.0)),
        latent_score_factor=_compute_yarn_amplitude(factor, all_weight or 0.0) ** 2,
        slow_rotations=scaling.get_number("beta_slow", 1.0),
        fast_rotations=scaling.get_number("beta_fast", 32.0),
        rounds_ramp=scaling.get_switch("truncate", True),
    )


def read_rope(fields: ConfigFields, head_size: int, is_interleaved: bool, allows_partial: bool) -> Rope:
    """Read `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    scaling = fields.get_object(fields.select_spelling("rope_scaling", "rope_parameters"))
    newer_values = fields.get_object("rope_parameters").values
    theta_source = scaling if "rope_theta" in scaling.values else fields
    theta = scaling.get_number("rope_theta", fields.get_number("rope_theta", 10000.0))
    if theta <= 1 or newer_values.get("rope_theta", theta) != theta:
        theta_source.reject_field("rope_theta", "a number above 1, the same in all fields that give it")
    name = "partial_rotary_factor"
    fraction = scaling.get_number(name, fields.get_number(name, 1.0))
    size = int(head_size * fraction)
    if fraction != 1 and (not allows_partial or fraction > 1 or not size or size % 2):
        valid_values = "a fraction that selects an even number of elements" if allows_partial else "1.0"
        (scaling if name in scaling.values else fields).reject_field(name, valid_values)
    rope_type = scaling.get_choice(scaling.select_spelling("rope_type", "type"), _ROPE_TYPES, "default")
    rope = Rope(size, theta, is_interleaved, rope_type)
    if rope_type != "default":
        rope = _read_scaling(rope, scaling, fields)
    for name in scaling.list_unread_names():
        if name not in _INERT_FIELDS and (name, scaling.values[name]) != ("factor", 1):
            scaling.reject_field(name, f"null, because the rope_type {rope_type} has no such field")
    return rope
