"""`spider-clean` and `spider-skills`: Spider split again, with no test query seen in training."""

from functools import partial

from cspbench import Splits, Stream
from cspbench.catalog import read_tables
from cspbench.data import source_folder
from cspbench.data.build import Plan, build
from cspbench.data.folder import example_of, labelled_rows


def _load(plan: Plan) -> list[Splits]:
    folder = source_folder("spider")
    # Schemas come from tables.json so that the split is the same whichever databases are present.
    databases = read_tables(folder / "tables.json", folder / "database")
    examples = [
        example_of(row, databases[row["db_id"]], f"{name}/{number}")
        for name in ("train_spider", "dev")
        for number, row in enumerate(labelled_rows(folder / f"{name}.json"))
    ]
    return build(examples, plan)


SPIDER_CLEAN = Stream(
    name="spider-clean",
    summary="10 tasks of Spider databases, with no test query in training",
    load=partial(_load, Plan(by="database", tasks=10)),
    sources=("spider",),
)

SPIDER_SKILLS = Stream(
    name="spider-skills",
    summary="The same Spider databases in every task, and new SQL constructs in each",
    load=partial(_load, Plan(by="skill")),
    sources=("spider",),
)
