"""A copy of a sharded bucket in a folder, which gets its versions when a test says so, and perhaps damaged."""

import json
import os
import shutil


def relay(source, copy, damaged_share=None):
    """Mends what was damaged before. `damaged_share` is the `(parts, index)` to spoil in the newest version."""
    shutil.copytree(source, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns("manifests"), copy_function=_mend)
    manifests = sorted((source / "manifests").glob("*.json"))
    if damaged_share:
        newest, offset = json.loads(manifests[-1].read_text()), 0
        part = copy / "objects" / newest["name"] / newest["kind"] / "part-00000.bin"
        content = bytearray(part.read_bytes())
        for section in newest["sections"]:
            if (section["rank"], section["parts"], section["index"]) == (0, *damaged_share):
                content[offset + section["size"] // 2] ^= 1
            offset += section["size"]
        assert content != part.read_bytes()
        part.write_bytes(content)
    (copy / "manifests").mkdir(exist_ok=True)
    for manifest in manifests:
        if not (copy / "manifests" / manifest.name).exists():
            os.link(manifest, copy / "manifests" / manifest.name)


def _mend(source, copy):
    shutil.copyfile(source, f"{copy}.new")
    os.replace(f"{copy}.new", copy)
