"""`flow.save` and `flow.load`."""

import contextlib
import errno
import json
import os
import pickle
import stat
from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt._layout import dtypes
from distrt.checkpoint._tensor_files import TensorFiles
from tests.checkpoint.support import PLAIN, exactly, flip_byte, on_rank_0, peak_of, same_error
from tests.cuda.conftest import cuda  # noqa: F401
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, placements, sbps

LAST = WORLD - 1


@pytest.fixture
def path(folder):
    on_rank_0(folder.mkdir)
    return folder / "state.safetensors"


def awkward_tensors():
    base = flow.arange(15).reshape(5, 3)
    return {dtype._name: base.to(dtype) for dtype in dtypes.ALL} | {
        "0-d": flow.tensor(2.5),
        "empty": flow.ones(0, 3),
        "transposed": base.T,
        "strided": base[::2, 1],
        "expanded": flow.ones(1).expand(2, 2),
        "tied": base,
    }


def test_values_come_back_exactly(path):
    trained = [flow.nn.Parameter(flow.ones(2)), flow.ones(1, requires_grad=True) * 2]
    clashing = {"a.b": flow.ones(1), "a": {"b": flow.ones(2)}, "__metadata__": flow.ones(3)}
    state = {"tensors": awkward_tensors(), "trained": trained, "\udc80": flow.ones(1)}
    for value in (PLAIN | clashing | state, flow.ones(2), (), None):
        flow.save(value, path)
        assert exactly(flow.load(path)) == exactly(value)


def test_tied_tensors_come_back_tied(path):
    w = flow.nn.Parameter(flow.ones(2))
    flow.save([w.detach(), w, w.clone()], path)
    first, second, other = flow.load(path)
    assert first is second is not other
    assert isinstance(second, flow.nn.Parameter)


def test_the_safetensors_library_reads_and_writes_the_same_files(path):
    from safetensors.torch import load_file, save_file

    tensors = awkward_tensors()
    flow.save(tensors, path)
    theirs = load_file(path)
    assert {name: (str(t.dtype)[6:], t.tolist()) for name, t in theirs.items()} == {
        name: (t.dtype._name, t.tolist()) for name, t in tensors.items()
    }
    save_file(theirs, path.with_name("theirs"), metadata={"note": "x"})
    assert exactly(sorted(flow.load(path.with_name("theirs")).items())) == exactly(
        sorted(tensors.items())
    )


def write_hub_folder(folder, tensors):
    """Like the hub's cache, in which each file is a link. Returns the index."""
    weight_map = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        flow.save({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file[:7])
        (folder / file).symlink_to(file[:7])
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


@pytest.mark.mpi
def test_a_hub_index_opens_like_one_file(path):
    tensors = awkward_tensors()
    index = on_rank_0(lambda: write_hub_folder(path.parent, tensors))
    assert exactly(flow.load(index)) == exactly(tensors)
    assert exactly(flow.load(index, LAST, everywhere())) == exactly(tensors)
    with contextlib.ExitStack() as stack:
        files = TensorFiles("test", index, stack)
        for name, entry in files.header.entries.items():
            box = tuple(range(size // 2, size) for size in entry.shape)
            expected = tensors[name][tuple(slice(span.start, None) for span in box)]
            assert files.read_part(entry, box).tolist() == expected.tolist()


def test_a_bad_hub_index_is_refused(path):
    index = write_hub_folder(path.parent, {"a": flow.ones(1)})
    for weight_map, kind, message in [
        (None, RuntimeError, 'no "weight_map"'),
        ({"a": "../model-0.safetensors"}, RuntimeError, "not the name of a file in the folder"),
        ({"a": "absent"}, FileNotFoundError, "absent"),
        ({"b": "model-0.safetensors"}, RuntimeError, "model-0.safetensors: it lacks 'b'"),
    ]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(kind, match=message):
            flow.load(index)
    flow.save(7, index)
    assert flow.load(index) == 7


def test_a_pickle_is_refused_with_a_line_that_converts_it(path):
    import torch

    path.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(RuntimeError, match="it is a pickle"):
        flow.load(path)
    torch.save(dict.fromkeys("ab", torch.ones(2, 3).T), path)
    with pytest.raises(RuntimeError, match="it is a pickle") as caught:
        flow.load(path)
    exec(str(caught.value).splitlines()[1].strip(), {})
    assert flow.load(path.with_suffix(".converted.safetensors"))["b"].shape == (3, 2)


def test_a_failed_save_leaves_the_old_file(path):
    flow.save(1, path)
    with pytest.raises(TypeError, match=r"'model' is of type Linear.*save its state_dict"):
        flow.save({"model": flow.nn.Linear(1, 1)}, path)
    full = OSError(errno.ENOSPC, "No space left")
    for function in ("write", "fsync", "replace"):
        with mock.patch.object(os, function, side_effect=full), pytest.raises(OSError) as caught:
            flow.save(2, path)
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert (flow.load(path), os.listdir(path.parent)) == (1, [path.name])


def test_permissions_and_links(path):
    previous = os.umask(0o027)
    try:
        flow.save(1, path)
    finally:
        os.umask(previous)
    link = path.with_name("latest")
    link.symlink_to(path)
    flow.save(2, link)
    assert (flow.load(path), stat.S_IMODE(path.stat().st_mode)) == (2, 0o640)


def test_bad_paths_and_arguments(path):
    os.mkfifo(path)
    for call, kind, message in [
        (lambda: flow.save(1, path), RuntimeError, "not a regular file"),
        (lambda: flow.load(path), RuntimeError, "not a regular file"),
        (lambda: flow.save(1, path.parent), IsADirectoryError, "save"),
        (lambda: flow.load(path.parent), RuntimeError, "flow.checkpoint.load"),
        (lambda: flow.save(1, path.parent / "no" / "file"), FileNotFoundError, "no/file"),
        (lambda: flow.load(path.parent / "nothing"), FileNotFoundError, "nothing"),
        (lambda: flow.save(path, {}), TypeError, "cannot be stored"),
        (lambda: flow.load(3), TypeError, "expected a path"),
        (lambda: flow.save(1, path, global_dst_rank=99), ValueError, "is 99"),
        (lambda: flow.load(path, "cpu"), TypeError, "global_src_rank must be a rank"),
        (lambda: flow.load(path, map_location=len), TypeError, "map_location"),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_an_altered_tensor_is_named(path):
    flow.save({"w": flow.ones(3)}, path)
    flip_byte(path, -1)
    with pytest.raises(RuntimeError, match=r"state\.safetensors: 'w' has the wrong checksum"):
        flow.load(path)


def test_devices(path, cuda):  # noqa: F811
    flow.save([flow.ones(2, 3).cuda().T, flow.ones(2)], path)
    for location, expected in [(None, [True, False]), ("cpu", [False] * 2), ("cuda", [True] * 2)]:
        loaded = flow.load(path, map_location=location)
        assert [tensor.is_cuda for tensor in loaded] == expected
        assert loaded[0].tolist() == [[1, 1]] * 3


@pytest.mark.mpi
def test_global_tensors_are_written_whole_by_one_rank(path):
    array = np.arange(15, dtype="f4").reshape(5, 3)
    tensors = [make(array, sbp, mesh) for mesh in placements() for sbp in sbps(2, mesh)]
    for writer in (None, LAST):
        mine = path if (writer or 0) == RANK else None
        flow.save({"tensors": tensors, "rank": RANK}, mine, global_dst_rank=writer)
        loaded = flow.load(path)
        assert loaded["rank"] == (writer or 0)
        assert all(t.is_local and t.tolist() == array.tolist() for t in loaded["tensors"])


@pytest.mark.mpi
def test_loading_as_global_tensors(path):
    on_rank_0(lambda: flow.save({"w": flow.nn.Parameter(flow.arange(3.0)), "step": 7}, path))
    for source in (None, LAST):
        mine = path if source in (None, RANK) else None
        for mesh in [*placements(), *([] if source is None else [None])]:
            loaded = flow.load(mine, global_src_rank=source, map_location=mesh)
            w = loaded["w"]
            assert (w.placement, set(w.sbp)) == (mesh or flow.placement("cpu", [LAST]), {B})
            assert (w.tolist(), w.requires_grad, w.is_leaf) == ([0, 1, 2], True, True)
            assert loaded["step"] == 7


@pytest.mark.mpi
def test_one_ranks_failure_is_an_error_on_all(path):
    tensors = [make([1.0, 2.0], S(0)), make([1.0], P)]
    with same_error(FileNotFoundError, "nowhere"):
        flow.save(tensors, path.parent / "nowhere" / "file", global_dst_rank=LAST)
    with same_error(TypeError, "of type set"):
        flow.save([set() if RANK == LAST else None, tensors], path)
    flow.save(tensors, path)
    on_rank_0(lambda: flip_byte(path, -1))
    with same_error(RuntimeError, "wrong checksum"):
        flow.load(path, global_src_rank=LAST)
    if WORLD > 1:
        mine = path.with_name(str(RANK))
        flow.save(flow.tensor(RANK), mine)
        with same_error(RuntimeError, "different files"):
            flow.load(mine, map_location=everywhere())


@pytest.mark.mpi
def test_saving_holds_one_whole_tensor_at_a_time(path):
    tensors = [flow.ones(2048, 1024, placement=everywhere(), sbp=S(0)) for _ in range(4)]
    assert peak_of(lambda: flow.save(tensors, path)) < 1.5 * 2048 * 1024 * 4
