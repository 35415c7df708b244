"""An open model: a session for each of its graphs, and what keeps calls on them safe."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tflrun.compiler.passes.functionalize import with_variables
from tflrun.core.ir import Graph, ModelFile
from tflrun.errors import DeviceError, Error, InputError, StateError
from tflrun.opencl import driver
from tflrun.runtime.backend import Backend
from tflrun.runtime.session import Session
from tflrun.runtime.variables import Variables


class _Refusal:
    """Stands in for the lock of a model that can no longer be used."""

    def __init__(self, kind: type[Error], reason: str) -> None:
        self._kind, self._reason = kind, reason

    def __enter__(self) -> None:
        raise self._kind(self._reason)

    def __exit__(self, *details: object) -> None: ...


class _Lent:
    """The base of a view that a user has, and of every slice of it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.__array_interface__ = array, array.__array_interface__


def _with_all_outputs(graph: Graph) -> Graph:
    written = [x.index for op in graph.operators for x in op.outputs if not x.unsupported]
    return replace(graph, outputs=tuple(dict.fromkeys([*graph.outputs, *written])))


class OpenModel:
    """Whoever uses a session holds `lock`."""

    def __init__(self, model: ModelFile, backend: Backend, preserve: bool = False) -> None:
        self.model, self.backend, self.preserve = model, backend, preserve
        entries = dict.fromkeys([0, *(signature.graph for signature in model.signatures.values())])
        self.variables = Variables([model.graphs[index] for index in entries])
        self.sessions: dict[int, Session] = {}
        self.lock: Any = threading.RLock()
        self.views: set[weakref.ref[_Lent]] = set()
        if backend.device:
            _on_devices.add(self)

    def session(self, index: int) -> Session:
        if index not in self.sessions:
            if index not in range(len(self.model.graphs)):
                raise InputError(f"there is no subgraph {index!r}: the model has {len(self.model.graphs)}")
            graph = with_variables(self.model.graphs[index])
            self.sessions.setdefault(
                index, Session(_with_all_outputs(graph) if self.preserve else graph, self.backend, self.variables)
            )
        return self.sessions[index]

    def lend(self, memory: Callable[[], np.ndarray]) -> np.ndarray:
        with self.lock:
            base = _Lent(memory())
            self.views.add(weakref.ref(base, self.views.discard))
            return np.asarray(base)

    def refuse_views(self, call: str) -> None:
        if self.views:
            raise StateError(
                f"{call} cannot run while an array from tensor(), or a slice of one, is alive: "
                "keep only the function that tensor() returns, or copy the array"
            )

    def close(self) -> None:
        if not isinstance(self.lock, _Refusal):
            with self.lock:
                self.lock = _Refusal(StateError, "the interpreter is closed")
                for session in self.sessions.values():
                    session.release()
                self.variables.values.clear()


_on_devices: weakref.WeakSet[OpenModel] = weakref.WeakSet()
_inherited: list[OpenModel] = []  # releasing their memory would call the driver


def _after_fork() -> None:
    _inherited.extend(_on_devices)
    for model in _inherited:
        model.lock = _Refusal(DeviceError, driver.FORKED)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
