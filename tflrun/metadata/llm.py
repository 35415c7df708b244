"""What a bundle says about its language model, read from protocol buffers by their field numbers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tflrun.errors import require

Token = str | tuple[int, ...]  # a text, or token ids
_VARINT, _LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types


@dataclass
class LlmMetadata:
    start: Token = ()
    stops: list[Token] = field(default_factory=list)
    template: str = ""  # in Jinja
    affixes: dict[str, tuple[str, str]] = field(default_factory=dict)  # the older kind: text around each role's turn
    preamble: str = ""  # before the first of those turns
    max_tokens: int = 0
    suppressed: tuple[int, ...] = ()  # tokens that are never to be generated
    sliding_window: int = 0
    byte_level: bool = False  # whether SentencePiece sees bytes, spelled as in GPT-2's vocabulary


def from_litertlm(llm: bytes, executor: bytes) -> LlmMetadata:
    """From LiteRT-LM's LlmMetadata and ExecutorMetadata."""
    message = _Message(llm)
    roles = {role: message.child(3).child(number) for number, role in enumerate(("user", "assistant", "system"), 1)}
    return LlmMetadata(
        start=_token(message.child(1)),
        stops=[_token(_Message(stop)) for stop in message.blobs[2]],
        template=message.text(7),
        affixes={role: (x.text(1), x.text(2)) for role, x in roles.items() if x.text(1) or x.text(2)},
        max_tokens=message.integer(5),
        suppressed=message.child(9).integers(1),
        sliding_window=_Message(executor).child(1).child(3).integer(3),
    )


def from_task(content: bytes) -> LlmMetadata:
    """From MediaPipe's LlmParameters, or from the LlmMetadata that newer archives hold in its place."""
    message = _Message(content)
    if not message.blobs[5]:  # the stop tokens of the one, and an integer in the other
        return from_litertlm(content, b"")
    prompt = message.child(8)
    return LlmMetadata(
        start=message.text(6) or message.integers(4),
        stops=[stop.decode(errors="replace") for stop in message.blobs[5]],
        affixes={"user": (prompt.text(2), prompt.text(3))} if prompt.text(2) or prompt.text(3) else {},
        preamble=prompt.text(1),
        byte_level=1 in message.integers(7),
    )


def _token(union: "_Message") -> Token:
    return union.text(2) or union.child(1).integers(1)


class _Message:
    """Raises `Invalid` for damaged bytes."""

    def __init__(self, content: bytes) -> None:
        self.blobs, self._numbers, at = defaultdict[int, list[bytes]](list), defaultdict[int, list[int]](list), 0
        while at < len(content):
            key, at = _varint(content, at)
            number, wire = divmod(key, 8)
            require(wire in (_VARINT, _LENGTH, *_FIXED_BYTES), "a field has an unknown type")
            value, at = (0, at + _FIXED_BYTES[wire]) if wire in _FIXED_BYTES else _varint(content, at)
            if wire == _LENGTH:
                self.blobs[number].append(content[at : (at := at + value)])
            elif wire == _VARINT:
                self._numbers[number].append(value)
        require(at == len(content), "a field is cut off")

    def child(self, number: int) -> "_Message":
        return _Message(b"".join(self.blobs[number]))

    def text(self, number: int) -> str:
        return self.blobs[number][-1].decode(errors="replace") if self.blobs[number] else ""

    def integer(self, number: int) -> int:
        return _int32(self._numbers[number] or [0])[-1]

    def integers(self, number: int) -> tuple[int, ...]:
        """A repeated field, packed or not."""
        values, packed, at = [*self._numbers[number]], b"".join(self.blobs[number]), 0
        while at < len(packed):
            value, at = _varint(packed, at)
            values.append(value)
        return _int32(values)


def _int32(values: Sequence[int]) -> tuple[int, ...]:
    return tuple((value + 2**31) % 2**32 - 2**31 for value in values)


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    digits = content[at : at + 10]
    length = next((i + 1 for i, digit in enumerate(digits) if digit < 128), 0)
    require(length, "a number is cut off")
    return sum((digit & 127) << 7 * i for i, digit in enumerate(digits[:length])), at + length
