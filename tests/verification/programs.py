"""Scripts for `distrt verify`: some with one planted bug each, and some that are correct.

In a script with a bug, `# BUG` marks the line that must be reported. The tests run a few of each
kind, and scripts/bench/verify.py runs all.
"""

import textwrap

PRELUDE = """\
import itertools, os, random, tempfile
import numpy as np
import distrt as flow
from distrt import nn
from distrt.nn import functional as F

rank, world = flow.env.get_rank(), flow.env.get_world_size()
everywhere = flow.placement.all("cpu")
B, P, S0, S1 = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split(0), flow.sbp.split(1)
DDP = nn.parallel.DistributedDataParallel
flow.manual_seed(0)

def randn(*shape, sbp=S0):
    return flow.randn(*shape, placement=everywhere, sbp=sbp)

def mlp(width=32):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 4))

def train(model, loss_of, optimizer=None):
    optimizer = optimizer or flow.optim.Adam(model.parameters(), lr=0.01)
    for step in itertools.count():
        optimizer.zero_grad()
        loss_of(step).backward()
        optimizer.step()

def batch(step, rows=24):
    return flow.tensor(np.random.default_rng(step).normal(size=(rows, 8)), dtype=flow.float32)

"""


def script(body):
    return PRELUDE + textwrap.dedent(body).lstrip("\n")


def line_of_bug(source):
    (line,) = [n for n, text in enumerate(source.splitlines(), 1) if text.endswith("# BUG")]
    return line


BUGS = {
    "clipping by a local norm, until the ranks diverge": """
        model = flow.distribute(mlp(), everywhere, {"0.weight": S0})
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
        for step in itertools.count():
            optimizer.zero_grad()
            model(randn(13, 8)).square().mean().backward()
            grad = model[0].weight.grad
            grad.mul_(1 / grad.to_local().norm().item())  # BUG
            optimizer.step()
    """,
    "a threshold from NumPy that depends on the shard": """
        x = randn(13, 8)
        for _ in range(2):
            mask = x > x.to_local().numpy().max() / np.float32(4)  # BUG
            count = mask.sum().item()
    """,
    "a small learning rate times the world size, under autocast": """
        model = flow.distribute(nn.Linear(8, 4), everywhere)
        optimizer = flow.optim.SGD(model.parameters(), lr=1e-4 * world)
        for step in itertools.count():
            optimizer.zero_grad()
            with flow.autocast("cpu"):
                loss = model(randn(13, 8)).square().mean()
            loss.backward()
            optimizer.step()  # BUG
    """,
    "weight decay on one rank, under autocast": """
        model = DDP(nn.Linear(8, 4))
        optimizer = flow.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.01 * rank)
        for step in itertools.count():
            optimizer.zero_grad()
            with flow.autocast("cpu"):
                loss = model(batch(step).chunk(world)[rank]).square().mean()
            loss.backward()
            optimizer.step()  # BUG
    """,
    "mean over to_local": """
        model = flow.distribute(mlp(), everywhere)
        def loss_of(step):
            errors = model(randn(13, 8)).square()
            return errors.to_local().mean().to_global(everywhere, P)  # BUG
        train(model, loss_of)
    """,
    "mean of means over uneven shards": """
        x = randn(13, 8) + flow.arange(13.0, placement=everywhere, sbp=S0)[:, None]
        mean = (x.to_local().mean() / world).to_global(everywhere, P)  # BUG
        print((x - mean).sum().item())
    """,
    "seed that depends on the rank": """
        x = randn(12, 8)
        flow.manual_seed(rank)
        noise = flow.randn(x.to_local().shape).to_global(everywhere, S0)  # BUG
        print((x + noise).sum().item())
    """,
    "NumPy unseeded, so each rank shuffles in its own way": """
        order = np.array_split(np.random.permutation(24), world)[rank]
        x = batch(0)[flow.tensor(order)].to_global(everywhere, S0)  # BUG
        print(x.sum().item())
    """,
    "causal mask from local positions": """
        scores = randn(12, 12)
        rows = flow.arange(len(scores.to_local()))[:, None]
        mask = (flow.arange(12) > rows).to_global(everywhere, S0)  # BUG
        print(scores.masked_fill(mask, -np.inf).softmax(-1))
    """,
    "softmax of a shard of the classes": """
        logits = randn(6, 12, sbp=S1)
        p = logits.to_local().softmax(-1).to_global(everywhere, S1)  # BUG
        print(p.log().mean().item())
    """,
    "partial product called broadcast": """
        x, w = randn(4, 12, sbp=S1), randn(12, 5)
        y = (x.to_local() @ w.to_local()).to_global(everywhere, B)  # BUG
        print(y.relu().sum().item())
    """,
    "bias added by every rank": """
        x, w, bias = randn(4, 12, sbp=S1), randn(12, 5), randn(5, sbp=B)
        y = F.linear(x.to_local(), w.to_local().T, bias.to_local()).to_global(everywhere, P)  # BUG
        print(y.sum().item())
    """,
    "rows dealt out in turns but joined in blocks": """
        x = batch(0)[rank::world].to_global(everywhere, S0)  # BUG
        print((x * randn(24, 8)).sum().item())
    """,
    "the whole batch on every rank": """
        model = flow.distribute(mlp(), everywhere)
        def loss_of(step):
            x = batch(step).to_global(everywhere, S0)  # BUG
            return model(x).square().mean()
        train(model, loss_of)
    """,
    "custom rule that splits a normalised dimension": """
        @flow.custom_op("bn->bn")
        def normalise(x):
            return x / x.square().sum(-1, keepdim=True).sqrt()
        y = normalise(randn(4, 12, sbp=S1))  # BUG
        print(y.sum().item())
    """,
    "custom rule that calls a square linear": """
        @flow.custom_op("bn->bn", linear=(0,))
        def square(x):
            return x * x
        y = square(randn(4, 12, sbp=S1) @ randn(12, 5))  # BUG
        print(y.sum().item())
    """,
    "custom backward that centres each shard": """
        class Centre(flow.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x - x.mean(0)
            @staticmethod
            def backward(ctx, grad):
                local = grad.to_local()
                return (local - local.mean(0)).to_global(everywhere, S0)  # BUG
        model = flow.distribute(mlp(), everywhere)
        train(model, lambda step: Centre.apply(model(randn(12, 8))).exp().mean())
    """,
    "gradient of a shard scaled by a hook": """
        model = flow.distribute(mlp(), everywhere)
        def loss_of(step):
            y = model(randn(12, 8))
            local = y.to_local()  # BUG
            local.register_hook(lambda grad: grad / world)
            return local.square().sum().to_global(everywhere, P) + y.sum()
        train(model, loss_of)
    """,
    "DDP with unequal batches": """
        model = DDP(mlp())
        optimizer = flow.optim.AdamW(model.parameters())
        for step in itertools.count():
            optimizer.zero_grad()
            loss = model(batch(step, 13).tensor_split(world)[rank]).square().mean()
            loss.backward()  # BUG
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    """,
    "DDP that never averages": """
        model = DDP(mlp())
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
        for step in itertools.count():
            with model.no_sync():
                model(batch(step).chunk(world)[rank]).square().mean().backward()  # BUG
            optimizer.step()
    """,
    "learning rate that depends on the rank": """
        model = DDP(mlp())
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1 / (rank + 1))
        for step in itertools.count():
            optimizer.zero_grad()
            model(batch(step).chunk(world)[rank]).square().mean().backward()
            optimizer.step()  # BUG
    """,
    "gradients clipped by a shard's norm": """
        model = flow.distribute(mlp(), everywhere, {"0.weight": S0})
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
        for step in itertools.count():
            optimizer.zero_grad()
            model(randn(12, 8, sbp=B)).square().mean().backward()
            for p in model.parameters():
                shard = p.grad.to_local()
                shard /= shard.norm()  # BUG
            optimizer.step()
    """,
    "a replica written by rank 0 alone": """
        model = flow.distribute(mlp(), everywhere)
        if rank == 0:
            model[2].bias.data.to_local().zero_()  # BUG
        train(model, lambda step: model(randn(12, 8)).square().mean())
    """,
    "a shard written through NumPy": """
        x = randn(12, 8)
        x.to_local().numpy()[0] = 0  # BUG
        print(x.sum().item())
    """,
    "count of labels read from a shard": """
        losses, mask = randn(12).square(), randn(12) > -0.5
        count = mask.to_local().sum().item()
        loss = (losses * mask).sum() / max(count, 1)  # BUG
    """,
    "one percent in float32, in the third step": """
        model = flow.distribute(mlp(256), everywhere)
        def loss_of(step):
            y = model(randn(256, 8))
            y = y * (1.01 if step == 2 and world > 1 else 1.0)  # BUG
            return y.square().mean()
        train(model, loss_of)
    """,
    "another op on several ranks": """
        x = randn(12, 8)
        if world == 1:
            y = x.relu()
        else:
            y = F.gelu(x)  # BUG
        print(y.sum().item())
    """,
    "a replay that shifts within shards": """
        class Step(nn.Graph):
            def __init__(self):
                super().__init__()
                self.model = flow.distribute(mlp(), everywhere)
                self.add_optimizer(flow.optim.Adam(self.model.parameters()))
            def build(self, x):
                shifted = x.to_local().roll(1, 0).to_global(everywhere, S0)  # BUG
                loss = self.model(x - shifted / 2).square().mean()
                loss.backward()
                return loss
        graph = Step()
        for step in itertools.count():
            graph(randn(12, 8) * step)
    """,
    "scale in a PyTorch model": """
        import torch
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 4)
            def forward(self, x):
                y = torch.tanh(self.layer(x))
                return torch.sum(y * y) / (len(x) // world)  # BUG
        model = flow.distribute(flow.from_torch(Model()), everywhere)
        train(model, lambda step: model(randn(12, 8)))
    """,
    "batch statistics of a shard, under autocast": """
        model = flow.distribute(mlp(), everywhere)
        def loss_of(step):
            with flow.autocast("cpu", flow.bfloat16):
                y = model(randn(12, 8)).to_local()
                y = ((y - y.mean(0)) / y.std(0)).to_global(everywhere, S0)  # BUG
                return y.exp().mean()
        train(model, loss_of)
    """,
    "a sum called a mean, once a scaler has stopped overflowing": """
        model = flow.distribute(mlp(), everywhere)
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
        scaler = flow.amp.GradScaler("cpu", init_scale=2.0**22)
        for step in itertools.count():
            optimizer.zero_grad()
            with flow.autocast("cpu", flow.float16):
                loss = model(randn(12, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if scaler.get_scale() < 2**20:
                logged = loss.to_global(sbp=B).to_local().to_global(everywhere, P)  # BUG
    """,
    "NaN from an empty shard": """
        x = randn(1, 8)
        total = (x.to_local().mean(0) * len(x.to_local())).to_global(everywhere, P)  # BUG
    """,
}

CORRECT = {
    "data parallel with uneven shards": """
        model = flow.distribute(mlp(), everywhere)
        train(model, lambda step: model(randn(13, 8)).square().mean())
    """,
    "more ranks than rows": """
        model = flow.distribute(mlp(), everywhere)
        train(model, lambda step: model(randn(1, 8)).square().mean())
    """,
    "wide ReLUs with tensor parallelism": """
        model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(384, 384), nn.ReLU())))
        flow.distribute(model, everywhere, {"[04].weight": S0, "[04].bias": S0, "[26].weight": S1})
        def loss_of(step):
            x = randn(1024, 384, sbp=B)
            for layer in model:
                x = layer(x)
            return x.square().mean()
        train(model, loss_of)
    """,
    "Adam on gradients that are only rounding": """
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
        flow.distribute(model, everywhere)
        train(model, lambda step: model(randn(50, 8) + 30).square().sum())
    """,
    "sums that cancel": """
        x = randn(3000, 8) * 100
        centred = x - x.mean(0)
        residue = centred.sum(0)
        print(residue.sign(), residue.argmax(), flow.cat([x, -x]).sum() / residue.abs().max())
    """,
    "long sums": """
        x = flow.rand(400_000, 3, placement=everywhere, sbp=S0)
        print(x.sum(0), x.cumsum(0)[-1], (x.T @ x), x.var(0), flow.full_like(x, 0.1).mean(0))
    """,
    "ties in a partial sum": """
        x = randn(64, 96, sbp=S1)
        w = flow.ones(96, 1, placement=everywhere, sbp=S0)
        both = flow.cat([x @ w, x.flip(1) @ w], 1)
        chosen = both.argmax(1)
        print(x[chosen == 0].sum(), (x[:, 0] * chosen).sum())
    """,
    "top-k routing in bfloat16": """
        gate = flow.distribute(nn.Linear(64, 8), everywhere, {"weight": S1})
        experts = nn.Parameter(randn(8, 64, sbp=B))
        def loss_of(step):
            x = randn(128, 64, sbp=S1)
            with flow.autocast("cpu", flow.bfloat16):
                weights, chosen = gate(x).softmax(-1).topk(2)
                return ((weights[..., None] * experts[chosen]).sum(1) - x).square().mean()
        train(gate, loss_of, flow.optim.Adam([*gate.parameters(), experts], lr=0.01))
    """,
    "sum over to_local, divided by the global count": """
        model = flow.distribute(mlp(), everywhere)
        def loss_of(step):
            errors = model(randn(13, 8)).square()
            return errors.to_local().sum().to_global(everywhere, P) / errors.numel()
        train(model, loss_of)
    """,
    "one count for each rank": """
        x = randn(13, 8)
        counts = flow.tensor([len(x.to_local())]).to_global(everywhere, S0)
        print(x.sum().item() / counts.sum().item())
    """,
    "no seeds": """
        flow.seed()
        shift = flow.tensor(random.random() + np.random.rand() + np.random.default_rng().random())
        model = flow.distribute(mlp(), everywhere)
        shift = shift.to_global(everywhere, B)
        train(model, lambda step: F.dropout(model(randn(12, 8)) + shift).square().mean())
    """,
    "logging on rank 0": """
        model = flow.distribute(mlp(), everywhere)
        def loss_of(step):
            loss = model(randn(12, 8)).square().mean().to_global(sbp=B)
            if rank == 0:
                print(loss.item(), (2 * loss).item(), sum(p.numel() for p in model.parameters()))
            return loss
        train(model, loss_of)
    """,
    "DDP only on several ranks, with accumulation": """
        model = DDP(mlp()) if world > 1 else mlp()
        optimizer = flow.optim.AdamW(model.parameters())
        for step in itertools.count():
            optimizer.zero_grad()
            pieces = batch(step).chunk(world)[rank].split(2)
            for number, piece in enumerate(pieces, 1):
                model.require_backward_grad_sync = number == len(pieces)
                (model(piece).square().mean() / len(pieces)).backward()
            optimizer.step()
    """,
    "DDP with a DistributedSampler": """
        data = flow.utils.data.TensorDataset(batch(0, 96))
        sampler = flow.utils.data.distributed.DistributedSampler(data)
        model = DDP(mlp())
        batches = iter(flow.utils.data.DataLoader(data, 24 // world, sampler=sampler))
        train(model, lambda step: model(next(batches)[0]).square().mean())
    """,
    "a global loader with workers": """
        data = flow.utils.data.TensorDataset(batch(0, 96))
        loader = flow.utils.data.DataLoader(
            data, 10, shuffle=True, num_workers=1, placement=everywhere, sbp=S0
        )
        model, batches = flow.distribute(mlp(), everywhere), iter(loader)
        train(model, lambda step: model(next(batches)[0]).square().mean())
    """,
    "ZeRO and recomputation only on several ranks": """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = mlp()
            def forward(self, x):
                return F.dropout(self.inner(x).tanh())
        model = flow.distribute(Block(), everywhere)
        optimizer = flow.optim.Adam(model.parameters())
        run = model
        if world > 1:
            nn.parallel.enable_zero(model, optimizer, stage=min(world - 1, 3))
            run = lambda x: flow.utils.checkpoint.checkpoint(model, x)
        train(model, lambda step: run(randn(12, 8)).square().mean(), optimizer)
    """,
    "a pipeline of the script's own blocks": """
        class Block(nn.Linear):
            def forward(self, x):
                return x + super().forward(x).tanh()
        blocks = nn.ModuleList(Block(8, 8) for _ in range(12))
        stages = [nn.Sequential(*blocks[12 // world * r :][: 12 // world]) for r in range(world)]
        for r, stage in enumerate(stages):
            flow.distribute(stage, flow.placement("cpu", [r]))
        pipeline = nn.parallel.Pipeline(stages, F.mse_loss, 4)
        optimizer = flow.optim.Adam(blocks.parameters())
        while True:
            optimizer.zero_grad()
            pipeline.step(randn(8, 8), randn(8, 8))
            optimizer.step()
    """,
    "a mesh made from the world size": """
        mesh = flow.placement("cpu", np.arange(world).reshape(2 - world % 2, -1))
        model = flow.distribute(mlp(), mesh, {"0.weight": (B, S0), "2.weight": (B, S1)})
        train(model, lambda step: model(flow.randn(7, 8, placement=mesh, sbp=(S0, B))).exp().mean())
    """,
    "two optimizers": """
        maker = flow.distribute(mlp(), everywhere)
        judge = flow.distribute(nn.Linear(4, 1), everywhere)
        optimizers = [flow.optim.Adam(each.parameters()) for each in (judge, maker)]
        while True:
            for sign, optimizer in zip((1, -1), optimizers):
                optimizer.zero_grad()
                F.softplus(sign * judge(maker(randn(12, 8)))).mean().backward()
                optimizer.step()
    """,
    "no optimizer and no end": """
        w = randn(8, 1, sbp=B).requires_grad_()
        while True:
            (randn(13, 8) @ w).square().mean().backward()
            with flow.no_grad():
                w -= 0.1 * w.grad
            w.grad = None
    """,
    "float16 with a scaler that overflows at first": """
        model = flow.distribute(mlp(), everywhere)
        optimizer = flow.optim.Adam(model.parameters())
        scaler = flow.amp.GradScaler("cpu", init_scale=2.0**22)
        while True:
            optimizer.zero_grad()
            with flow.autocast("cpu", flow.float16):
                loss = model(randn(12, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "a graph with accumulation and clipping": """
        class Step(nn.Graph):
            def __init__(self):
                super().__init__()
                self.model = flow.distribute(mlp(), everywhere)
                self.add_optimizer(flow.optim.Adam(self.model.parameters()))
                self.config.set_gradient_accumulation_steps(3)
                self.config.enable_zero(stage=2)
            def build(self, x):
                loss = F.cross_entropy(F.dropout(self.model(x)), (x[:, 0] > 0).long())
                loss.backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
                return loss
        graph = Step()
        while True:
            graph(randn(13, 8))
    """,
    "a custom op": """
        @flow.custom_op("bn,n->b")
        def weigh(x, w):
            return (x.tanh() * w).sum(-1)
        w = nn.Parameter(randn(12))
        loss_of = lambda step: weigh(randn(5, 12, sbp=S1), w).square().mean()
        train(None, loss_of, flow.optim.SGD([w], lr=0.1))
    """,
    "a convolutional network": """
        model = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2),
            nn.Conv2d(16, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        )
        flow.distribute(model, everywhere)
        train(model, lambda step: model(randn(10, 3, 16, 16)).logsumexp(1).mean())
    """,
    "float64, iterated until it converges": """
        a = randn(30, 30).double()
        a, v, change = a @ a.T, randn(30).double(), 1
        while change > 1e-14:
            v, old = F.normalize(a @ v, dim=0), v
            change = (v - old).abs().max().item()
        print(v @ a @ v)
    """,
    "a solver that perturbed runs keep from converging": """
        a = randn(40, 40, sbp=S1)
        a, b = a @ a.T / 400, randn(40)
        x, change = b, 1
        while change > 1e-6:
            x, old = b - a @ x, x
            change = (x - old).abs().max().item()
        print((x + a @ x - b).norm())
    """,
    "a script that checks its own accuracy": """
        x = randn(64, 64, sbp=S1)
        product, exact = x @ x.T, x.double() @ x.double().T
        assert (product - exact).norm() < 5e-7 * exact.norm()
        print((product - exact).abs().max())
    """,
    "DDP and a custom op in graphs": """
        scale = flow.custom_op("bn,n->bn")(lambda x, w: x.tanh() * w)
        class Step(nn.Graph):
            def __init__(self, model, run):
                super().__init__()
                self.model, self.run = model, run
                self.add_optimizer(flow.optim.Adam(model.parameters()))
            def build(self, x):
                loss = self.run(self.model, x).square().mean()
                loss.backward()
                return loss
        local = Step(DDP(mlp()), lambda model, x: model(x))
        shared = Step(flow.distribute(mlp(), everywhere), lambda m, x: scale(m(x), m[2].bias))
        for step in itertools.count():
            local(batch(step).chunk(world)[rank])
            shared(randn(7, 8))
    """,
    "a checkpoint that is read back": """
        model = flow.distribute(mlp(), everywhere, {"0.weight": S0})
        flow.checkpoint.save("saved by a verified script", {"model": model}, wait=False)
        copy = flow.distribute(mlp(), everywhere)
        flow.checkpoint.load("saved by a verified script", {"model": copy})
        assert flow.equal(copy[0].weight, model[0].weight)
    """,
    "an unseeded Llama from transformers": """
        os.environ["HF_HUB_OFFLINE"] = "1"
        import transformers
        config = transformers.LlamaConfig(
            vocab_size=50, hidden_size=48, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=12,
        )
        model = flow.from_torch(transformers.LlamaForCausalLM(config))
        flow.distribute(model, everywhere, {"*.up_proj.weight": S0, "*.down_proj.weight": S1})
        def loss_of(step):
            tokens = flow.randint(50, (5, 16), placement=everywhere, sbp=S0)
            return model(input_ids=tokens, labels=tokens).loss
        train(model, loss_of)
    """,
}
