"""The primitives of the optimizers, of clipping and of loss scaling."""

from tests.ops.row import Row, floats


def with_grad(m, values, grad):
    parameter = m.nn.Parameter(values.clone())
    parameter.grad = grad.clone()
    return parameter


def two_steps(name, **options):
    def function(m, values, grad):
        parameter = with_grad(m, values, grad)
        optimizer = getattr(m.optim, name)([parameter], lr=0.1, weight_decay=0.1, **options)
        optimizer.step()
        optimizer.step()
        return parameter.detach()

    return Row(name, function, floats(5, 3), floats(5, 3), constant=True)


def scaled_and_clipped(m, values, grad):
    parameter = with_grad(m, values, grad)
    optimizer, scaler = m.optim.Adam([parameter], eps=0.1), m.amp.GradScaler("cpu", init_scale=2)
    scaler.scale(values)
    scaler.unscale_(optimizer)
    norm = m.nn.utils.clip_grad_norm_(parameter, 1.0)
    m.nn.utils.clip_grad_value_(parameter, 0.25)
    scaler.step(optimizer)
    scaler.update()
    return parameter.detach(), parameter.grad, norm


ROWS = [
    two_steps("SGD", momentum=0.9, dampening=0.5),
    two_steps("AdamW", amsgrad=True),
    two_steps("RMSprop", centered=True, momentum=0.5),
    two_steps("Adagrad", lr_decay=0.5),
    Row("clip_grad_norm_", scaled_and_clipped, floats(5, 3), floats(5, 3), constant=True),
]
