"""Step 3's plan: its models, rewards, prompts and batch sizes, all checked before any weights load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.training.step3_rlhf_finetuning.lengths import FEWEST_AT_ONCE, limit_prompts, load_prompts
from tercet.training.step3_rlhf_finetuning.scorers import Scorers
from tercet.training.step3_rlhf_finetuning.tasks import load_tasks
from tercet.training.step3_rlhf_finetuning.teacher import Teacher
from tercet.utils.data.encoding import Encoding
from tercet.utils.data.reasoning import shows_reasoning
from tercet.utils.data.rows import Blocks, Rows
from tercet.utils.data.sources import open_source
from tercet.utils.data.splits import load_rows, load_splits
from tercet.utils.engine.from_checkpoint import open_model
from tercet.utils.engine.reference import reference_roles
from tercet.utils.engine.role import Role
from tercet.utils.errors import UserError
from tercet.utils.models.export import separate_pad_token
from tercet.utils.models.loading import choose_dtype
from tercet.utils.models.networks import Critic, Policy
from tercet.utils.models.spec import ModelSpec
from tercet.utils.options.flags import ModelOptions
from tercet.utils.options.launch import planned_ranks
from tercet.utils.options.stored import as_the_run_began
from tercet.utils.run.memory import advice
from tercet.utils.run.memory.estimate import room
from tercet.utils.run.memory.load import Load
from tercet.utils.run.plan import Generation, Plan, Sizes
from tercet.utils.tokens.contract import Contract, settle_contract, shares_tokens


@dataclass(frozen=True, kw_only=True)
class RLHFPlan(Plan[RLHFFlags]):
    generation: Generation
    scorers: Scorers
    pretraining: Blocks | None
    has_default_answer_limit: bool


def make_plan(flags: RLHFFlags, stand_ins: Mapping[str, ModelSpec] | None = None) -> RLHFPlan:
    """`stand_ins` describe models that earlier stages have yet to write."""
    if flags.enable_test_mode and flags.test_stop_step:
        flags = replace(flags, max_steps=flags.test_stop_step, num_train_epochs=flags.num_train_epochs or 1)

    def inspect(path: str) -> ModelSpec:
        return (stand_ins or {}).get(path) or open_model(path, flags)

    flags, contract, roles = _policies(flags, inspect)
    held = ModelOptions("critic_", flags.critic_zero_stage, four_bit=flags.load_in_4bit)
    scorers = Scorers(flags, contract, inspect, held.frozen(flags.offload_reward_model))
    if flags.algorithm != "distill":
        scorers.require_reward()
    roles |= scorers.roles

    specs, given = [role.spec for role in roles.values()], (flags.max_prompt_seq_len, flags.max_answer_seq_len)
    load = partial(load_tasks, partial(load_splits, flags, contract), scorers)
    splits, limits = load_prompts(load, specs, given, scorers.toolbox)
    limit_prompts(scorers.toolbox, flags.max_prompt_seq_len, limits)
    scorers.settle(splits, flags)
    scorers.try_on(splits.train.records([0])[0])
    decisive, block_size = scorers.identity, limits.prompt + limits.answer
    if pretraining := _pretraining(flags, contract, block_size):
        decisive["--unsupervised_dataset_name"] = f"{pretraining.texts.fingerprint}, in blocks of {block_size}"
    sizes, micro_batch = _sizes(flags)
    plan = RLHFPlan(
        *(flags, contract, splits, splits.train, splits.held_out, roles, sizes, micro_batch),
        generation=_generation(flags, sizes, limits.answer, splits.held_out),
        also_decisive=decisive,
        notes=scorers.choice_of_accuracy(),
        concerns=scorers.doubts(),
        visitors=("reference",) if "reference" in roles and not flags.kl_coef else (),
        scorers=scorers,
        pretraining=pretraining,
        has_default_answer_limit=flags.max_answer_seq_len is None,
    )
    if plan.has_default_answer_limit and shows_reasoning(contract, flags.template_kwargs):
        # A stored run keeps its limit, also on another device, where another one would fit.
        stored = as_the_run_began(flags, "max_answer_seq_len")
        raised = stored or limits.raised_for_reasoning(partial(_fits, plan), bool(flags.environment))
        limits = replace(limits, answer=raised)
        limit_prompts(scorers.toolbox, flags.max_prompt_seq_len, limits)
    return _with_answer_limit(plan, limits.answer)


def _with_answer_limit(plan: RLHFPlan, limit: int) -> RLHFPlan:
    flags, generation = replace(plan.flags, max_answer_seq_len=limit), replace(plan.generation, answer_tokens=limit)
    return replace(plan, flags=flags, generation=generation)


def _fits(plan: RLHFPlan, answer_limit: int) -> bool:
    given = room(load := Load.of(_with_answer_limit(plan, answer_limit)))
    return advice.fits(load) and given.tokens >= min(given.rows, FEWEST_AT_ONCE) * given.length


def _policies(flags: RLHFFlags, inspect: Callable[[str], ModelSpec]) -> tuple[RLHFFlags, Contract, dict[str, Role]]:
    """The flags with what the models settle, and the models that read the actor's tokens."""
    spec = inspect(flags.actor_model_name_or_path)
    spec.require_causal("the actor")
    flags = flags.for_width(spec.width, "actor_")
    teacher = Teacher(inspect(path), flags) if (path := flags.teacher_model_name_or_path) else None
    flags = teacher.flags_for(spec, flags) if teacher else flags
    contract = settle_contract(spec.path, flags, flags.objective)
    actor = Role(spec, Policy, "language", contract, flags.model_options("actor_"), choose_dtype(flags))
    roles = {"actor": actor, **reference_roles(actor, flags.offload_reference_model)}
    if teacher:
        roles["teacher"] = teacher.role_beside(actor, flags.offload_reference_model)
    if flags.method.has_critic:
        critic = inspect(flags.critic_model_name_or_path or flags.actor_model_name_or_path)
        flags = flags.for_width(critic.width, "critic_")
        roles["critic"] = _critic_role(critic, actor, contract, contract.handed_on(flags))
    return flags, contract, roles


def _critic_role(spec: ModelSpec, actor: Role, contract: Contract, flags: RLHFFlags) -> Role:
    advice = "Pass it as --reward_model_name_or_path instead, and the critic will start from the actor."
    if spec.family != "causal":
        raise UserError(f"The critic {spec.path} is not a causal model, so it cannot read the actor's tokens. {advice}")
    own = settle_contract(
        spec.path, replace(flags, add_eot_token=False, eot_token=None) if spec.card else flags, "text"
    )
    if not shares_tokens(contract, own if spec.card else replace(own, end_token=contract.end_token)):
        raise UserError(
            f"The critic {spec.path} has another tokenizer or end token than the actor {actor.spec.path}, "
            f"but a critic must read the actor's tokens. {advice}"
        )
    own.tokenizer.chat_template = contract.tokenizer.chat_template
    critics = replace(contract, tokenizer=own.tokenizer, new_ids=own.new_ids)
    separate_pad_token(critics)
    return Role(spec, Critic, "value", critics, flags.model_options("critic_"), actor.dtype)


def _pretraining(flags: RLHFFlags, contract: Contract, length: int) -> Blocks | None:
    if flags.unsupervised_dataset_name is None:
        return None
    source = open_source(
        ":".join(filter(None, (flags.unsupervised_dataset_name, flags.unsupervised_dataset_config_name)))
    )
    texts, _ = load_rows(
        source,
        contract.for_plain_text(),
        Encoding.whole_texts(),
        replace(flags, columns=(), prompt_format=None, system_prompt=None),
    )
    return Blocks(texts, length)


def _sizes(flags: RLHFFlags) -> tuple[Sizes, int]:
    """The global batch, and the answers in a micro-batch."""
    at_once = flags.per_device_generation_batch_size * flags.answers_per_prompt
    micro_batch = min(flags.per_device_training_batch_size or at_once, at_once * flags.generation_batches)
    update = micro_batch * flags.gradient_accumulation_steps
    prompts = flags.per_device_generation_batch_size * max(flags.generation_batches, -(-update // at_once))
    return Sizes(prompts * planned_ranks(flags), update * planned_ranks(flags)), micro_batch


def _generation(flags: RLHFFlags, sizes: Sizes, answer_tokens: int, held_out: Rows) -> Generation:
    return Generation(
        prompts=flags.per_device_generation_batch_size,
        batches=sizes.step // planned_ranks(flags) // flags.per_device_generation_batch_size,
        copies=flags.answers_per_prompt,
        answer_tokens=answer_tokens,
        held_out_answers=-(-len(held_out) // planned_ranks(flags)) * flags.answers_per_held_out_prompt,
        longest_held_out=int(held_out.lengths.max(initial=0)),
        epochs=flags.ppo_epochs,
        keeps_cache=not flags.release_inference_cache,
        may_gather=not flags.unpin_actor_parameters,
        team_size=flags.inference_tp_size,
        averages_on_device=flags.enable_ema and not flags.offload_reference_model,
    )
