"""Small programs as PyTorch users write them, for `m = torch` and `m = distrt`.

Each takes its modules and inputs from `data`, and yields the tensors to compare.
"""

import math


def train(m, model, compute_loss):
    optimizer = m.optim.SGD(model.parameters(), lr=0.02, momentum=0.5, weight_decay=0.01)
    for _ in range(2):
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        yield m.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss
    yield from model.state_dict().values()


def llama(m, data):
    """Rotary embeddings, grouped heads, SwiGLU, tied weights, a cache and nucleus filtering."""
    nn, F = m.nn, m.nn.functional

    def rotated(x, angles):
        first, second = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        return m.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(3)

    class Llama(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(13, 16, padding_idx=0), nn.RMSNorm(16, eps=1e-5)
            self.qkv, self.out = nn.Linear(16, 32, bias=False), nn.Linear(16, 16, bias=False)
            self.gate_up, self.down = nn.Linear(16, 20), nn.Linear(10, 16)
            self.register_buffer("rates", 100 ** -(m.arange(0, 4, 2) / 4), persistent=False)
            self.register_buffer("cache", m.zeros(2, 3, 7, 2, 4))

        def cached_attention(self, q, k, v, start):
            batch, length = q.shape[:2]
            self.cache[0, :batch, start : start + length] = k
            self.cache[1, :batch, start : start + length] = v
            k, v = self.cache[:, :batch, : start + length].repeat_interleave(2, dim=3)
            future = m.full((length, start + length), -math.inf).triu(diagonal=start + 1)
            scores = m.einsum("bqhd,bkhd->bhqk", q, k) / 2 + future
            return scores.softmax(-1) @ v.transpose(1, 2)

        def forward(self, ids, start=0):
            x = self.table(ids)
            batch, length, _ = x.shape
            q, k, v = self.qkv(self.norm(x)).view(batch, length, -1, 4).split([4, 2, 2], dim=2)
            angles = m.outer(m.arange(start, start + length, device=x.device).float(), self.rates)
            q, k = rotated(q, angles), rotated(k, angles)
            if self.training:
                heads = (each.transpose(1, 2) for each in (q, k, v))
                y = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
            else:
                y = self.cached_attention(q, k, v, start)
            x = x + self.out(y.transpose(1, 2).contiguous().view(batch, length, -1))
            gate, up = self.gate_up(x).chunk(2, dim=-1)
            return F.linear(x + self.down(F.silu(gate) * up), self.table.weight)

    def loss():
        ids = data.ints(13, 3, 6)
        return F.cross_entropy(model(ids)[:, :-1].transpose(1, 2), ids[:, 1:], label_smoothing=0.1)

    model = data.module(Llama())
    yield from train(m, model, loss)
    model.eval()
    tokens, start = F.pad(data.ints(13, 2, 3), (0, 2), value=-1), 0
    for end in (3, 4):
        with m.inference_mode():
            probs = m.softmax(model(tokens[:, start:end], start)[:, -1] / 3, dim=-1)
        ranked, order = m.sort(probs, dim=-1, descending=True)
        ranked[m.cumsum(ranked, dim=-1) - ranked > 0.8] = 0.0
        yield ranked.div_(ranked.sum(dim=-1, keepdim=True))
        tokens[:, end], start = order[:, 0], end
    yield tokens


def mixture_of_experts(m, data):
    """Shapes that depend on values, among them experts that get no token."""
    nn, F = m.nn, m.nn.functional
    experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(5))
    model = data.module(nn.ModuleDict({"gate": nn.Linear(4, 5), "experts": experts}))

    def loss():
        x = data.floats(1, 2, 4).view(-1, 4)
        probs = F.softmax(model.gate(x), dim=1, dtype=m.float)
        weights, chosen = m.topk(probs, 2, dim=-1)
        weights /= weights.sum(dim=-1, keepdim=True)
        added, assigned = m.zeros(2, 4, device=x.device), m.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, slots = m.where(chosen == number)
            part = expert(x[rows]) * weights[rows, slots, None]
            added.index_add_(0, rows, part)
            assigned[rows] += part
        load = chosen.flatten().bincount(minlength=5)
        return (added * assigned).sum() + (load * probs.mean(0)).sum()

    yield from train(m, model, loss)


def gradient_penalty(m, data):
    """A convolutional critic, trained through its own gradient."""
    nn = m.nn
    layers = [nn.Conv2d(1, 4, 3, 1, 1), nn.GroupNorm(2, 4), nn.LeakyReLU(0.2, inplace=True)]
    critic = data.module(nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 1)))

    def loss():
        real, fake = data.floats(5, 1, 4, 4), data.floats(5, 1, 4, 4)
        mixed = real.lerp(fake, data.floats(5, 1, 1, 1).sigmoid()).requires_grad_(True)
        scores = critic(mixed)
        (slope,) = m.autograd.grad(scores, mixed, m.ones(scores.size()), create_graph=True)
        penalty = ((slope.view(slope.size(0), -1).norm(2, dim=1) - 1) ** 2).mean()
        return critic(fake).mean() - critic(real).mean() + 10 * penalty

    yield from train(m, critic, loss)


PROGRAMS = [llama, mixture_of_experts, gradient_penalty]
