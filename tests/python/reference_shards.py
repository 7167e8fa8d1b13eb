"""A second reader of sharded buckets, which follows docs/bucket-format.md with numpy."""

import json

import numpy as np
import reference_decoder
from xxhash import xxh3_128

_WIDTHS = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "I64": 8}


def mix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def weights_hash(tensors):
    """Each is a dtype and an array with one more dimension, for an element's bytes."""
    lanes = [0] * 4
    for name, (dtype, array) in tensors.items():
        shape = list(array.shape[:-1])
        seed = int.from_bytes(xxh3_128(f"{name} {dtype} {shape}".encode()).digest()[:8], "little")
        rows = array.reshape(-1, array.shape[-1] * (shape[-1] if shape else 1))
        for (row, column), word in np.ndenumerate(rows if array.shape[-1] == 1 else rows.view("<i2")):
            low = mix(mix(seed + row) + column // 1024)
            factors, keys = mix(low) << 64 | low, mix(column % 1024)
            for lane in range(4):
                key = (keys >> 16 * lane) % 2**16 | 1
                lanes[lane] += int(word) * (key - 2**16 * (key >> 15)) * ((factors >> 32 * lane) % 2**32 | 1)
    return b"".join((lane % 2**32).to_bytes(4, "little") for lane in lanes).hex()


def tiles(layout, section):
    """The name and the slices of each tile of a section."""
    for name, tensor in sorted(layout["tensors"].items()):
        placement = layout["placements"][tensor["placement"]]
        for holder in placement["holders"]:
            if holder["rank"] != section["rank"] or placement["parts"] != section["parts"]:
                continue
            spans = [[start, start + size] for start, size in zip(holder["offset"], holder["size"], strict=True)]
            if "dim" in placement:
                span, width = spans[placement["dim"]], placement["shape"][placement["dim"]] // placement["parts"]
                span[:] = max(span[0], section["index"] * width), min(span[1], (section["index"] + 1) * width)
            elif placement["index"] != section["index"]:
                continue
            if all(start < end for start, end in spans):
                yield name, tuple(slice(*span) for span in spans)


def replay(bucket, scratch):
    """Yields the tensors after each manifest, of a bucket that starts with an anchor."""
    tensors = {}
    for path in sorted(bucket.glob("manifests/??????????.json")):
        manifest = json.loads(path.read_text())
        layout = json.loads((bucket / f"layouts/{manifest['layout']}.json").read_text())
        for name, tensor in layout["tensors"].items():
            shape = [*layout["placements"][tensor["placement"]]["shape"], _WIDTHS[tensor["dtype"]]]
            tensors.setdefault(name, (tensor["dtype"], np.zeros(shape, np.uint8)))
        parts = {}
        for section in manifest["sections"]:
            part = bucket / f"objects/{manifest['name']}/{manifest['kind']}/part-{section['rank']:05}.bin"
            rest = parts.get(part) or part.read_bytes()
            content, parts[part] = rest[: section["size"]], rest[section["size"] :]
            views = {name: tensors[name][1][slices] for name, slices in tiles(layout, section)}
            if manifest["kind"] == "delta":
                content = _apply(views, tensors, content, scratch)
            for view in views.values():
                view[...] = np.frombuffer(content[: view.size], np.uint8).reshape(view.shape)
                content = content[view.size :]
        assert weights_hash(tensors) == manifest["weights_hash"]
        yield tensors


def _apply(views, tensors, delta, scratch):
    header, data = {}, b""
    for name, view in views.items():
        span = [len(data), len(data) + view.size]
        header[name] = {"dtype": tensors[name][0], "shape": view.shape[:-1], "data_offsets": span}
        data += view.tobytes()
    text = json.dumps(header).encode()
    (scratch / "old").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (scratch / "delta").write_bytes(delta)
    return b"".join(tensor["data"] for tensor in reference_decoder.apply(scratch / "old", scratch / "delta").values())
