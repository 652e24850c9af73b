"""What must hold on a fake rank. There is no way back from one, so these run in a job.

`main` runs every `check_` function as rank 5 of 6, and prints the tracebacks of those that fail.
"""

import collections
import gc
import json
import math
import pickle
import resource
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest

import distrt as flow
from distrt._planning.fake_world import Gpu, Listener, allocation_of, begin
from distrt.utils.data import DataLoader, TensorDataset
from tests.ops.row import all_rows

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split
BIG = (1024, 1024)
MIB = 1 << 20


class Heard(Listener):
    def __init__(self):
        self.live = collections.Counter()
        self.clear()

    def clear(self):
        self.ops, self.notes, self.steps = [], [], []
        self.before, self.peak = self.live.copy(), self.live.copy()

    def allocated(self, allocation):
        self.live[allocation.device_type] += allocation.nbytes
        self.peak |= self.live

    def released(self, allocation):
        self.live[allocation.device_type] -= allocation.nbytes

    def ran(self, op, ctx):
        self.ops.append(op.name)

    def guessed(self, note):
        self.notes.append(note)

    def stepped(self, optimizer):
        self.steps.append(optimizer)

    def grown(self, device_type):
        return self.live[device_type] - self.before[device_type]


heard = Heard()
folder = Path()
real_results = {}


def everywhere(device="cuda"):
    return flow.placement.all(device)


def results_of(row, **where):
    """The outputs and the gradients."""
    arrays = row.arrays()
    inputs = [flow.tensor(array, **where) for array in arrays]
    if "placement" in where:
        inputs = [x.to_global(sbp=S(0)) if x.ndim else x for x in inputs]
    for tensor, needs in zip(inputs, row.differentiated(arrays), strict=True):
        tensor.requires_grad = needs
    outputs = row.function(flow, *inputs)
    outputs = [outputs] if isinstance(outputs, flow.Tensor) else list(outputs)
    if roots := [output for output in outputs if output.requires_grad]:
        flow.autograd.backward(roots, [flow.ones_like(root) for root in roots])
    return [*outputs, *(x.grad for x in inputs if x.grad is not None)]


def described(tensors):
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def check_every_op_has_the_real_shapes():
    failures = []
    for row in all_rows():
        heard.clear()
        try:
            found = results_of(row, placement=everywhere(), sbp=B)
        except Exception as error:
            failures.append(f"{row}: {error!r}")
            continue
        if described(found) != real_results[row.name] and not heard.notes:
            failures.append(f"{row}: {described(found)}, not {real_results[row.name]}")
        for tensor in found:
            shard, spec = tensor._data, tensor._spec
            if (shard.shape, shard.dtype) != (spec.local_shape, spec.dtype._numpy):
                failures.append(f"{row}: {shard} for {spec}")
    assert not failures, "\n".join(failures)


def check_the_world():
    env = flow.env
    assert (env.get_rank(), env.get_world_size()) == (5, 6)
    assert (env.get_local_rank(), env.get_node_size()) == (1, 2)
    assert flow.cuda.is_available()
    assert (flow.cuda.device_count(), flow.cuda.current_device()) == (4, 1)
    assert flow.cuda.get_device_name() == "Imagined"
    with flow.cuda.device(2):
        assert flow.ones(1, device="cuda").device == flow.device("cuda:2")
    flow.cuda.set_device(1)
    start, end = flow.cuda.Event(enable_timing=True), flow.cuda.Event(enable_timing=True)
    start.record()
    end.record()
    end.synchronize()
    flow.cuda.synchronize()
    flow.cuda.empty_cache()
    assert start.elapsed_time(end) > 0
    flow.cuda.reset_peak_memory_stats()
    before = flow.cuda.memory_allocated()
    flow.ones(BIG).pin_memory().cuda(non_blocking=True)
    assert flow.cuda.max_memory_allocated() == before + 4 * MIB
    assert flow.cuda.mem_get_info() == ((1 << 40) - before, 1 << 40)
    with pytest.raises(RuntimeError, match="a rank already"):
        begin(2, 0, 1, Listener())


def check_memory_lasts_as_long_as_its_last_view():
    x = flow.ones(BIG, device="cuda")
    view = x.t()[1:].detach()
    assert allocation_of(view) is allocation_of(x)
    del x
    assert (heard.grown("cuda"), heard.grown("cpu")) == (4 * MIB, 0)
    copy = view.reshape(-1).cpu()
    assert (heard.grown("cuda"), heard.grown("cpu")) == (4 * MIB, 4 * copy.numel())
    del view, copy
    assert (heard.grown("cuda"), heard.grown("cpu")) == (0, 0)
    shard = flow.ones(7, 3, placement=everywhere(), sbp=S(0))
    assert allocation_of(shard).nbytes == 12
    assert allocation_of(flow.ones(1, placement=flow.placement("cuda", 0), sbp=B)) is None


def check_kernels_take_their_temporaries():
    def beyond_result(function, *operands):
        heard.clear()
        result = function(*operands)  # noqa: F841
        device = operands[0].device.type
        return heard.peak[device] - heard.live[device]

    attend = flow.nn.functional.scaled_dot_product_attention
    query = flow.ones(1, 1, 1024, 64, device="cuda")
    half, padding = [query.half()] * 3, flow.zeros(1024, device="cuda")
    assert beyond_result(attend, *half, padding.expand(1024, -1)) < MIB
    assert 2 * MIB <= beyond_result(attend, *half, padding.expand(1024, -1).bool().tril()) < 3 * MIB
    on_host = [query.cpu()] * 3
    assert MIB // 2 < beyond_result(attend, *on_host, padding.cpu()) < 2 * MIB
    assert beyond_result(attend, *[query] * 3) >= 4 * MIB
    assert beyond_result(attend, *[query.half()] * 3) < MIB
    # The plain formula widens its operand and its result. A generated kernel needs neither.
    assert beyond_result(flow.atan, flow.ones(BIG, dtype=flow.float16)) == 8 * MIB
    assert beyond_result(flow.sin, flow.ones(BIG, dtype=flow.float16)) == 0


def check_a_repeated_transfer_takes_the_same_memory():
    x = flow.ones(BIG, placement=everywhere(), sbp=P)
    found = []
    for _ in range(2):
        heard.clear()
        result = x.to_global(sbp=S(1))
        found.append((heard.grown("cuda"), heard.peak["cuda"] - heard.before["cuda"]))
        del result
    # The six pieces are packed, and then padded to one length for NCCL.
    column = 4 * 1024
    assert found == [(170 * column, (170 + 1024 + 6 * 171) * column)] * 2


def check_a_huge_model_takes_no_memory():
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = flow.models.GPT(50257, 128, width=16384, layers=2, heads=128)
    nbytes = 4 * sum(p.numel() for p in model.parameters())
    assert nbytes > 4 * 7e9
    assert heard.grown("cpu") == nbytes
    flow.distribute(model, everywhere(), S(0))
    assert heard.grown("cpu") == 0
    assert heard.grown("cuda") == pytest.approx(nbytes / 6, rel=0.01)
    weight = model.token_embedding.weight
    for tensor in (weight, weight.bfloat16(), flow.ones(weight.shape)):
        assert tensor.numpy().shape == weight.shape
    assert flow.tensor(weight.numpy()).shape == weight.shape
    assert pickle.loads(pickle.dumps(weight)).shape == weight.shape
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - most < 100 << 10


def check_reads_let_a_script_go_on():
    loss = flow.ones(BIG, placement=everywhere(), sbp=S(0)).mean()
    assert not heard.notes
    assert f"{loss:.1f} {math.exp(loss.item()):.1f} {1 / float(loss)}" == "1.0 2.7 1.0"
    assert len(heard.notes) == 3
    assert "1." in str(loss)
    assert loss.isfinite()
    assert loss < 100
    assert not (loss.isnan() | (loss > 100))
    assert flow.ones(BIG, placement=everywhere(), sbp=S(0)).isfinite().all()
    heard.clear()
    x = flow.zeros(4, 5, device="cuda")
    assert x[x > 0].shape == (20,)
    assert "depends on data" in heard.notes[0]


def check_small_host_tensors_are_real():
    assert (flow.arange(4) * 2 + 1).tolist() == [1, 3, 5, 7]
    assert sorted(flow.randperm(100_000).tolist()) == list(range(100_000))
    tokens = flow.from_numpy(np.arange(1 << 20, dtype=np.int32)).long()
    assert (tokens[5:8].tolist(), tokens.max().item()) == ([5, 6, 7], (1 << 20) - 1)
    assert flow.tensor([0, 3, 0]).nonzero().tolist() == [[1]]
    with pytest.raises(IndexError):
        flow.nn.Embedding(3, 2)(flow.tensor([3]))
    assert not heard.notes
    total = flow.zeros(())
    total += flow.ones(BIG).sum()
    assert (total * 2).item() == 1
    assert len(heard.notes) == 1


def check_local_communication():
    x = flow.ones(BIG, device="cuda")
    flow.comm.all_reduce(x)
    flow.comm.broadcast(x, 0)
    flow.comm.all_gather([flow.empty_like(x) for _ in range(6)], x)
    flow.comm.reduce_scatter_tensor(x, flow.ones(6, *BIG, device="cuda"))
    flow.comm.barrier()
    seed = flow.tensor([7])
    flow.comm.broadcast(seed, 0)
    assert seed.item() == 7
    count = flow.tensor([2.0])
    flow.comm.all_reduce(count)
    assert count.item() == 12
    flow.comm.all_gather([flow.zeros(1) for _ in range(6)], count)
    flow.comm.send(x, 0)
    assert flow.comm.recv(0, (3,), flow.int64, "cpu").shape == (3,)
    assert not heard.notes
    assert flow.comm.recv(0).shape == BIG
    assert len(heard.notes) == 1


class Counted:
    def __init__(self):
        self.asked = []

    def __len__(self):
        return 23

    def __getitem__(self, index):
        self.asked.append(index)
        return {"image": flow.rand(3, 224, 224), "label": index}


def check_the_loader():
    for placement in (everywhere(), flow.placement("cuda", [0, 1])):
        dataset = Counted()
        loader = DataLoader(dataset, 20, num_workers=2, placement=placement, sbp=S(0))
        shapes = [(*batch["image"].shape, *batch["label"].shape) for batch in loader]
        assert shapes == [(20, 3, 224, 224, 20), (3, 3, 224, 224, 3)]
        assert len(dataset.asked) <= 12
    dataset = TensorDataset(flow.randn(1000, 1000), flow.arange(1000))
    batches = list(DataLoader(dataset, 500, shuffle=True, pin_memory=True))
    assert batches[0][0].shape == (500, 1000)
    assert sorted(flow.cat([labels for _, labels in batches]).tolist()) == list(range(1000))
    assert not heard.notes


def check_saves_write_nothing():
    model = flow.nn.Linear(*BIG)
    flow.distribute(model, everywhere(), S(0))
    before = set(folder.rglob("*"))
    assert not flow.checkpoint.exists(folder / "new")
    flow.checkpoint.save(folder / "new", {"model": model, "step": 3})
    assert flow.checkpoint.exists(folder / "new")
    assert flow.checkpoint.load(folder / "new", {"model": model, "step": 0})["step"] == 3
    flow.save({"model": model.state_dict(), "step": 4}, folder / "new.safetensors")
    loaded = flow.load(folder / "new.safetensors", global_src_rank=0)
    assert (loaded["model"]["weight"].shape, loaded["step"]) == (BIG, 4)
    assert set(folder.rglob("*")) == before
    assert not heard.notes


def check_loads_read_no_data():
    assert not flow.checkpoint.exists(folder / "real")
    assert flow.checkpoint.load(folder / "absent", {"step": 0}) == {"step": 0}
    assert len(heard.notes) == 2
    w = flow.zeros(2)
    assert flow.checkpoint.load(folder / "real", {"w": w, "step": 0})["step"] == 9
    assert w.tolist() == [1, 1]
    assert flow.load(folder / "real.safetensors")["w"].tolist() == [1, 1]
    assert flow.models.resnet50(weights=folder / "absent").fc.weight.shape == (1000, 2048)


class Wrapping(flow.optim.SGD):
    def step(self):
        super().step()


class Training(flow.nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, x):
        loss = (self.model(x).relu() * 2 + 1).sum()
        loss.backward()
        return loss


def check_each_step_is_heard_once():
    for device in ("cpu", "cuda"):
        for kind in (flow.optim.Adam, flow.optim.RMSprop, Wrapping):
            model = flow.nn.parallel.DistributedDataParallel(flow.nn.Linear(*BIG).to(device))
            optimizer, x = kind(model.parameters(), 0.1), flow.ones(BIG, device=device)
            scaler, graph = flow.amp.GradScaler(device), Training(model, optimizer)
            heard.clear()
            for _ in range(2):
                scaler.scale(model(x).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
            held = []
            for _ in range(3):
                graph(x)
                held.append(heard.live[device])
            assert heard.steps == [optimizer] * 5
            assert held[1] == held[2]


def check_a_graph_fuses():
    layers = flow.nn.Conv2d(3, 64, 3), flow.nn.BatchNorm2d(64), flow.nn.ReLU()
    model = flow.nn.Sequential(*layers).cuda()
    graph = Training(model, flow.optim.SGD(model.parameters(), 0.1))
    x = flow.ones(8, 3, 66, 66, device="cuda")
    graph(x)
    heard.clear()
    graph(x)
    assert {"convolution", "batch_norm", "batch_norm_backward", "sgd_step"} <= set(heard.ops)
    assert not {"relu", "relu_backward", "mul"} & set(heard.ops)


def check_no_library_was_loaded():
    transforms = flow.utils.data.transforms
    transforms.Compose([transforms.Resize(8), transforms.ToTensor()])
    assert not {"mpi4py", "cupy", "numba"} & set(sys.modules)


CHECKS = {name: check for name, check in vars().items() if name.startswith("check_")}


def main():
    global folder
    failures = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        real_results.update({row.name: described(results_of(row)) for row in all_rows()})
        flow.checkpoint.save(folder / "real", {"w": flow.full((2,), 5.0), "step": 9})
        flow.save({"w": flow.full((2,), 5.0)}, folder / "real.safetensors")
        begin(6, 5, 4, heard, gpu=Gpu("Imagined", 1 << 40))
        for name, check in CHECKS.items():
            gc.collect()
            heard.clear()
            try:
                check()
            except BaseException:
                failures[name] = traceback.format_exc()
    print(json.dumps(failures))
