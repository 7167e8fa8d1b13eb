"""A second decoder of deltas, which follows docs/delta-format.md and shares nothing with the first."""

import bisect
import itertools
import struct
from pathlib import Path

import safetensors
from xxhash import xxh3_128

CHUNK = 2_097_152
FLOATS = {
    "BF16": (16, 7, 255),
    "F16": (16, 10, 31),
    "F8_E4M3": (8, 3, 15),
    "F8_E4M3FNUZ": (8, 3, 15),
    "F8_E5M2": (8, 2, 31),
    "F8_E5M2FNUZ": (8, 2, 31),
    "F8_E8M0": (8, 0, 255),
}
OTHER_SMALL = {"BOOL", "F4", "F6_E2M3", "F6_E3M2", "U8", "I8"}


class RangeDecoder:
    def __init__(self, code: bytes):
        self.input = itertools.chain(code, itertools.repeat(0))
        self.value = self.read(8)
        self.range = 2**64 - 1

    def read(self, count: int) -> int:
        return int.from_bytes(bytes(itertools.islice(self.input, count)), "big")

    def peek(self, n: int) -> int:
        return self.value // (self.range >> n)

    def take(self, begin: int, end: int, n: int) -> None:
        unit = self.range >> n
        self.value -= unit * begin
        self.range = unit * (end - begin)
        if self.range < 2**32:
            self.value = (self.value << 32) + self.read(4)
            self.range <<= 32

    def bits(self, n: int) -> int:
        x = self.peek(n)
        self.take(x, x + 1, n)
        return x

    def flag(self, model: list[int]) -> bool:
        chance, seen = model
        is_set = self.peek(16) >= chance
        self.take(*((chance, 65536) if is_set else (0, chance)), 16)
        rate = seen.bit_length()
        model[:] = chance - (chance >> rate) if is_set else chance + ((65536 - chance) >> rate), min(seen + 1, 64)
        return is_set


def survival(d: int) -> int:
    return (16384 - d % 8192) << (10 - d // 8192)


def clamp(x: int, low: int, high: int) -> int:
    return max(low, min(x, high))


def read_table(coder: RangeDecoder, version: int) -> tuple[list[int], list[list[int]]]:
    """Each class's hazard, and the start of the flag models in each context."""
    if version == 1:
        return [((2 + c % 2) << (c // 2)) // 2 for c in (coder.bits(5) for _ in range(16))], [[32768, 1]] * 18
    hazard, unexpected, far, c = [], [32768, 1], [32768, 1], 0
    for _ in range(16):
        c = min(c + 2, 31) if c > 0 else 0
        if coder.flag(unexpected):
            c = coder.bits(5) if coder.flag(far) else (c + 2 * coder.bits(1) - 1) % 32
        hazard.insert(0, ((2 + c % 2) << (c // 2)) // 2 if c > 0 else 0)
    return hazard, [[min(65536 * 20480**2 // (20480**2 + hazard[max(k - 2, 0)] ** 2), 65408), 8] for k in range(18)]


def decode_chunk(old: bytes, dtype: str, count: int, code: bytes, version: int) -> bytes:
    word_bits, shift, mask = FLOATS.get(dtype, (8 if dtype in OTHER_SMALL else 16, 0, 0))
    layout = f"<{len(old) * 8 // word_bits}{'B' if word_bits == 8 else 'H'}"
    words = list(struct.unpack(layout, old))
    coder = RangeDecoder(code)
    first = coder.bits(8)
    hazard, guesses = read_table(coder, version)
    start = [0, *itertools.accumulate(hazard[clamp(((word >> shift) & mask) - first, 0, 15)] for word in words)]
    models = [[list(guess) for guess in guesses] for _ in range(2)]
    origin = 0
    for _ in range(count):
        while coder.peek(24) < 16384:
            coder.take(0, 16384, 24)
            origin += 81920
        d = bisect.bisect_left(range(81921), -coder.peek(24), key=lambda d: -survival(d)) - 1
        i = bisect.bisect_right(start, origin + d) - 1
        coder.take(survival(min(start[i + 1] - origin, 81920)), survival(max(start[i] - origin, 0)), 24)
        origin = start[i + 1]

        exponent = (words[i] >> shift) & mask
        octave = 0
        while octave < word_bits - 1 and coder.flag(models[octave > 0][clamp(exponent + octave - first + 2, 0, 17)]):
            octave += 1
        size = 1 if octave == 0 else (1 << octave) + coder.bits(octave)
        words[i] = (words[i] - size if coder.bits(1) else words[i] + size) % 2**word_bits
    return struct.pack(layout, *words)


def read_tensors(path: Path) -> dict[str, dict]:
    """Each tensor's dtype, shape and data, in the order of the format."""
    return dict(sorted(safetensors.deserialize(path.read_bytes()), key=lambda item: item[0].encode()))


def chunks(data: bytes) -> list[bytes]:
    return [bytes(data[offset : offset + CHUNK]) for offset in range(0, len(data), CHUNK)]


def layout_hash(tensors: dict[str, dict]) -> bytes:
    lines = (f"{len(name.encode())} {name} {t['dtype']} {t['shape']}\n" for name, t in tensors.items())
    return xxh3_128("".join(lines).encode()).digest()


def weights_hash(tensors: dict[str, dict]) -> str:
    digests = (xxh3_128(chunk).digest() for tensor in tensors.values() for chunk in chunks(tensor["data"]))
    return xxh3_128(layout_hash(tensors) + b"".join(digests)).hexdigest()


def numbers(index: bytes):
    value = shift = 0
    for byte in index:
        value |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            yield value
            value = shift = 0


def apply(base: Path, delta: Path) -> dict[str, dict]:
    tensors = read_tensors(base)
    index, payload = (bytes(part["data"]) for part in read_tensors(delta).values())
    with safetensors.safe_open(delta, "numpy") as file:
        metadata = file.metadata()
    version = int(metadata["format_version"])
    assert (metadata["format"], version) in [("noria-delta", 1), ("noria-delta", 2)]
    text = "".join(f"{key}={value}\n" for key, value in sorted(metadata.items()) if key != "checksum")
    assert metadata["checksum"] == xxh3_128(text.encode() + index + payload).hexdigest()
    assert metadata["layout_hash"] == layout_hash(tensors).hex()
    assert metadata["base_hash"] == weights_hash(tensors)

    entries = numbers(index)
    for tensor in tensors.values():
        result = bytearray()
        for chunk in chunks(tensor["data"]):
            count = next(entries)
            size = next(entries) if count else 0
            code, payload = payload[:size], payload[size:]
            result += (
                chunk
                if count == 0
                else code
                if size == len(chunk)
                else decode_chunk(chunk, tensor["dtype"], count, code, version)
            )
        tensor["data"] = result
    assert metadata["result_hash"] == weights_hash(tensors)
    return tensors
