"""Reading the tensors inside a composite, as a calibrator does. A plan inlines its graph, so that runs again alone."""

import numpy as np

from tflrun.ops.control import CALL
from tflrun.runtime import tensor_access
from tflrun.runtime.open_model import OpenModel
from tflrun.runtime.session import Session


def replayed(model: OpenModel, index: int) -> Session:
    """A graph's session. If all tensors are preserved and a composite calls it, it has run on that one's operands.

    Of several callers the last counts, as in LiteRT.
    """
    session = model.session(index)
    if not model.preserve or any(signature.graph == index for signature in model.model.signatures.values()):
        return session
    callers = (op for graph in model.model.graphs for op in graph.operators if op.name == CALL)
    for op in reversed([op for op in callers if op.graphs[0].index == index]):
        if (caller := replayed(model, op.home)).allocated:
            arrays = {}
            for inner, x in zip(session.graph.inputs, op.inputs):
                shape = model.backend.outer(caller.operand(x.index).shape)
                arrays[inner] = np.broadcast_to(tensor_access.get(caller, x.index), shape)
            if not session.allocated or not all(_holds(session, *pair) for pair in arrays.items()):
                for inner, shape in tensor_access.misfits(session, arrays).items():
                    session.resize(inner, shape)
                session.allocate()
                for inner, array in arrays.items():
                    tensor_access.put(session, inner, array)
                session.invoke()
            break
    return session


def _holds(session: Session, index: int, array: np.ndarray) -> bool:
    return np.array_equal(tensor_access.get(session, index), array)
