"""Running prefill and decode steps on a KV cache that stays on the device."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tflrun.compiled_model import CompiledModel, TensorBuffer
from tflrun.compiled_model.binding import PLAIN, DirectCall, Mode
from tflrun.core import limits
from tflrun.core.ir import Graph, ModelFile, Operand, Signature
from tflrun.errors import ModelError, UnsupportedError
from tflrun.language import graphs, sampling, signatures
from tflrun.language.source import Source

_CHEAP_PREFILL = 128  # tokens up to which reading the weights costs more than padding does
_WIDE_PREFILL = 512  # tokens that keep a GPU busy

# A signature's key, the position of the first token, and the tokens. Equal steps after equal steps give equal bits,
# whereas the same tokens in other steps would round differently.
Step = tuple[Hashable, int, tuple[int, ...]]


class _Call(NamedTuple):
    """A signature's buffers on the host, and a way to bind them."""

    bound: Callable[[Mode], Callable[[], None]]
    tokens: np.ndarray
    positions: np.ndarray
    result: np.ndarray

    def fill(self, start: int, tokens: Sequence[int]) -> None:
        if len(self.tokens) == 1:
            self.tokens[0], self.positions[0] = tokens[0], start
        else:
            self.tokens[: len(tokens)], self.tokens[len(tokens) :] = tokens, 0
            self.positions[:] = np.arange(start, start + len(self.tokens))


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
        self._chosen, self._settings = TensorBuffer((1,), np.int32), np.zeros(sampling.SETTINGS, np.float32)
        self.model.place_on_device([*self._states.values(), self._chosen])
        self._on_gpu = self.model.device is not None and not self.model.device.caps.cpu
        self.history: list[Step | None] = []  # what has made the state; None stands for a step that did not finish
        self._calls: dict[Hashable, _Call] = {}
        self._batch_works = True
        self._started: DirectCall | None = None  # if it or its twin may still be running

    def _graph(self, key: Hashable, index: int) -> tuple[Graph, Signature]:
        entry = self.signatures.prefills[key] if isinstance(key, int) else self.signatures.decode
        given = [x for role, x in entry.inputs.items() if role in ("tokens", "input_pos")]
        if any(x.size != entry.length or x.dtype.kind != "i" for x in given):
            raise ModelError(f"the signature {entry.key} does not take an integer token for each of its positions")
        chained = isinstance(key, str) and key != sampling.LOGITS
        g, inputs = graphs.with_inputs(self._source, self.signatures, entry, chained)
        outputs: dict[str, Operand] = {}
        if isinstance(key, str):
            inputs["settings"] = settings = g.tensor(np.float32, (sampling.SETTINGS,))
            suppressed = self._source.metadata.suppressed
            outputs["result"] = sampling.choose(g, entry.outputs["logits"], key, settings, suppressed)
        if chained:
            outputs["chosen"] = g("RESHAPE", outputs["result"], [1])
        return graphs.finish(g, entry, inputs, outputs, index)

    def _call(self, key: Hashable, batch: int = 1) -> _Call:
        if call := self._calls.get((key, batch)):
            return call
        names, details = self.model.get_signature_list()[str(key)], self.model.get_input_tensor_details(str(key))
        arrays = {
            x: np.zeros((batch, *details[x]["shape"]), details[x]["dtype"]).ravel() for x in ("tokens", "input_pos")
        }
        result = np.zeros(self.signatures.vocabulary, np.float32) if key == sampling.LOGITS else np.zeros(1, np.int32)
        arrays |= {"settings": self._settings, "result": result}
        buffers = {name: TensorBuffer.create_from_host_memory(x) for name, x in arrays.items()}
        buffers |= self._states | {"chosen": self._chosen}
        inputs, outputs = ([buffers[name] for name in names[side]] for side in ("inputs", "outputs"))
        bound = partial(self.model.bound, self._keys.index(key), inputs, outputs)
        return self._calls.setdefault((key, batch), _Call(bound, arrays["tokens"], arrays["input_pos"], result))

    @cached_property
    def _batched(self) -> dict[int, int]:
        """A length that a GPU prefills as a batch of consecutive chunks, and the length of a chunk.

        All chunks write their keys and values before any attends, and the causal mask hides the later ones.
        """
        lengths = self.signatures.prefills
        chunk = max((n for n in lengths if n <= _WIDE_PREFILL), default=_WIDE_PREFILL)
        wanted = self._on_gpu and self.signatures.rewinds and 1 < chunk <= _WIDE_PREFILL // 2
        return {_WIDE_PREFILL // chunk * chunk: chunk} if wanted else {}

    def schedule(self, tokens: Sequence[int], method: str) -> list[Step]:
        """Steps that put the tokens into the cache. They depend on nothing but the arguments.

        Padding would enter a state that does not rewind, and a prefill that passed the cache's end would be moved back
        over earlier tokens. In both cases the rest goes token by token.
        """
        found, steps, start = self.signatures, list[Step](), 0
        while left := len(tokens) - start:
            room = found.context - start if found.rewinds else min(left, found.ring)
            lengths = [n for n in (*found.prefills, *self._batched) if 0 < n <= room]
            covering = min((n for n in lengths if n >= left), default=0)
            shorter = max((n for n in lengths if n < left), default=0)
            length = covering if covering and (covering <= max(2 * left, _CHEAP_PREFILL) or not shorter) else shorter
            steps.append((length or method, start, taken := tuple(tokens[start : start + (length or 1)])))
            start += len(taken)
        return steps

    def restore(self, steps: Sequence[Step]) -> int:
        """Bring the state to what these steps make of an empty one. Gives the number of tokens that were there."""
        self._drain()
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
        self._drain()
        self.history.append(None)
        result = self._run(*step)
        self.history[-1] = step
        return result

    def _run(self, key: Hashable, start: int, tokens: Sequence[int]) -> np.ndarray:
        if not isinstance(key, int) or key not in self._batched:
            (call := self._call(key)).fill(start, tokens)
            call.bound(PLAIN)()
            return call.result
        chunk = self._batched[key]
        (call := self._call(chunk, key // chunk)).fill(start, tokens)
        if self._batch_works:
            try:
                call.bound(Mode(key // chunk))()
            except UnsupportedError:  # the graph does more to its cache than to write the new positions
                self._batch_works = False
        for first in range(0, 0 if self._batch_works else len(tokens), chunk):
            self._run(chunk, start + first, tokens[first : first + chunk])
        return call.result

    def decode(self, method: str, position: int, token: int, settings: np.ndarray) -> Iterator[int]:
        """A token for each row of `settings`, the first of which follows `token`. It holds until the next `restore`.

        Where it can, a GPU has each step in its queue before the host has seen the token that the step takes.
        """
        call, history, first = self._call(method), self.history, len(self.history)
        plain = call.bound(PLAIN)
        if not (self._on_gpu and isinstance(plain, DirectCall) and plain.can_start):
            for made, row in enumerate(settings):
                self._settings[:] = row
                yield (token := self.run((method, position + made, (token,))).item())
            return
        twin, self._started = call.bound(Mode(twin=True)), plain
        assert isinstance(twin, DirectCall)

        def start(made: int, token: int) -> Callable[[], None]:
            call.fill(position + made, (token,))
            self._settings[:] = settings[made]
            history.append(None)
            return (twin if made % 2 else plain).start()

        following = start(0, token)
        for made in range(len(settings)):
            wait = following
            if made + 1 < len(settings):
                following = start(made + 1, graphs.LAST_CHOSEN)
            wait()
            history[first + made] = method, position + made, (token,)
            yield (token := call.result.item())

    def _drain(self) -> None:
        if self._started:
            self._started.drain()
            self._started = None

    def close(self) -> None:
        self.model.close()
        for buffer in (*self._states.values(), self._chosen):
            buffer.destroy()
        self.history, self._started = [], None
