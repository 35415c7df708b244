"""Running prefill and decode steps on a KV cache that stays on the device."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tflrun.compiled_model import CompiledModel, TensorBuffer
from tflrun.core import limits
from tflrun.core.ir import Graph, ModelFile, Operand, Signature
from tflrun.errors import ModelError
from tflrun.language import graphs, sampling, signatures
from tflrun.language.source import Source

_CHEAP_PREFILL = 128  # tokens up to which reading the weights costs more than padding does

# A signature's key, the position of the first token, and the tokens. Equal steps after equal steps give equal bits,
# whereas the same tokens in other steps would round differently.
Step = tuple[Hashable, int, tuple[int, ...]]


class _Call(NamedTuple):
    run: Any
    tokens: np.ndarray
    positions: np.ndarray
    result: np.ndarray


class Engine:
    """A prefill's key is its length, and a decode step's its method of sampling. Each is planned at its first run."""

    def __init__(self, source: Source, **keywords: Any) -> None:
        self._source, self.signatures = source, signatures.find(source)
        states = self.signatures.decode.states
        limits.enforce("memory_bytes", sum(x.size * x.dtype.itemsize for x in states.values()), "a cache of {} bytes")
        self._keys: list[Hashable] = [*sampling.METHODS, *self.signatures.prefills]
        made = [self._graph(key, index) for index, key in enumerate(self._keys)]
        listed = {str(key): signature for key, (_, signature) in zip(self._keys, made)}
        self.model = CompiledModel(ModelFile(tuple(graph for graph, _ in made), listed, source.content), **keywords)
        self._states = {name: TensorBuffer(x.shape, x.dtype) for name, x in states.items()}
        self.settings = np.zeros(sampling.SETTINGS, np.float32)  # those of the next decode step
        self.history: list[Step | None] = []  # what has made the state; None stands for a step that did not finish
        self._calls: dict[Hashable, _Call] = {}

    def _graph(self, key: Hashable, index: int) -> tuple[Graph, Signature]:
        entry = self.signatures.prefills[key] if isinstance(key, int) else self.signatures.decode
        g, inputs = graphs.with_inputs(self._source, self.signatures, entry)
        if inputs["tokens"].size != entry.length or any(x.dtype.kind != "i" for x in inputs.values()):
            raise ModelError(f"the signature {entry.key} does not take an integer token for each of its positions")
        outputs: dict[str, Operand] = {}
        if isinstance(key, str):
            inputs["settings"] = settings = g.tensor(np.float32, (sampling.SETTINGS,))
            suppressed = self._source.metadata.suppressed
            outputs["result"] = sampling.choose(g, entry.outputs["logits"], key, settings, suppressed)
        return graphs.finish(g, entry, inputs, outputs, index)

    def _call(self, key: Hashable) -> _Call:
        names, details = self.model.get_signature_list()[str(key)], self.model.get_input_tensor_details(str(key))
        arrays = {x: np.zeros(details[x]["shape"], details[x]["dtype"]).ravel() for x in ("tokens", "input_pos")}
        result = np.zeros(self.signatures.vocabulary, np.float32) if key == sampling.LOGITS else np.zeros(1, np.int32)
        arrays |= {"settings": self.settings, "result": result}
        buffers = self._states | {name: TensorBuffer.create_from_host_memory(x) for name, x in arrays.items()}
        inputs, outputs = ([buffers[name] for name in names[side]] for side in ("inputs", "outputs"))
        run = partial(self.model.run_by_index, self._keys.index(key), inputs, outputs)
        return self._calls.setdefault(key, _Call(run, arrays["tokens"], arrays["input_pos"], result))

    def schedule(self, tokens: Sequence[int], method: str) -> list[Step]:
        """Steps that put the tokens into the cache. They depend on nothing but the arguments.

        Padding would enter a state that does not rewind, and a prefill that passed the cache's end would be moved back
        over earlier tokens. In both cases the rest goes token by token.
        """
        found, steps, start = self.signatures, list[Step](), 0
        while left := len(tokens) - start:
            room = found.context - start if found.rewinds else min(left, found.ring)
            lengths = [n for n in found.prefills if 0 < n <= room]
            covering = min((n for n in lengths if n >= left), default=0)
            shorter = max((n for n in lengths if n < left), default=0)
            length = covering if covering and (covering <= max(2 * left, _CHEAP_PREFILL) or not shorter) else shorter
            steps.append((length or method, start, taken := tuple(tokens[start : start + (length or 1)])))
            start += len(taken)
        return steps

    def restore(self, steps: Sequence[Step]) -> int:
        """Bring the state to what these steps make of an empty one. Gives the number of tokens that were there."""
        shared = next((i for i, pair in enumerate(zip(self.history, steps)) if pair[0] != pair[1]), len(steps))
        shared = min(shared, len(self.history))
        if shared < len(self.history) and not self.signatures.rewinds:
            self.history, shared = [None], 0
            for buffer in self._states.values():
                buffer.write(np.zeros(buffer.shape, buffer.dtype))
        self.history = self.history[:shared]
        for step in steps[shared:]:
            self.run(step)
        return sum(len(tokens) for _, _, tokens in steps[:shared])

    def run(self, step: Step) -> np.ndarray:
        """The result of a decode step, which the next one overwrites."""
        key, start, tokens = step
        call, history = self._calls.get(key) or self._call(key), self.history
        if len(call.tokens) == 1:
            call.tokens[0], call.positions[0] = tokens[0], start
        else:
            call.tokens[: len(tokens)], call.tokens[len(tokens) :] = tokens, 0
            call.positions[:] = np.arange(start, start + len(call.tokens))
        history.append(None)
        call.run()
        history[-1] = step
        return call.result

    def close(self) -> None:
        self.model.close()
        for buffer in self._states.values():
            buffer.destroy()
        self.history = []
