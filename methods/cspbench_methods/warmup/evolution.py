"""`warmup=llm`: the paper's pipeline, from the first task's prototypes to checked pairs."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

from rapidfuzz.distance import Levenshtein

from cspbench import Database, Method, Reply, Task, UserError
from cspbench.scoring import canonical
from cspbench_methods import replies
from cspbench_methods.databases import Databases, distinct_schemas
from cspbench_methods.vectors import kmeans
from cspbench_methods.warmup import requests
from cspbench_methods.warmup.options import WarmupOptions
from cspbench_methods.warmup.pairs import Pair
from cspbench_methods.warmup.prototypes import Prototype, invents_columns, keywords, prototype

if TYPE_CHECKING:
    from cspbench.backend.model import Backend

COLD_START_ROWS = 1000
"""The published streams' warm starts have more examples than this, and their cold starts fewer."""
SHOWN_ROWS, SHOWN_QUERIES = 3, 10
CORRECTION_TOKENS = 256
MOST_PASSES = 5
"""Over all schemas and prototypes. A task with one small schema needs several to fill its rows."""
FEWEST_JOBS = 4
"""In a round, so that one poor reply does not end the warm-up."""
_APPROVAL = re.compile(r"(?i)\W*(correct|yes)\b(?! (query|sql))")
_REJECTION = re.compile(r"(?i)^\W*no\b|\b(incorrect|not correct|wrong)\b")


@dataclass(frozen=True)
class Evolution:
    method: Method
    options: WarmupOptions
    task: Task
    databases: Databases
    rng: random.Random

    def pairs(self, wanted: int) -> Iterator[Pair]:
        """One for each schema and prototype, in turn. It asks for more only while new ones come."""
        schemas = distinct_schemas(self.task.train)
        if not schemas:
            raise UserError("warmup=llm runs queries, and the first task has no database files.")
        each = list(product(schemas, self._prototypes(schemas)))
        jobs = self.rng.sample(each, len(each)) * MOST_PASSES
        made: set[Pair] = set()
        while jobs:
            size = min(len(each), max(wanted - len(made), wanted // 10, FEWEST_JOBS))
            now, jobs = jobs[:size], jobs[size:]
            if not (new := [pair for pair in self._synthesised(now) if pair not in made]):
                return
            made.update(new)
            yield from new

    def _prototypes(self, schemas: list[Database]) -> list[Prototype]:
        settings, counts = self.options.evolution, self.method.counts
        centres = self._centres([Pair(x.database, x.text, x.sql) for x in self.task.train])
        known = dict.fromkeys(filter(None, map(prototype, centres)))
        counts["warmup_prototypes"] = len(known)

        chosen = [self.rng.choice(schemas) for _ in range(settings.rounds)]
        prompts = [
            requests.new_queries(
                self._describe(database),
                self.rng.sample(centres, min(SHOWN_QUERIES, len(centres))),
                settings.queries_per_round,
            )
            for database in chosen
        ]
        written = [
            Pair(database, "", sql)
            for database, reply in zip(chosen, self._ask(prompts), strict=True)
            for sql in replies.queries(reply)
        ]
        evolved = [pair for pair in written if self._works(pair)]
        known |= dict.fromkeys(filter(None, map(prototype, self._centres(evolved))))
        counts["warmup_evolved_queries"] = len(written)
        counts["warmup_evolved_executable"] = len(evolved)
        counts["warmup_evolved_prototypes"] = len(known) - counts["warmup_prototypes"]
        return list(known)

    def _centres(self, pairs: Sequence[Pair]) -> list[str]:
        """The SQL nearest to the centre of each cluster."""
        if not pairs:
            return []
        usual = 80 if len(self.task.train) > COLD_START_ROWS else 60
        # A long input loses its beginning, so the schema goes first.
        texts = [f"{x.database.input_for(x.question)} | {x.sql}" for x in pairs]
        vectors = self._embedder.embed(texts)
        centres, _ = kmeans(vectors, self.options.evolution.clusters or usual)
        return [pairs[int((vectors - centre).norm(dim=1).argmin())].sql for centre in centres]

    @cached_property
    def _embedder(self) -> "Backend":
        backend, name = self.method.backend, self.options.evolution.embedder
        return backend.pretrained(name) if name else backend

    def _synthesised(self, jobs: Sequence[tuple[Database, Prototype]]) -> list[Pair]:
        count, counts = self.options.evolution.candidates, self.method.counts
        prompts = [
            requests.new_pairs(self._describe(database), keywords(goal), count)
            for database, goal in jobs
        ]
        written = [
            (job, Pair(database, question, sql))
            for job, ((database, _), reply) in enumerate(zip(jobs, self._ask(prompts), strict=True))
            for question, sql in list(dict.fromkeys(replies.pairs(reply)))[:count]
        ]
        prompts = [
            requests.correction(self._describe(x.database), x.question, x.sql) for _, x in written
        ]
        verdicts = self._ask(prompts, max_tokens=CORRECTION_TOKENS)
        checked = [
            (job, corrected)
            for (job, pair), verdict in zip(written, verdicts, strict=True)
            if (corrected := _corrected(pair, verdict))
        ]
        working = [(job, x) for job, x in checked if self._works(x)]

        nearest: dict[int, tuple[int, Pair]] = {}
        for job, pair in working:
            if masked := prototype(pair.sql):
                distance = Levenshtein.distance(masked, jobs[job][1])
                if job not in nearest or distance < nearest[job][0]:
                    nearest[job] = distance, pair
        counts.update(
            warmup_written=len(written),
            warmup_checked=len(checked),
            warmup_executable=len(working),
            warmup_nearest=len(nearest),
        )
        return [pair for _, pair in nearest.values()]

    def _works(self, pair: Pair) -> bool:
        database, _, sql = pair
        return self.databases.executes(database, sql) and not invents_columns(sql, database)

    def _describe(self, database: Database) -> str:
        return self.databases.describe(database, rows=SHOWN_ROWS)

    def _ask(self, prompts: Sequence[str], max_tokens: int | None = None) -> list[Reply]:
        sampling = self.options.evolution.sampling
        sampling = sampling.but(max_tokens=min(sampling.max_tokens, max_tokens or 2**31))
        # Two prototypes can have the same keywords, and must not get the same reply.
        seeds = [self.rng.randrange(2**31) for _ in prompts]
        return self.method.llm.ask(prompts, sampling, seeds)


def _corrected(pair: Pair, verdict: Reply) -> Pair | None:
    """None if the LLM rejects the pair and has nothing better."""
    if _APPROVAL.match(verdict.text):
        return pair
    # A reply may quote the faulty query, before or after the corrected one.
    if others := [x for x in replies.queries(verdict) if canonical(x) != canonical(pair.sql)]:
        return pair._replace(sql=others[-1])
    began_a_query = verdict.cut_off and "SELECT" in verdict.text
    return None if began_a_query or _REJECTION.search(verdict.text) else pair
