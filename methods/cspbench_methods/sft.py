from cspbench import Task
from cspbench_methods.common.options import BACKBONE_GRID
from cspbench_methods.common.shared_module import SFT_RECIPES, SharedModule
from cspbench_methods.warmup import PAPER_WARMUP, WarmupOptions, synthesise


class Sft(SharedModule):
    """Fine-tune on each task in turn, and do nothing about forgetting."""

    title = "SFT"
    recipes = SFT_RECIPES | {"paper": PAPER_WARMUP}
    grid = BACKBONE_GRID

    class Options(SharedModule.Options, WarmupOptions):
        pass

    def learn(self, task: Task) -> None:
        self.train(task, task.train + synthesise(self, task))
