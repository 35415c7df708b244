"""A language model's file: the decoder, and what a bundle has beside it."""

import os
from dataclasses import dataclass, field, replace
from functools import cache

from tflrun import loader
from tflrun.core.ir import Graph, ModelFile
from tflrun.errors import Invalid, ModelError, UnsupportedError
from tflrun.loader import bundle
from tflrun.metadata import llm

_DECODER = "prefill_decode"
EMBEDDERS = {"embeddings": "embedder", "per_layer_embeddings": "per_layer_embedder"}  # by the inputs that they give


@dataclass
class Source:
    origin: str
    content: memoryview  # the whole file, so that the weight store knows the constants of all its models by address
    decoder: ModelFile
    embedders: dict[str, ModelFile] = field(default_factory=dict)  # by the decoder's inputs
    metadata: llm.LlmMetadata = field(default_factory=llm.LlmMetadata)
    tokenizer: bundle.Part | None = None
    unused: list[str] = field(default_factory=list)  # the names of the other models, such as vision encoders


def read(model: str | os.PathLike[str] | bytes) -> Source:
    if isinstance(model, bytes | bytearray | memoryview):
        origin, name = "the model", None
    else:
        origin, name = loader.split_path(model)
    content = bytes(model) if isinstance(model, bytes | bytearray | memoryview) else loader.read_file(origin)
    if not bundle.is_bundle(content):
        return Source(origin, memoryview(content), loader.load_bytes(content, origin, name))
    parts = bundle.parts(content, origin)
    models = {part.name: part for part in parts if part.kind == bundle.MODEL}
    if name is None and len(models) > 1 and _DECODER not in models:
        raise UnsupportedError(f"{origin} has no language model ({_DECODER}), but only {', '.join(models)}")
    decoder = loader.choose(parts, origin, name or (_DECODER if _DECODER in models else None))
    by_kind = {part.kind: part for part in reversed(parts)}
    said, executor = (
        bytes(by_kind[kind].content) if kind in by_kind else b"" for kind in (bundle.METADATA, bundle.EXECUTOR_METADATA)
    )
    try:
        metadata = llm.from_litertlm(said, executor) if bundle.is_litertlm(content) else llm.from_task(said)
    except Invalid as error:
        raise ModelError(f"the metadata of {origin} is damaged: {error}") from None
    main, embedders = loader.load_part(decoder, origin), dict[str, ModelFile]()
    for given, part in EMBEDDERS.items():
        if part in models:
            taken = sum(len(other.graphs) for other in (main, *embedders.values()))
            embedders[given] = _renumbered(loader.load_part(models[part], origin), taken)
    return Source(
        origin,
        memoryview(content),
        main,
        embedders,
        metadata,
        by_kind.get(bundle.TOKENIZER_JSON) or by_kind.get(bundle.SENTENCEPIECE),
        [name for name in models if name not in (decoder.name, *EMBEDDERS.values())],
    )


def _renumbered(model: ModelFile, first: int) -> ModelFile:
    """With its graphs numbered from `first` on, since the compiler tells called graphs apart by their numbers."""

    @cache
    def moved(graph: Graph) -> Graph:
        operators = tuple(replace(op, graphs=tuple(map(moved, op.graphs))) for op in graph.operators)
        return replace(graph, operators=operators, index=first + graph.index)

    return replace(model, graphs=tuple(map(moved, model.graphs)))
