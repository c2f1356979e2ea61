"""Which tensors of a Parakeet or Nemotron model make each of our weights. Each is converted when it is looked up.

PyTorch keeps a linear layer as [outputs, inputs], and a convolution as [outputs, inputs, ...]. The family's blank is
its last token, and ours the first.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rnnt.errors import UserError
from rnnt.pretrained.hub import Tensors
from rnnt.pretrained.parakeet_config import CTC, STREAMING, Architecture

Shapes = Mapping[str, tuple[int, ...]]


class Rule(NamedTuple):
    """How one of our weights is computed from the tensors of `transformers`, which this module calls "theirs"."""

    sources: Shapes
    """Their tensors, with the shape that the model's settings imply for each"""
    convert: Callable[..., np.ndarray]
    """From those tensors, in that order, to our weight. It only picks, scales and shifts the last one's numbers."""


Rules = dict[str, Rule]


class ConvertedWeights(Mapping[str, np.ndarray]):
    """Our weights by name. It keeps none of them, so a model is never in memory twice.

    Args:
        name: What messages call the model.
        tensors: Theirs.
        rules: One for each of our weights.
        unused: Their tensors that no output depends on. They may be absent.

    Raises:
        UserError: If a tensor is missing, left over, or of another shape than the settings imply.
    """

    def __init__(self, name: str, tensors: Tensors, rules: Mapping[str, Rule], unused: set[str]) -> None:
        self._name = name
        self._tensors = tensors
        self._rules = rules
        wanted: dict[str, tuple[int, ...]] = {}
        for rule in rules.values():
            wanted.update(rule.sources)
        faults = [f"{source} is missing" for source in wanted if source not in tensors.shapes]
        for source, shape in tensors.shapes.items():
            if source not in wanted and source not in unused:
                faults.append(f"{source} is left over")
            elif shape != wanted.get(source, shape):
                faults.append(f"{source} has the shape {shape}, not {wanted[source]}")
        if faults:
            more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise UserError(
                f"The weights of {name} do not fit its config.json: {'; '.join(faults[:3])}{more}. "
                "Take both from the same model and revision."
            )

    def __getitem__(self, name: str) -> np.ndarray:
        rule = self._rules[name]
        return np.asarray(rule.convert(*map(self._tensors.read, rule.sources)), np.float32)

    def written_back(
        self, ours: Mapping[str, np.ndarray], rules: Mapping[str, Rule]
    ) -> tuple[dict[str, np.ndarray], int]:
        """Returns their tensors as they must be to give the weights `ours`, and how many of them had to change.

        Args:
            rules: Those of the model that `ours` make, whose vocabulary may have another size.

        Raises:
            UserError: If a weight has changed that none of their tensors holds.
        """
        tensors = {name: self._tensors.read_as_stored(name) for name in self._tensors.shapes}
        changed = set()
        for name, rule in rules.items():  # A rule comes after those that change its other sources.
            for source, shape in rule.sources.items():
                if tensors[source].shape != shape:  # The vocabulary has another size.
                    tensors[source] = np.zeros(shape, np.float32)
            sources = [tensors[source].astype(np.float32, copy=False) for source in rule.sources]
            wanted = ours[name]
            present = np.asarray(rule.convert(*sources), np.float32)
            if np.array_equal(wanted, present):
                continue
            if not sources:
                raise UserError(
                    f"{self._name} has no place for the changed {name.partition('/')[2]}. "
                    "Fine-tune with it among FineTuning.frozen, or choose another --format."
                )
            *_, target = rule.sources
            places, scale = _invert(rule)
            correction = (wanted.astype(np.float64) - present) / scale
            np.put(sources[-1], places, sources[-1].take(places) + correction)
            tensors[target] = sources[-1]
            changed.add(target)
        return tensors, len(changed)

    def __contains__(self, name: object) -> bool:
        return name in self._rules

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)


def conversion_rules(architecture: Architecture) -> Rules:
    """Returns a rule for each weight of our model, by its name there. A CTC model has no predictor and no joiner."""
    bins = architecture.features["feature_size"]
    rules = {"frontend/mean": _constant(bins, 0.0), "frontend/variance": _constant(bins, 1.0)}
    rules |= _under("encoder/subsampling", _subsampling(architecture))
    for i in range(architecture.encoder["num_hidden_layers"]):
        rules |= _under(f"encoder/blocks/{i}", _block(architecture, f"encoder.layers.{i}"))
    if architecture.kind != CTC:
        rules |= _under("predictor", _predictor(architecture)) | _under("joiner", _joiner(architecture))
    return rules


def unused_tensors(architecture: Architecture) -> set[str]:
    """Returns the tensors that no rule needs. A key's bias shifts all of a query's scores alike, so it cancels."""
    names: set[str] = set()
    for i in range(architecture.encoder["num_hidden_layers"]):
        names.add(f"encoder.layers.{i}.self_attn.k_proj.bias")
        names.add(f"encoder.layers.{i}.conv.norm.num_batches_tracked")
    if architecture.kind == CTC:
        names |= {"ctc_head.weight", "ctc_head.bias"}
    return names


def _invert(rule: Rule) -> tuple[np.ndarray, float]:
    """For each number of a rule's result, its flat place in the last source; and the factor between the two."""
    *others, zeros = map(np.zeros, rule.sources.values())
    indices = np.arange(zeros.size, dtype=float).reshape(zeros.shape)
    shift = rule.convert(*others, zeros)
    ones = rule.convert(*others, zeros + 1)
    counted = rule.convert(*others, indices)
    scale = float(ones.flat[0] - shift.flat[0])
    return np.rint((counted - shift) / scale).astype(np.int64), scale


def _subsampling(architecture: Architecture) -> Rules:
    encoder = architecture.encoder
    streams = architecture.kind == STREAMING
    theirs = "encoder.subsampling"
    width = encoder["hidden_size"]
    channels = encoder["subsampling_conv_channels"]
    stride = encoder["subsampling_factor"]
    filters = (channels, 1, 3, 3)
    mixing = (channels, channels, 1, 1)
    first = f"{theirs}.conv_in" if streams else f"{theirs}.layers.0"
    rules = {
        "convolutions/0/kernel": Rule({f"{first}.weight": filters}, lambda x: x.transpose(2, 3, 1, 0)),
        "convolutions/0/bias": _copy(f"{first}.bias", channels),
    }
    for i in range(1, stride.bit_length() - 1):
        if streams:
            depthwise = f"{theirs}.layers.{i - 1}.depthwise_conv"
            pointwise = f"{theirs}.layers.{i - 1}.pointwise_conv"
        else:
            depthwise = f"{theirs}.layers.{3 * i - 1}"
            pointwise = f"{theirs}.layers.{3 * i}"
        rules[f"convolutions/{i}/kernel"] = Rule({f"{depthwise}.weight": filters}, lambda x: x.transpose(2, 3, 0, 1))
        rules[f"convolutions/{i}/mix/kernel"] = Rule({f"{pointwise}.weight": mixing}, _kernel)
        rules[f"convolutions/{i}/mix/bias"] = Rule(  # Nothing lies between the two, so one bias serves both.
            {f"{pointwise}.weight": mixing, f"{depthwise}.bias": (channels,), f"{pointwise}.bias": (channels,)},
            lambda mix, before, after: mix[:, :, 0, 0] @ before + after,
        )
    causal_padding = stride - 1 if streams else 0
    bands = math.ceil((encoder["num_mel_bins"] + causal_padding) / stride)
    scale = width**0.5 if encoder["scale_input"] else 1.0
    rules["projection/kernel"] = Rule(  # Theirs reads channel by band, ours band by channel.
        {f"{theirs}.linear.weight": (width, channels * bands)},
        lambda x: scale * x.reshape(width, channels, bands).swapaxes(1, 2).reshape(width, -1).T,
    )
    rules["projection/bias"] = Rule({f"{theirs}.linear.bias": (width,)}, lambda x: scale * x)
    return rules


def _block(architecture: Architecture, theirs: str) -> Rules:
    width = architecture.encoder["hidden_size"]
    hidden = architecture.encoder["intermediate_size"]
    linear = functools.partial(_linear, architecture, architecture.encoder["attention_bias"])
    rules = _under("attention", _attention(architecture, f"{theirs}.self_attn"))
    rules |= _under("convolution", _convolution(architecture, f"{theirs}.conv"))
    for ours, name in (("first", "feed_forward1"), ("last", "feed_forward2")):
        rules |= _under(f"{ours}/norm", _norm(f"{theirs}.norm_{name}", width))
        rules |= _under(f"{ours}/expand", linear(f"{theirs}.{name}.linear1", (hidden, width)))
        rules |= _under(f"{ours}/contract", linear(f"{theirs}.{name}.linear2", (width, hidden)))
    for ours, name in (("attention_norm", "norm_self_att"), ("convolution/norm", "norm_conv"), ("norm", "norm_out")):
        rules |= _under(ours, _norm(f"{theirs}.{name}", width))
    return rules


def _attention(architecture: Architecture, theirs: str) -> Rules:
    encoder = architecture.encoder
    width = encoder["hidden_size"]
    heads = encoder["num_attention_heads"]
    square = (width, width)
    by_head = (heads, width // heads)
    query_bias = {f"{theirs}.q_proj.bias": (width,)} if encoder["attention_bias"] else {}
    linear = functools.partial(_linear, architecture, encoder["attention_bias"])
    return {
        "query/kernel": Rule({f"{theirs}.q_proj.weight": square}, _kernel),
        "query/bias": Rule({f"{theirs}.bias_u": by_head, **query_bias}, lambda u, bias=0.0: u.ravel() + bias),
        "key/kernel": Rule({f"{theirs}.k_proj.weight": square}, _kernel),
        **_under("value", linear(f"{theirs}.v_proj", square)),
        **_under("merge", linear(f"{theirs}.o_proj", square)),
        "distance/kernel": Rule(  # Their sines and cosines alternate; ours are all the sines, then all the cosines.
            {f"{theirs}.relative_k_proj.weight": square},
            lambda x: np.concatenate([x[:, 0::2], x[:, 1::2]], axis=1).T,
        ),
        "distance_bias": Rule(  # Ours is added to a query that has the content bias, and has been scaled.
            {f"{theirs}.bias_u": by_head, f"{theirs}.bias_v": by_head}, lambda u, v: (v - u).ravel() / by_head[1] ** 0.5
        ),
    }


def _convolution(architecture: Architecture, theirs: str) -> Rules:
    encoder = architecture.encoder
    width = encoder["hidden_size"]
    linear = functools.partial(_linear, architecture, encoder["convolution_bias"])
    filters = {f"{theirs}.depthwise_conv.weight": (width, 1, encoder["conv_kernel_size"])}
    rules = {
        **_under("signal", linear(f"{theirs}.pointwise_conv1", (2 * width, width, 1), slice(width))),
        **_under("gate", linear(f"{theirs}.pointwise_conv1", (2 * width, width, 1), slice(width, None))),
        "depthwise/kernel": Rule(filters, lambda x: x[:, 0]),
        **_under("inner_norm", _norm(f"{theirs}.norm", width)),
        **_under("mix", linear(f"{theirs}.pointwise_conv2", (width, width, 1))),
    }
    if encoder["convolution_bias"]:
        rules["depthwise_bias"] = _copy(f"{theirs}.depthwise_conv.bias", width)
    if architecture.kind != STREAMING:
        rules["inner_norm/mean"] = _copy(f"{theirs}.norm.running_mean", width)
        rules["inner_norm/variance"] = _copy(f"{theirs}.norm.running_var", width)
    return rules


def _predictor(architecture: Architecture) -> Rules:
    vocabulary = architecture.model["vocab_size"]
    width = architecture.model["decoder_hidden_size"]
    forget_gate = np.repeat([0.0, 1.0, 0.0, 0.0], width)  # Our cell adds this to its gates by itself.
    rules = {"embedding/table": Rule({"decoder.embedding.weight": (vocabulary, width)}, _blank_first(vocabulary))}
    for i in range(architecture.model["num_decoder_layers"]):
        rules[f"lstms/{i}/from_input/kernel"] = Rule({f"decoder.lstm.weight_ih_l{i}": (4 * width, width)}, _kernel)
        rules[f"lstms/{i}/from_state/kernel"] = Rule({f"decoder.lstm.weight_hh_l{i}": (4 * width, width)}, _kernel)
        rules[f"lstms/{i}/from_input/bias"] = Rule(
            {f"decoder.lstm.bias_ih_l{i}": (4 * width,), f"decoder.lstm.bias_hh_l{i}": (4 * width,)},
            lambda from_input, from_state: from_input + from_state - forget_gate,
        )
    return rules


def _joiner(architecture: Architecture) -> Rules:
    model = architecture.model
    width = model["decoder_hidden_size"]
    outputs = model["vocab_size"] + len(model.get("durations", ()))
    reorder = _blank_first(model["vocab_size"])
    return {
        "from_encoder/kernel": Rule(
            {"encoder_projector.weight": (width, architecture.encoder["hidden_size"])}, _kernel
        ),
        "from_encoder/bias": Rule(
            {"encoder_projector.bias": (width,), "decoder.decoder_projector.bias": (width,)}, np.add
        ),
        "from_predictor/kernel": Rule({"decoder.decoder_projector.weight": (width, width)}, _kernel),
        "to_logits/kernel": Rule({"joint.head.weight": (outputs, width)}, lambda x: _kernel(reorder(x))),
        "to_logits/bias": Rule({"joint.head.bias": (outputs,)}, reorder),
    }


def _linear(
    architecture: Architecture, has_bias: bool, theirs: str, shape: tuple[int, ...], rows: slice = slice(None)
) -> Rules:
    """A block's linear layer, from some `rows` of theirs. Ours has a bias if any of the block's layers has one."""
    rules = {"kernel": Rule({f"{theirs}.weight": shape}, lambda x: _kernel(x[rows]))}
    if has_bias:
        rules["bias"] = Rule({f"{theirs}.bias": shape[:1]}, lambda x: x[rows])
    elif architecture.biases:
        rules["bias"] = _constant(len(range(shape[0])[rows]), 0.0)
    return rules


def _norm(theirs: str, width: int) -> Rules:
    return {"scale": _copy(f"{theirs}.weight", width), "offset": _copy(f"{theirs}.bias", width)}


def _copy(theirs: str, size: int) -> Rule:
    return Rule({theirs: (size,)}, lambda x: x)


def _constant(size: int, value: float) -> Rule:
    return Rule({}, lambda: np.full(size, value))


def _kernel(weight: np.ndarray) -> np.ndarray:
    """[outputs, inputs, 1...] to [inputs, outputs]."""
    return weight.reshape(weight.shape[:2]).T


def _blank_first(vocabulary: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: np.concatenate([x[vocabulary - 1 : vocabulary], x[: vocabulary - 1], x[vocabulary:]])


def _under(submodule: str, rules: Rules) -> Rules:
    return {f"{submodule}/{name}": rule for name, rule in rules.items()}
