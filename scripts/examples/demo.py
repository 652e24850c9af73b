"""Trains a small GPT on the characters of a text. scripts/demo.sh runs this on each rank.

The model and the training step are the same in every parallel mode. Only the sbps differ, and a
pipeline takes the batch in pieces.
"""

from __future__ import annotations

import contextlib
import copy
import io
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from demo_options import Options, parse

import distrt as flow

B, S0, S1 = flow.sbp.broadcast, flow.sbp.split(0), flow.sbp.split(1)
LEARNING_RATE, BETAS, WARMUP_STEPS = 3e-3, (0.9, 0.99), 40
MAX_GRADIENT_NORM = 1.0
SAMPLE_LENGTH = 240
STEPS_PER_SAVE = 10


class Corpus:
    """A text whose tokens are its distinct characters."""

    def __init__(self, text: str) -> None:
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        self.alphabet, self.tokens = np.unique(points, return_inverse=True)

    def windows(self, step: int, count: int, length: int) -> np.ndarray:
        """Windows of the text. They depend on the step alone, so a run can resume anywhere."""
        starts = np.random.default_rng(step).integers(len(self.tokens) - length + 1, size=count)
        return self.tokens[starts[:, None] + np.arange(length)]

    def decode(self, tokens: list[int]) -> str:
        return "".join(map(chr, self.alphabet[tokens]))


@dataclass
class State:
    """All that training changes."""

    model: flow.models.GPT
    optimizer: flow.optim.AdamW
    schedule: flow.optim.lr_scheduler.LambdaLR
    scaler: flow.amp.GradScaler
    #: The number of finished steps.
    step: int = 0

    def save(self, folder: Path) -> None:
        with one_line_errors():
            flow.checkpoint.save(folder, vars(self))

    def resume(self, folder: Path) -> None:
        with one_line_errors():
            saved = flow.checkpoint.load(folder, vars(self) | {"scaler": None})
        self.step = saved["step"]
        # Only a run in float16 has a loss scale, and the run that saved may not have been one.
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """A checkpoint's error is raised on every rank, so only rank 0 prints it."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if flow.env.get_rank() == 0:
            print(f"error: {error}", file=sys.stderr, flush=True)
        flow.comm.barrier()
        sys.exit(2)


def learning_rate_factor(finished_steps: int) -> float:
    """A linear rise, then a slow fall. It does not depend on how long the run will be."""
    progress = (finished_steps + 1) / WARMUP_STEPS
    return min(progress, progress**-0.25)


def cross_entropy(logits: flow.Tensor, targets: flow.Tensor) -> flow.Tensor:
    return flow.nn.functional.cross_entropy(logits.transpose(1, 2), targets)


class Step(flow.nn.Graph):
    """`Trainer.eager_step`, recorded once and then replayed."""

    def __init__(self, state: State, loss: Callable[..., flow.Tensor]) -> None:
        super().__init__()
        self.model, self.loss = state.model, loss
        self.add_optimizer(state.optimizer, lr_sch=state.schedule)
        self.set_grad_scaler(state.scaler)

    def build(self, inputs: flow.Tensor, targets: flow.Tensor) -> flow.Tensor:
        loss = self.loss(inputs, targets)
        loss.backward()
        flow.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        return loss


class PipelineStep(Step):
    """`Step` for a pipeline, where `build` sees one micro-batch at a time."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.state, trainer.loss)
        self.stages = flow.nn.ModuleList(trainer.stages)
        self.batch_size = trainer.options.batch_size
        self.config.set_gradient_accumulation_steps(trainer.options.micro_batches)
        for number, placement in enumerate(trainer.stage_placements):
            self.stages[number].to(flow.nn.graph.GraphModule).set_stage(number, placement)

    def build(self, inputs: flow.Tensor, targets: flow.Tensor) -> flow.Tensor:
        return super().build(inputs, targets) * (len(inputs) / self.batch_size)


class Trainer:
    """Trains on the global tensors of `placement`, or without one on local tensors."""

    def __init__(self, options: Options, corpus: Corpus, placement: flow.placement | None) -> None:
        self.options, self.corpus, self.placement = options, corpus, placement
        self.device = "cpu" if placement is None else placement.type
        self.half = flow.get_autocast_dtype(self.device)
        self.precision = self.half if options.autocast else flow.float32

        flow.manual_seed(0)
        model = flow.models.GPT(
            len(corpus.alphabet),
            options.context_length,
            options.width,
            options.layers,
            options.heads,
            dropout=options.dropout,
        )
        self.batch_sbp, parameter_sbp = {
            "auto": ([S0], {}),
            "data": ([S0], {}),
            "zero": ([S0], {}),
            "sequence": ([S1], {}),
            "pipeline": ([B], {}),
            "tensor": ([B], model.tensor_parallel_sbp()),
            "both": ([S0, B], model.tensor_parallel_sbp(mesh_ndim=2)),
        }[options.parallel]
        self.stages: list[flow.nn.Module] = [model]
        self.stage_placements: list[flow.placement] = []
        self.strategy: flow.auto.Strategy | None = None
        if placement is not None and options.parallel == "pipeline":
            self.stage_placements = [flow.placement(self.device, rank) for rank in placement.ranks]
            self.stages = model.pipeline_stages(self.stage_placements)
        elif placement is not None and options.parallel == "auto":
            self.choose_layouts(model, placement)
        elif placement is not None:
            flow.distribute(model, placement, parameter_sbp)
        flow.manual_seed(1)  # for dropout

        optimizer = flow.optim.AdamW(model.parameters(), LEARNING_RATE, BETAS)
        if placement is not None and options.parallel == "zero":
            flow.nn.parallel.enable_zero(model, optimizer, stage=3)
        schedule = flow.optim.lr_scheduler.LambdaLR(optimizer, learning_rate_factor)
        scaler = flow.amp.GradScaler(self.device, enabled=self.precision is flow.float16)
        self.state = State(model, optimizer, schedule, scaler)
        self.pipeline, self.graph = None, None
        if options.parallel != "pipeline":
            self.graph = None if options.eager else Step(self.state, self.loss)
        elif options.eager:
            self.pipeline = flow.nn.parallel.Pipeline(
                self.stages, cross_entropy, options.micro_batches
            )
        else:
            self.graph = PipelineStep(self)

    def choose_layouts(self, model: flow.models.GPT, ranks: flow.placement) -> None:
        ids = flow.zeros(self.options.batch_size, self.options.context_length, dtype=flow.int64)
        self.strategy = flow.auto.search(model, lambda _, x: self.loss(x, x), (ids,), ranks)
        self.strategy.apply(model)
        self.placement, self.batch_sbp = self.strategy.placement, list(self.strategy.batch_sbp)

    def batch(self, step: int) -> tuple[flow.Tensor, flow.Tensor]:
        """The inputs, which are windows of the text, and each position's next character."""
        rows = self.corpus.windows(step, self.options.batch_size, self.options.context_length + 1)
        inputs, targets = (self._tensor(x, self.batch_sbp) for x in (rows[:, :-1], rows[:, 1:]))
        if stages := self.stage_placements:
            return inputs.to_global(stages[0]), targets.to_global(stages[-1])
        return inputs, targets

    def autocast(self) -> flow.autocast:
        return flow.autocast(self.device, self.half, enabled=self.options.autocast)

    def loss(self, inputs: flow.Tensor, targets: flow.Tensor) -> flow.Tensor:
        x = inputs
        with self.autocast():
            for stage in self.stages:
                x = stage(x)
            return cross_entropy(x, targets)

    def step(self) -> float:
        """Train on the next batch, and return its loss."""
        loss = (self.graph or self.eager_step)(*self.batch(self.state.step + 1))
        self.state.step += 1
        # A graph returns each micro-batch's share.
        return float(loss.sum() if loss.ndim else loss)

    def eager_step(self, inputs: flow.Tensor, targets: flow.Tensor) -> flow.Tensor:
        state = self.state
        state.optimizer.zero_grad()
        if self.pipeline is None:
            loss = self.loss(inputs, targets)
            state.scaler.scale(loss).backward()
        else:
            with self.autocast():
                loss = self.pipeline.step(inputs, targets, scaler=state.scaler)
        state.scaler.unscale_(state.optimizer)
        flow.nn.utils.clip_grad_norm_(state.model.parameters(), MAX_GRADIENT_NORM)
        state.scaler.step(state.optimizer)
        state.scaler.update()
        state.schedule.step()
        return loss

    def sample(self, length: int) -> str:
        """The model's continuation of a stretch of the text."""
        context = self.options.context_length
        prompt = self._tensor(self.corpus.windows(0, 1, context), [B] * len(self.batch_sbp))
        model = self.state.model
        if self.placement is not None and self.options.parallel in ("auto", "zero", "pipeline"):
            # One token at a time is quickest with the whole model on every rank.
            model = copy.deepcopy(model)
            flow.distribute(model, self.placement)
        tokens = model.generate(prompt, length, temperature=0.7, top_k=20)
        return self.corpus.decode(tokens[0, context:].tolist())

    def _tensor(self, array: np.ndarray, sbp: list[flow.sbp.sbp]) -> flow.Tensor:
        if self.placement is None:
            return flow.tensor(array)
        return flow.tensor(array, placement=self.placement, sbp=sbp)


@contextlib.contextmanager
def progress(steps: int) -> Iterator[Callable[[int, float, float], None]]:
    """A function that shows the step, its loss and the tokens per second."""
    if not sys.stdout.isatty():
        yield lambda step, loss, _: print(f"step {step} loss {loss:.6f}", flush=True)
        return
    from rich import progress as bars

    columns = bars.BarColumn(), bars.MofNCompleteColumn(), "{task.description}"
    with bars.Progress(
        "step", *columns, bars.TimeRemainingColumn(elapsed_when_finished=True)
    ) as bar:
        task = bar.add_task("", total=steps)
        yield lambda step, loss, speed: bar.update(
            task, completed=step, description=f"loss {loss:.3f}  {speed:,.0f} tokens/s"
        )


def train(options: Options) -> None:
    device = "cuda" if flow.cuda.is_available() else "cpu"
    placement = flow.placement(device, np.arange(options.ranks).reshape(options.mesh_shape()))
    trainer = Trainer(options, Corpus(options.read_text()), placement)
    state = trainer.state
    parameters = sum(parameter.numel() for parameter in state.model.parameters())
    print(
        f"Training a GPT of {parameters:,} parameters on {len(trainer.corpus.tokens):,} characters"
        f"\nranks: {' x '.join(map(str, options.mesh_shape()))}, parallel: {options.parallel}, "
        f"device: {device}, precision: {str(trainer.precision).removeprefix('distrt.')}",
        flush=True,
    )
    if trainer.strategy is not None:
        print(f"\n{trainer.strategy}\n", flush=True)
    folder = options.checkpoint
    if folder is not None and flow.checkpoint.exists(folder):
        state.resume(folder)
        print(f"Resuming from {folder} after {state.step} steps", flush=True)
    elif folder is not None:
        state.save(folder)

    durations: list[float] = []
    speed = 0.0
    with progress(options.steps) as show:
        while state.step < options.steps:
            start = time.perf_counter()
            loss = trainer.step()
            durations.append(time.perf_counter() - start)
            # The first step also makes the plans and loads the kernels.
            recent = durations[1:][-100:] or durations
            speed = options.batch_size * options.context_length * len(recent) / sum(recent)
            if folder is not None and (
                state.step % STEPS_PER_SAVE == 0 or state.step == options.steps
            ):
                state.save(folder)
            show(state.step, loss, speed)
    if durations:
        print(f"{speed:,.0f} tokens per second", flush=True)
    print(f"\nA sample of generated text:\n{trainer.sample(SAMPLE_LENGTH)}")


def main() -> None:
    # Under `distrt run` or `mpiexec`, the launcher decides the number of ranks.
    arguments = [*sys.argv[1:], f"--ranks={flow.env.get_world_size()}"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with contextlib.redirect_stdout(sys.stdout if flow.env.get_rank() == 0 else io.StringIO()):
        train(parse(arguments))


if __name__ == "__main__":
    main()
