"""Exceptions. Each is also the built-in type that LiteRT raises in the same situation."""


class Error(Exception):
    """Base of every error that tflrun raises."""


class ModelError(Error, ValueError):
    """The file is missing, damaged or not a .tflite model."""


class InputError(Error, ValueError):
    """An argument, option or input tensor is wrong."""


class ArgumentTypeError(Error, TypeError):
    """An argument is of the wrong type, such as a name in place of a tensor's index."""


class StateError(Error, RuntimeError):
    """A call came at the wrong time, such as `invoke` before `allocate_tensors`, or a resize is impossible."""


class OperatorError(Error, RuntimeError):
    """An operator cannot work with the shapes, parameters or data that it was given."""


class UnsupportedError(OperatorError):
    """The model needs operators or types that tflrun lacks."""


class LimitError(Error, ValueError, RuntimeError):
    """A model or file needs more than one of tflrun's limits allows."""


class DeviceError(Error, RuntimeError):
    """The OpenCL device is missing or has failed."""


class HostMemoryError(DeviceError, MemoryError):
    """The host has too little memory."""


class Invalid(Exception):
    """Why some parameters are wrong. Internal: whoever knows their owner raises a public error from it."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Invalid(reason)
