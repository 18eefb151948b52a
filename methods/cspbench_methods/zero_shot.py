from collections.abc import Sequence

from pydantic import PositiveInt

from cspbench import Method, Needs, Question, Sampling, Task
from cspbench_methods import asking_for_sql, replies


class ZeroShot(Method):
    """The LLM alone, shown the schema and the question."""

    needs = Needs(llm=True)
    learns = False

    class Options(Method.Options):
        max_tokens: PositiveInt = 256

    options: Options

    def learn(self, task: Task) -> None:
        pass

    def predict(self, questions: Sequence[Question]) -> list[str]:
        prompts = [asking_for_sql.prompt(question) for question in questions]
        answers = self.llm.ask(prompts, Sampling(max_tokens=self.options.max_tokens))
        return list(map(replies.answer, answers))
