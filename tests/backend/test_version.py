"""The same settings must give the same numbers for as long as the backend's version stands."""

import pytest

from cspbench import STANDARD, Adapter, Decoding, Fusion, Lora, Prompt
from cspbench.backend import VERSION

LOSSES = {
    (2, False): [1.7711, 6.5657, 0.7058, 3.4773, 3.9665, 4.0024, 4.0372],
    (2, True): [0.7899, 4.2077, 0.3343, 2.0535, 2.2221, 2.2524, 2.2468],
}
"""By version and T5 family: after each stage, as the version's first release gave them."""


def losses(backend, task):
    def score(expert):
        return -sum(x.log_probability for x in backend.search(task.test, expert)) / len(task.test)

    settings = STANDARD.but(epochs=4, batch_size=7, warmup_steps=2, weight_decay=0.1, clip=1)
    backend.runtime.start_stage(0, "learn")
    backend.train(task.train, task.dev, settings=settings)
    found = [backend.loss(task.test).item(), score(None)]
    backend.train(task.train, settings=settings.but(optimizer="adafactor", dropout=True))
    found.append(backend.loss(task.test).item())
    experts = []
    for kind in Lora(), Prompt(3), Adapter(), Fusion():
        experts.append(backend.new_expert(kind, over=experts[-1:] if kind == Fusion() else ()))
        backend.train_expert(experts[-1], task.train, settings=settings.but(epochs=2, lr=3e-3))
        found.append(score(experts[-1]))
    return found


@pytest.mark.parametrize("gated", [False, True])
def test_the_arithmetic_changes_only_with_the_version(new_backend, task, gated):
    """If this fails for more than rounding, raise `VERSION` and add its losses."""
    found = losses(new_backend(gated=gated, decoding=Decoding(max_tokens=4)), task)
    assert found == pytest.approx(LOSSES[VERSION, gated], rel=2e-3)
