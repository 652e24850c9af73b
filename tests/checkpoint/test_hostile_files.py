"""Whatever an index or a header holds, reading it gives values or a clean error."""

import copy
import json
import os
import random

import pytest

import distrt as flow
from distrt.checkpoint._documents import encode_document
from tests.checkpoint.support import PLAIN, Holder, exactly, read_members, write_members

ODD = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**63, 10**30, 1.5),
    *("", "x", "../x", "/x", "a\0", "float64", "F64", "cuda"),
    *([], [[]], [0, 2**40], [0] * 100, {}, {"tensor": {}}, {"dict": [[[], 1]]}, {"int": 1}),
]


def sample():
    w = flow.ones(2, 3)
    return {"w": w, "holder": Holder(tied=w, n=flow.arange(2), none=flow.ones(0)), "plain": PLAIN}


def mutated(document, rng):
    """With one part replaced, removed or repeated."""
    document = copy.deepcopy(document)
    node = document
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.15:
            break
        node = node[key]
    choice = rng.random()
    if choice < 0.15:
        del node[key]
    elif choice < 0.25 and isinstance(node, list):
        node.append(node[key])
    else:
        node[key] = rng.choice(ODD)
    return document


def garbled(data, rng):
    start = rng.randrange(len(data))
    return data[:start] + rng.choice(
        [b"", bytes([data[start] ^ 1 << rng.randrange(8)]) + data[start + 1 :]]
    )


def error_of(load, path):
    """None if it loads. An error must name the file."""
    try:
        load()
    except (RuntimeError, FileNotFoundError) as error:
        assert type(error) is not RecursionError
        assert str(path) in str(error) or "map_location" in str(error)
        return error
    return None


def test_fuzzed_indexes(folder):
    def load():
        flow.checkpoint.load(folder, {"w": flow.zeros(2, 3), "holder": Holder()})

    flow.checkpoint.save(folder, sample())
    rng, members, index = random.Random(0), read_members(folder), folder / "index.json"
    text, errors = index.read_bytes(), []
    for _ in range(1000):
        write_members(folder, mutated(members, rng))
        errors.append(error_of(load, folder))
    assert len(set(map(str, errors))) > 100
    for _ in range(300):
        index.write_bytes(garbled(text, rng))
        assert error_of(load, index)


def test_an_index_with_a_wrong_checksum_is_not_parsed(folder, monkeypatch):
    flow.checkpoint.save(folder, {})
    index = folder / "index.json"
    index.write_text(index.read_text()[:-2] + ', "junk": [[], []]}')
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(RuntimeError, match="its checksum is wrong"):
        flow.checkpoint.load(folder, {})


def split_file(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def write_file(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_fuzzed_headers(tmp_path):
    path, rng = tmp_path / "file", random.Random(0)
    value = sample()
    value["holder"] = value["holder"].state_dict()
    flow.save(value, path)
    whole, (header, data), errors = path.read_bytes(), split_file(path), []
    members = json.loads(header["__metadata__"]["distrt"])
    members = {key: members[key] for key in ("value", "ties", "checksums")}
    for _ in range(500):
        metadata = {"distrt": encode_document("distrt-file", mutated(members, rng))}
        for changed in (mutated(header, rng), header | {"__metadata__": metadata}):
            write_file(path, changed, data)
            errors.append(error_of(lambda: flow.load(path), path))
    assert len(set(map(str, errors))) > 100
    for _ in range(300):
        path.write_bytes(garbled(whole, rng))
        if not error_of(lambda: flow.load(path), path):
            assert exactly(flow.load(path)["w"]) == exactly(value["w"])


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def claim(shape, cuts):
    return lambda members: members["tensors"]["w"].update(shape=shape, cuts=cuts)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda m: m["files"][0].update(name="../outside"), "not the name of a file in the folder"),
        (lambda m: m["files"][0].update(name="/outside"), "not the name of a file in the folder"),
        (lambda m: m["files"][0].update(name=".."), "not the name of a file in the folder"),
        (lambda m: m["files"][0].update(size=2**60), "blocks of 8 bytes"),
        (lambda m: m["tensors"].update(again=m["tensors"]["w"]), "does not start where"),
        (lambda m: m.update(state={"dict": [["w", nested(200)]]}), "nested more than 64"),
        (claim([2**40], [[0, 2**40]]), "the most is 4194304"),
        (claim([2**62, 2**62, 0], [[0, 2**62], [0, 2**62], [0]]), "too large"),
        (claim([2] * 60, [[0, 1, 2]] * 60), f"must have {2**60} items"),
        (claim([2], [[0, 1]]), "must rise from 0 to the size"),
    ],
)
def test_absurd_indexes(folder, change, message):
    flow.checkpoint.save(folder, {"w": flow.ones(2)})
    members = read_members(folder)
    change(members)
    write_members(folder, members)
    with pytest.raises(RuntimeError, match=f"index.json: .*{message}"):
        flow.checkpoint.load(folder, {"w": None})


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    "header, message",
    [
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"a":' + b"9" * 100_000 + b"}", "damaged"),
        ({"a": entry([2**40], 0, 2**42)}, "header describes"),
        ({"a": entry([2**40], 0, 4)}, "do not fit"),
        ({"a": entry([1], 0, 4), "b": entry([1], 0, 4)}, "does not start where"),
        ({"a": entry([1], -4, 0)}, "must be from 0"),
        ({"a": entry([4], 0, 4, "F8_E5M2")}, "'F8_E5M2', which distrt lacks"),
    ],
    ids=range(7),
)
def test_absurd_headers(tmp_path, header, message):
    write_file(tmp_path / "file", header, bytes(4))
    with pytest.raises(RuntimeError, match=message):
        flow.load(tmp_path / "file")


def test_a_header_of_absurd_length_is_not_read(tmp_path):
    path = tmp_path / "file"
    path.write_bytes((2**39).to_bytes(8, "little") + b"{")
    os.truncate(path, 2**40)
    with pytest.raises(RuntimeError, match="a header has at most"):
        flow.load(path)
