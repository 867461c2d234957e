"""The rewards that the flags name, checked before any weights load."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import replace

from tercet.training.step3_rlhf_finetuning.accuracy import choose_accuracy_reward
from tercet.training.step3_rlhf_finetuning.answer_flags import AnswerFlags
from tercet.training.step3_rlhf_finetuning.conventions import Case, RowForm
from tercet.training.step3_rlhf_finetuning.functions import RewardFunction
from tercet.training.step3_rlhf_finetuning.references import reference
from tercet.training.step3_rlhf_finetuning.tools.toolbox import Toolbox
from tercet.training.step3_rlhf_finetuning.trajectory import ToolUse
from tercet.training.step3_rlhf_finetuning.user_code import Code
from tercet.utils.data.records import Record
from tercet.utils.data.splits import Splits
from tercet.utils.engine.reward_model import RewardModel, doubts_about, plan_reward_model
from tercet.utils.engine.role import Role
from tercet.utils.errors import UserError
from tercet.utils.models.spec import ModelSpec
from tercet.utils.options.flags import DataFlags, ModelOptions
from tercet.utils.options.stored import SUMMARY, read_own
from tercet.utils.run.identity import IMPORTS, REFERENCES
from tercet.utils.tokens.contract import Contract
from tercet.utils.tokens.templates import turn

JUDGE = "judge"

REFERENCES_HASHED = 256  # rows. The data's own fingerprint covers its cells, but not which column is the reference.


class Scorers:
    def __init__(
        self, flags: AnswerFlags, contract: Contract, inspect: Callable[[str], ModelSpec], options: ModelOptions
    ) -> None:
        """`contract` is that of the model whose answers they score."""
        self.contract, self._code = contract, dict[str, Code]()
        self._references: str | None = None  # a fingerprint, once the rows are known
        self.toolbox = Toolbox(flags, contract) if flags.tools or flags.environment else None
        self.by_name: dict[str, RewardModel | RewardFunction] = {}  # the rewards, then JUDGE if there is one

        def model(path: str, label: str | None) -> RewardModel:
            if "value_shift" in inspect(path).card:
                raise UserError(
                    f"{path} is a critic that step 3 saved. It predicts rewards, and cannot give them. Name the "
                    "reward with --reward_model_name_or_path or --reward_function."
                )
            return plan_reward_model(inspect(path), contract.handed_on(flags), options, label, contract.objective)

        def add_function(name: str, code: Code) -> None:
            self._code[name], self.by_name[name] = code, RewardFunction(code.entry, code.target, flags.reward_timeout)

        for path in flags.reward_models:
            self.by_name[self._free("model")] = model(path, flags.reward_label)
        for code in (Code(entry, flags.reward_timeout) for entry in flags.reward_function):
            add_function(self._free(code.name), code)
        environment = None
        if self.toolbox and self.toolbox.rewarding:
            own = RewardFunction(f"{flags.environment}.get_reward", self.toolbox.get_reward, flags.reward_timeout)
            environment = self._free(self.toolbox.rewarding)
            self.by_name[environment] = own
        self.weights = dict.fromkeys(self.by_name, 1.0) | dict(zip(self.by_name, flags.reward_weights, strict=False))
        rewarding = [name for name in self.functions if self.weights[name] >= 0]  # the others are penalties
        self.accuracy = choose_accuracy_reward(flags.asked_accuracy_reward, list(self.weights), rewarding, environment)
        judge_model, judge_label, judge_function = flags.judges
        if judge_model:
            self.by_name[JUDGE] = model(judge_model, judge_label)
        elif judge_function:
            add_function(JUDGE, Code(judge_function, flags.reward_timeout))

    @property
    def roles(self) -> dict[str, Role]:
        return {name: it.role for name, it in self.by_name.items() if isinstance(it, RewardModel)}

    @property
    def functions(self) -> list[str]:
        """The rewards that code gives, an environment's included."""
        return [name for name in self.weights if isinstance(self.by_name[name], RewardFunction)]

    @property
    def identity(self) -> dict[str, object]:
        code = self._code | {f"tool {it.name}": it for it in (self.toolbox.code if self.toolbox else ())}
        found: dict[str, object] = {"rewards": list(self.by_name), REFERENCES: self._references}
        found |= {f"code of {name}": it.fingerprint for name, it in code.items()}
        return found | {f"{IMPORTS} {name}": it.imports_fingerprint for name, it in code.items()}

    def require_reward(self) -> None:
        if not self.weights:
            raise UserError("No reward. Give --reward_model_name_or_path or --reward_function.")

    def settle(self, splits: Splits, flags: DataFlags) -> None:
        """Give every function the form in which it gets this run's rows. Call this before any function runs."""
        if self._code:
            rows = splits.train or splits.held_out
            references = [reference(it, flags) for it in rows.records(range(min(len(rows), REFERENCES_HASHED)))]
            self._references = hashlib.sha256(repr(references).encode()).hexdigest()[:16]
        form = RowForm.of(splits, flags)
        for name, scorer in self.by_name.items():
            if isinstance(scorer, RewardFunction):
                self.by_name[name] = replace(scorer, form=form)

    def no_reward_message(self, answers: int) -> str:
        entries = " and ".join(
            it.entry for name in self.functions if isinstance(it := self.by_name[name], RewardFunction)
        )
        return (
            f"None of {answers} answers got a reward: {entries} returned None for all. Check that the data has the "
            "columns that it reads. --columns answer=NAME names the column of reference answers."
        )

    def without_scores(self, scored: Collection[str]) -> dict[str, str]:
        """A warning for each function whose logged name is not among those that have given a score."""
        return {
            name: f"{scorer.entry} gave None for every answer, so it had no effect. Check that the data has the "
            "columns that it reads."
            for name, scorer in self.by_name.items()
            if isinstance(scorer, RewardFunction) and name not in scored
        }

    def choice_of_accuracy(self) -> list[str]:
        """A line for the log, if there is a choice to report."""
        if self.accuracy:
            return [f"Accuracy reward: {self.accuracy.name.removeprefix('reward/')} (--accuracy_reward sets it)"]
        return ["Accuracy reward: none (--accuracy_reward sets it)"] if self.functions else []

    def try_on(self, record: Record) -> None:
        """Run all users' code but the tools once."""
        answer = str(reference(record) or "An answer.")
        ids = self.contract.tokenizer.encode(answer, add_special_tokens=False)
        use = None
        if self.toolbox:
            (desk,) = self.toolbox.desks([record])
            record, use = self.toolbox.observed(record, desk.observation)[0], ToolUse(desk.environment)
        for scorer in self.by_name.values():
            if isinstance(scorer, RewardFunction):
                scorer.try_on(Case(record, [turn("assistant", answer)], ids, use))

    def doubts(self) -> list[str]:
        """About the rewards that step 2 trained. Format 1 has the audit only in the summary beside the model."""
        found = []
        for spec in (role.spec for name, role in self.roles.items() if name != JUDGE):
            if spec.card.get("score_offset") is not None:
                audit = spec.card.get("audit") or read_own(spec.folder / SUMMARY, ["audit"]).get("audit")
                found += doubts_about(f"The reward model {spec.path}", audit)
        return found

    def _free(self, name: str) -> str:
        return f"reward/{name}_{len(self.by_name) + 1}" if f"reward/{name}" in self.by_name else f"reward/{name}"
