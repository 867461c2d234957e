"""On-policy distillation (Agarwal et al., 2024): the teacher scores the very ids that the student sampled."""

from dataclasses import replace

from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.utils.engine.role import Role
from tercet.utils.errors import UserError
from tercet.utils.models.spec import ModelSpec
from tercet.utils.options.flags import Flags
from tercet.utils.tokens.contract import settle_contract
from tercet.utils.tokens.templates import with_fixed_eos
from tercet.utils.tokens.tokenizer import load_hf_tokenizer


class Teacher:
    def __init__(self, spec: ModelSpec, flags: RLHFFlags) -> None:
        spec.require_causal("the teacher")
        self.spec = spec
        self.contract = settle_contract(spec.path, Flags(trust_remote_code=flags.trust_remote_code), flags.objective)

    def flags_for(self, student: ModelSpec, flags: RLHFFlags) -> RLHFFlags:
        """A student that has no template takes the teacher's, and with that its end token."""
        tokenizer, own = load_hf_tokenizer(student.path, trust_remote_code=flags.trust_remote_code), self.contract
        if student.card or tokenizer.chat_template or flags.chat_template or own.objective != "chat":
            return flags
        source, eos = own.template.source, own.tokenizer.eos_token
        source = with_fixed_eos(source, eos) if eos and "eos_token" in source else source
        return replace(own.handed_on(flags), chat_template=source)

    def role_beside(self, actor: Role, offload: bool) -> Role:
        assert actor.contract is not None
        path, own = self.spec.path, self.contract
        if strange := actor.contract.tokenizer.get_vocab().items() - own.tokenizer.get_vocab().items():
            raise UserError(
                f"The teacher {path} has another vocabulary than the actor {actor.spec.path}: it does not have "
                f"{min(strange)[0]!r} under the same id. A teacher must read the actor's tokens."
            )
        if own.end_id not in actor.contract.stop_ids:
            raise UserError(
                f"The teacher {path} ends its answers with {own.end_token}, on which the actor does not stop. Start "
                "from a model that has the teacher's chat template, or none."
            )
        return replace(actor, spec=self.spec, contract=own, options=actor.options.frozen(offload))
