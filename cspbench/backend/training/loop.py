"""The training loop. Every method's backbone and experts go through it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from cspbench.backend.hardware import explaining_memory
from cspbench.backend.runtime import Runtime
from cspbench.backend.training import collapse
from cspbench.backend.training.objective import Objective
from cspbench.backend.training.optimizers import Optimizer
from cspbench.backend.training.state import TrainState
from cspbench.errors import Diverged
from cspbench.values.lessons import Step, Trained
from cspbench.values.settings import Training

STEPS_BETWEEN_NAN_CHECKS = 16
"""Reading a loss makes the CPU wait for the GPU."""


class OptionNames(NamedTuple):
    """What `--set` calls the training settings and their learning rate, for error messages."""

    settings: str
    lr: str = "lr"


def fit(
    objective: Objective, runtime: Runtime, names: OptionNames, stages: Sequence[str]
) -> list[Trained]:
    """Train the objective's states side by side, and report their epochs under these `stages`."""
    states, settings = objective.states, objective.states[0].settings
    optimizers: dict[TrainState, Optimizer] = {}
    before = collapse.probe(states, objective.row_losses)
    first_loss = last_loss = None
    runtime.progress.training_started([row for state in states for row in state.examples])
    with (
        explaining_memory(f"{names.settings}.batch_size", settings.batch_size),
        runtime.progress.working("training", max(state.epochs for state in states)) as advance,
    ):
        while active := [state for state in states if state.active]:
            if settings.restart_optimizer or not optimizers:
                optimizers.clear()  # First, so that two sets of moments are never held.
                optimizers |= {state: objective.new_optimizer(state) for state in active}
            steps = {state: state.start_epoch() for state in active}
            passes = _interleave(steps)
            # These sums stay on the device, so that a step does not wait for the GPU.
            losses, norms = sums = torch.zeros(2, len(states), device=runtime.hardware.device)
            norm_of = dict(zip(states, norms, strict=True))
            for left, own in zip(range(len(passes) - 1, -1, -1), passes, strict=True):
                losses.add_(objective.loss({state: steps[state][i] for state, i in own.items()}))
                first_loss = float(losses.sum()) / len(own) if first_loss is None else first_loss
                for state, index in own.items():
                    lr = state.next_learning_rate(index / len(steps[state]))
                    norm_of[state].add_(optimizers[state](lr))
                objective.after_step()
                if left % STEPS_BETWEEN_NAN_CHECKS == 0 and not sums.isfinite().all():
                    what = f"The loss became NaN or infinite in epoch {active[0].epoch}"
                    raise _diverged(what, names, settings)
                advance(1 / len(passes))
            if passes:
                last_loss = float(losses.sum()) / sum(map(len, passes))
            scores = _validate(active, objective)
            for state, stage, totals in zip(states, stages, sums.T.tolist(), strict=True):
                if steps.get(state):
                    loss, norm = (total / len(steps[state]) for total in totals)
                    point = state.epoch, state.steps, loss, state.lr, norm, scores.get(state)
                    state.curve.append(point)
                    runtime.report_epoch(stage, point)
    optimizers.clear()  # Their moments are twice the size of the weights.
    results = [state.finish() for state in states]
    # An objective of the method's own may raise the rows' loss on purpose, as unlearning does.
    fell = first_loss is not None and last_loss is not None and last_loss < first_loss
    after = collapse.probe(states, objective.row_losses)
    if fault := collapse.find_collapse(before, after, may_rise=fell and not objective.is_plain):
        raise _diverged(f"Training diverged: {fault}", names, settings)
    return results


def _validate(states: Sequence[TrainState], objective: Objective) -> dict[TrainState, float]:
    """Score the dev rows of the states that are due, for early stopping. Return percentages."""
    due = [state for state in states if state.dev_check_is_due]
    scores = dict(zip(due, objective.dev_scores(due) if due else (), strict=True))
    for state, score in scores.items():
        state.update_early_stopping(score)
    return {state: 100 * score for state, score in scores.items()}


def _diverged(fault: str, names: OptionNames, settings: Training) -> Diverged:
    option = ".".join(names)
    return Diverged(
        f"{fault}, with {option}={settings.lr:g}. Try a lower learning rate, as in "
        f"--set {option}={min(settings.lr / 3, 1e-3):.2g}."
    )


def _interleave(epochs: Mapping[TrainState, Sequence[Step]]) -> list[dict[TrainState, int]]:
    """Return, for each pass, the index of each state's step in it. The passes are evenly full."""
    passes: list[dict[TrainState, int]] = [{} for _ in range(max(map(len, epochs.values())))]
    for offset, (state, steps) in enumerate(epochs.items()):
        for index in range(len(steps)):
            slot = (index * len(epochs) + offset) * len(passes) // (len(steps) * len(epochs))
            passes[slot][state] = index
    return passes
