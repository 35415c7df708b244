"""Finding a language model's prefill and decode signatures, and what each of their tensors is for."""

import re
from dataclasses import dataclass, replace

from tflrun.core.ir import Graph, ModelFile, Operand, Signature
from tflrun.errors import ModelError, UnsupportedError
from tflrun.language.source import EMBEDDERS, Source

_ROLES = {name: name for name in ("tokens", "input_pos", "mask", "local_mask", "param_tensor", *EMBEDDERS)}
_ROLES |= {"token_ids": "tokens", "positions": "input_pos", "attn_mask": "mask"}
_DECODE = re.compile(r"decode(_cache_\d+)?")
_KEYS_OR_VALUES = re.compile(r"(kv_cache_[kv]|[kv]_cache)_\d+")
_DYNAMIC_PREFILL, _DYNAMIC_CONTEXT = 128, 4096  # for a file that leaves these lengths open


@dataclass(frozen=True, eq=False)
class Entry:
    """A signature that takes `length` tokens. Its tensors go by their roles, and those of its state by their names."""

    key: str
    graph: Graph
    length: int
    inputs: dict[str, Operand]
    states: dict[str, Operand]
    outputs: dict[str, Operand]


@dataclass(frozen=True)
class Signatures:
    decode: Entry
    prefills: dict[int, Entry]  # by their lengths
    context: int  # the tokens that the cache holds
    ring: int  # those that a layer with a `local_mask` holds
    vocabulary: int
    rewinds: bool  # whether all state is keys and values by position, so that later tokens leave earlier ones alone


def is_language_model(model: ModelFile) -> bool:
    return any(_DECODE.fullmatch(key) and "logits" in x.outputs for key, x in model.signatures.items())


def find(source: Source) -> Signatures:
    """Of several cache lengths it takes the longest. Prefills with further inputs, such as pictures, are left out."""
    listed = source.decoder.signatures
    decodes = [_entry(source, key, listed[key]) for key in listed if _DECODE.fullmatch(key)]
    if not decodes:
        others = f", only {', '.join(listed)}" if listed else ""
        raise ModelError(f"{source.origin} is not a language model: it has no signature 'decode'{others}")
    decode = max(decodes, key=lambda entry: sum(x.size for x in entry.states.values()))
    if lack := _lack(source, decode):
        raise UnsupportedError(f"tflrun cannot generate text with {source.origin}: its decode signature {lack}")
    prefills = {}
    for entry in (_entry(source, key, listed[key]) for key in listed if key.startswith("prefill")):
        kinds = ({(name, x.shape, x.dtype) for name, x in each.states.items()} for each in (entry, decode))
        if entry.inputs.keys() <= {*_ROLES} and "input_pos" in entry.inputs and set.issubset(*kinds):
            prefills[entry.length] = entry
    context, shapes = _context(decode), [x.shape for x in decode.states.values()]
    ring = decode.inputs["local_mask"].shape[-1] if "local_mask" in decode.inputs else context
    ring -= not any(ring in shape for shape in shapes) and "local_mask" in decode.inputs  # a column for the new token
    by_position = all(map(_KEYS_OR_VALUES.fullmatch, decode.states)) and all(context in shape for shape in shapes)
    vocabulary = decode.outputs["logits"].shape[-1]
    return Signatures(decode, prefills, context, ring, vocabulary, by_position and ring == context)


def _entry(source: Source, key: str, signature: Signature) -> Entry:
    graph = source.decoder.graphs[signature.graph]
    given = {_ROLES.get(name, name): graph.operands[index] for name, index in signature.inputs.items()}
    outputs = {name: graph.operands[index] for name, index in signature.outputs.items()}
    length = _DYNAMIC_PREFILL if key.startswith("prefill") else 1
    context = max(source.metadata.max_tokens, 0) or _DYNAMIC_CONTEXT
    states = {name: _sized(x, context) for name, x in given.items() if name in outputs or "cache" in name}
    inputs = {name: _sized(x, length, context if name == "mask" else length) for name, x in given.items()}
    inputs = {name: x for name, x in inputs.items() if name not in states}
    return Entry(key, graph, inputs["input_pos"].size if "input_pos" in inputs else 0, inputs, states, outputs)


def _sized(x: Operand, length: int, last: int | None = None) -> Operand:
    """With that length on its dynamic axes, or `last` on the last one."""
    if x.shape_signature is None or len(x.shape_signature) != x.rank:
        return x
    lengths = [length] * (x.rank - 1) + [last or length]
    return replace(x, shape=tuple(n if given < 0 else given for given, n in zip(x.shape_signature, lengths)))


def _lack(source: Source, decode: Entry) -> str | None:
    inputs, logits = decode.inputs, decode.outputs.get("logits")
    if unknown := sorted(inputs.keys() - _ROLES.keys()):
        return f"takes inputs that tflrun cannot supply: {', '.join(unknown[:8])}"
    if "input_pos" not in inputs or not inputs.keys() & {"tokens", "embeddings"}:
        return "does not take tokens and input_pos"
    if logits is None or not logits.rank or not logits.size or not decode.states:
        return "lacks logits or a KV cache"
    if decode.length != 1 or logits.size != logits.shape[-1]:
        return "takes several tokens or sequences at once"
    if missing := [EMBEDDERS[name] for name in inputs if name in EMBEDDERS and name not in source.embedders]:
        return f"needs a separate {missing[0]}: give the bundle that holds both"
    if "local_mask" in inputs and source.metadata.sliding_window < 1:
        return "takes a local_mask, whose sliding window only the metadata of its bundle gives"
    if any(not x.rank or not x.size for x in (*inputs.values(), *decode.states.values())):
        return "has an input that is a scalar or empty"
    return None


def _context(decode: Entry) -> int:
    """The mask's width; or else the longest axis along which a cache is updated; or else the longest of all."""
    if "mask" in decode.inputs:
        return decode.inputs["mask"].shape[-1]
    shapes = {x.index: x.shape for x in decode.states.values()}
    updates = (op.inputs for op in decode.graph.operators if op.name == "DYNAMIC_UPDATE_SLICE" and len(op.inputs) > 1)
    pairs = (pair for cache, update, *_ in updates for pair in zip(shapes.get(cache.index, ()), update.shape))
    return max([whole for whole, part in pairs if whole != part] or map(max, shapes.values()))
