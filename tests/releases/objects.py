"""Objects of the kinds that users pickle, in use. Each release must be able to make them."""

import distrt as flow
from distrt import nn, optim
from distrt.utils import data
from distrt.utils.data import transforms


def train(model, optimizer, *schedules):
    """One step, whose loss is returned."""
    flow.manual_seed(1)  # for dropout
    tokens = flow.tensor([[1, 2, 3, 4]])
    if (first := next(model.parameters())).is_global:
        tokens = tokens.to_global(first.placement, flow.sbp.broadcast)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])
    loss.backward()
    for each in (optimizer, *schedules):
        each.step()
    return loss.item()


def _training(kind, stage=None):
    model = nn.Sequential(nn.Embedding(5, 2), nn.LayerNorm(2), nn.Linear(2, 5))
    if kind is optim.AdamW and stage is None:
        model = flow.models.GPT(vocab_size=5, context_length=3, width=4, layers=1, heads=2)
    if stage is not None:
        flow.distribute(model, flow.placement("cpu", [0]))
    optimizer = kind(model.parameters(), lr=0.1)
    if stage:
        nn.parallel.enable_zero(model, optimizer, stage=stage)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    train(model, optimizer, schedule)
    return model, optimizer, schedule


def objects():
    flow.manual_seed(0)
    trainings = {kind.__name__: _training(kind) for kind in (optim.SGD, optim.AdamW, optim.RMSprop)}
    trainings |= {f"ZeRO {stage}": _training(optim.Adam, stage) for stage in range(4)}
    samples = data.TensorDataset(flow.arange(6.0))
    return {
        "trainings": trainings,
        "optimizer state": trainings["AdamW"][1].state_dict(),
        "parameter": nn.Parameter(flow.tensor([1.5, -2])),
        "mesh": flow.placement("cpu", [[0]]),
        "generator": flow.Generator().manual_seed(3),
        "scaler": flow.amp.GradScaler(init_scale=8),
        "sorted": flow.tensor([2, 1]).sort(),
        "loader": data.DataLoader(data.Subset(samples, range(5)), batch_size=2, shuffle=True),
        "transforms": _transforms(),
        "modules": [
            nn.Conv2d(1, 1, 1),
            nn.BatchNorm2d(1),
            nn.MaxPool2d(2),
            nn.RMSNorm(2),
            nn.CrossEntropyLoss(),
            nn.Transformer(2, 1, 1, 1, 2),
            nn.ModuleDict({"list": nn.ParameterList([flow.ones(1)])}),
            nn.parallel.DistributedDataParallel(nn.Linear(1, 1)),
        ],
    }


def _transforms():
    geometry = [
        transforms.Resize(8),
        transforms.RandomResizedCrop(4),
        transforms.RandomHorizontalFlip(),
    ]
    return transforms.Compose([*geometry, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
