"""Optimizers and schedules that need more than elementwise ops can be planned."""

SOURCE = """
    import distrt as flow

    world = flow.placement.all("cuda")
    model = flow.nn.Sequential(*(flow.nn.Linear(64, 64, bias=False) for _ in range(4)))
    optimizer = flow.optim.Muon(flow.distribute(model, world).parameters())
    flow.nn.parallel.enable_zero(model, optimizer, stage=3)
    schedule = flow.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    while True:
        optimizer.zero_grad()
        loss = model(flow.ones(8, 64, placement=world, sbp=flow.sbp.split(0))).sum()
        loss.backward()
        optimizer.step()
        schedule.step(loss)
"""


def test_muon_shards_its_momentum_and_moves_matrices_in_its_step(plan):
    for group in plan("-n", 2, "job.py", source=SOURCE)["groups"]:
        assert group["memory"]["optimizer_state"] == 4 * 64 * 64 * 4 / 2
        assert any(row["op"] == "step" for row in group["transfers"])
