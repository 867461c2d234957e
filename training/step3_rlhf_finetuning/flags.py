"""Step 3's flags."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from tercet.training.step3_rlhf_finetuning.algorithms import PRESETS, Algorithm, Name
from tercet.training.step3_rlhf_finetuning.answer_flags import ExamFlags
from tercet.utils.errors import UserError
from tercet.utils.options.flags import Fraction, Neutral, NonNegative, Positive, Settings, Share, TrainFlags, ZeroStage

FOR_BOTH_MODELS = ("zero_stage", "gradient_checkpointing", "lora_dim", "lora_module_name")


@dataclass(frozen=True, kw_only=True)
class RLHFFlags(ExamFlags, TrainFlags):
    """Step 3: optimise a policy against rewards, or towards a teacher."""

    stage = "rlhf"
    rates_when_wide: ClassVar = {"actor_learning_rate": 3e-6, "critic_learning_rate": 1e-5}

    # Models
    actor_model_name_or_path: Neutral[str]
    """The policy to start from, usually step 1's model. It is also the reference."""
    critic_model_name_or_path: Neutral[str | None] = None
    """PPO's critic starts from this, usually step 2's model, which is the default reward. Default: the actor."""
    teacher_model_name_or_path: Neutral[str | None] = None
    """A model with the actor's vocabulary, towards whose probabilities each sampled token is pushed."""

    # Method
    algorithm: Name = "ppo"
    """Sets the defaults of the flags below. All but ppo need no critic. With a teacher and no critic: distill."""
    num_generations: Positive[int | None] = None
    """Answers to each prompt. Default: 1 for ppo or a teacher alone, 4 for grpo, rloo and distill, else 8."""
    policy_loss: Literal["clipped", "sequence_clipped", "capped_weight"] = "clipped"
    """PPO's loss, GSPO's or CISPO's."""
    clip_range: Positive[float] = 0.2
    """The probability ratio is clipped at 1 less this."""
    clip_range_high: Positive[float | None] = None
    """And at 1 plus this. Default: --clip_range."""
    dual_clip_ratio: Positive[float] = 3.0
    """A token with a negative advantage has no gradient once its probability ratio passes this. Not for cispo."""
    loss_aggregation: Literal["token", "answer", "prompt", "limit"] = "token"
    """Weigh all tokens, answers or prompts of an update alike, or divide each answer's sum by the length limit."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """By whose deviation a reward's distance from its group's mean is divided. Not for ppo and rloo."""
    dynamic_sampling: bool = False
    """Replace the prompts whose answers all get the same accuracy reward, or without one the same summed reward."""
    max_sampling_rounds: Positive[int] = 4
    """How often an iteration may sample for that."""
    mask_truncated_completions: bool = False
    """Leave answers that never stopped out of the loss."""
    importance_cap: NonNegative[float] = 2.0
    """Weigh each token by the trainer's probability over the sampler's, up to this. 0 turns that off."""
    distill_coef: NonNegative[float] = 1.0
    """The weight of the teacher's log-probability less the actor's, beside a reward's advantage."""
    clip_reward: Positive[float] = 5.0
    """Clip a reward that lies this many deviations below the typical one, if no other reward has been as low."""
    missing_eos_penalty: NonNegative[float] = 1.0
    """What an answer loses for never stopping, in deviations of the reward."""
    enable_ema: bool = False
    """Keep a moving average of the actor, and save it as actor_ema/."""
    ema_decay: Fraction[float] = 0.992
    """The share of that average which an iteration keeps."""
    unsupervised_dataset_name: Neutral[str | None] = None
    """Text, local or on the hub, whose language-model loss is mixed into the actor's updates."""
    unsupervised_dataset_config_name: Neutral[str | None] = None
    """Its config, on the hub."""
    unsup_coef: NonNegative[float] = 1.0
    """The weight of that loss."""

    # KL to the starting policy
    kl_coef: NonNegative[float] = 0.05
    """The price of a nat of KL from the reference, in deviations of the reward."""
    kl_target: Positive[float | None] = None
    """Adapt --kl_coef so that KL settles at this many nats an answer."""
    kl_horizon: Positive[float] = 2000
    """The number of answers over which that adaptation acts."""
    kl_warning: Positive[float] = 30
    """Warn above this many nats an answer, or above as many for each 100 tokens of longer answers."""

    # PPO's critic
    clip_range_value: Positive[float] = 0.2
    """Clip the change of a value at this."""
    gamma: Share[float] = 1.0
    """The discount."""
    lam: Share[float | None] = None
    """GAE's lambda. Default: 1 for the critic, and max(0.95, 1 - 1 / an answer's length) for the policy."""
    critic_warmup_steps: NonNegative[int | None] = None
    """Iterations that train only the critic. Default: none, or for a fresh head a tenth of the run, up to 10."""

    # Length of the run, and batches
    per_device_generation_batch_size: Neutral[Positive[int]] = 16
    """Prompts in a generation batch, on each device. The sampler answers several batches at once if they fit."""
    generation_batches: Neutral[Positive[int]] = 1
    """Such batches in an iteration. More are taken if one update needs them."""
    per_device_training_batch_size: Neutral[Positive[int | None]] = None
    """Answers on each device in a micro-batch. Default: all those of a generation batch."""
    ppo_epochs: Positive[int] = 1
    """Passes over an iteration's answers."""

    # Evaluation
    eval_interval: NonNegative[int | None] = None
    """Evaluate every N iterations, keeping the best policy. Default: five times a run, at least 5 apart."""

    # Optimizer
    actor_learning_rate: NonNegative[float | None] = None
    """The actor's peak learning rate. Default: 3e-6, and up to 4 times that for a narrow model."""
    critic_learning_rate: NonNegative[float | None] = None
    """The critic's peak learning rate. Default: 1e-5, and up to 4 times that for a narrow model."""
    actor_weight_decay: NonNegative[float] = 0.0
    """Applies to matrices, not to biases and norms."""
    critic_weight_decay: NonNegative[float] = 0.0
    """The same for the critic."""
    actor_dropout: Fraction[float] = 0.0
    """Replaces the config's dropout rates. Any above 0 makes probability ratios noisy."""
    critic_dropout: Fraction[float] = 0.0
    """The same for the critic."""
    align_overflow: bool = False
    """A non-finite gradient in the actor or the critic skips the update of both."""

    # LoRA
    lora_dim: Neutral[NonNegative[int]] = 0
    """Train LoRA adapters of this rank. The reference then costs no memory."""
    actor_lora_dim: NonNegative[int] = 0
    """The actor's, in place of --lora_dim."""
    critic_lora_dim: NonNegative[int] = 0
    """The critic's, in place of --lora_dim."""
    lora_module_name: Neutral[str | None] = None
    """Adapt only linear layers whose name contains this. Default: all but the output head."""
    actor_lora_module_name: str | None = None
    """The actor's, in place of --lora_module_name."""
    critic_lora_module_name: str | None = None
    """The critic's, in place of --lora_module_name."""
    actor_lora_learning_rate: NonNegative[float] = 3e-5
    """The actor's peak learning rate under LoRA."""
    critic_lora_learning_rate: NonNegative[float] = 1e-4
    """The critic's peak learning rate under LoRA."""

    # Memory
    zero_stage: Neutral[ZeroStage] = 0
    """Shard nothing (0), optimizer state (1), also gradients (2), also weights (3)."""
    actor_zero_stage: Neutral[ZeroStage] = 0
    """The actor's, in place of --zero_stage. At 3, the reference and the teacher are sharded too."""
    critic_zero_stage: Neutral[ZeroStage] = 0
    """The critic's, in place of --zero_stage. At 3, reward models are sharded too."""
    gradient_checkpointing: Neutral[bool] = False
    """Recompute activations instead of storing them."""
    actor_gradient_checkpointing: Neutral[bool] = False
    """The actor's, in place of --gradient_checkpointing."""
    critic_gradient_checkpointing: Neutral[bool] = False
    """The critic's, in place of --gradient_checkpointing."""
    offload_reference_model: Neutral[bool] = False
    """Keep the weights of the reference, the teacher and the moving average in CPU memory."""
    offload_reward_model: Neutral[bool] = False
    """Keep reward models' weights in CPU memory."""
    unpin_actor_parameters: Neutral[bool] = False
    """Under ZeRO-3, decode from the shards even if a whole actor would fit: slower, with less memory."""
    inference_tp_size: Neutral[Positive[int | None]] = None
    """This many ranks hold one tensor-parallel copy of the actor for rollouts. Default: as few as have room."""
    release_inference_cache: Neutral[bool] = False
    """Free the key-value cache while training. CUDA graphs are then captured again in every iteration."""

    # Logging
    print_answers: Neutral[bool] = False
    """Log some prompts and answers."""
    print_answers_interval: Neutral[Positive[int]] = 1
    """Iterations between those."""

    # From DeepSpeed-Chat
    enable_test_mode: bool = False
    """DeepSpeed-Chat's way to say --max_steps, with --test_stop_step."""
    test_stop_step: NonNegative[int] = 0
    """See --enable_test_mode."""
    enable_mixed_precision_lora: Neutral[bool] = False
    """DeepSpeed-Chat's quantised LoRA. Refused, with the alternative."""
    enable_hybrid_engine: Neutral[bool] = False
    """Accepted from DeepSpeed-Chat; changes nothing."""
    tp_gather_partition_size: Neutral[int | None] = None
    """Accepted from DeepSpeed-Chat; changes nothing."""
    num_padding_at_beginning: Neutral[int | None] = None
    """Accepted from DeepSpeed-Chat; changes nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.algorithm == "distill" and not self.teacher_model_name_or_path:
            raise UserError("--algorithm distill needs --teacher_model_name_or_path.")
        if not self.may_have_rewards and self.algorithm != "distill":
            raise UserError(
                "No reward. Give --critic_model_name_or_path, --reward_model_name_or_path or --reward_function."
            )
        if self.answers_per_prompt < 2 and (self.dynamic_sampling or self._compares):
            asking = f"--algorithm {self.algorithm}" if self._compares else "--dynamic_sampling"
            raise UserError(f"{asking} compares answers, so --num_generations must be 2 or more.")
        if self.dynamic_sampling and self.teacher_model_name_or_path:
            raise UserError("A teacher also teaches on answers whose rewards are tied. Pass --dynamic_sampling false.")
        if self.scale_rewards != "group" and self.method.estimator != "group_relative":
            raise UserError(f"--algorithm {self.algorithm} does not scale by a group. Drop --scale_rewards.")
        if not self.method.has_critic and self.critic_warmup_steps:
            raise UserError(f"--algorithm {self.algorithm} has no critic. Drop --critic_warmup_steps.")
        if self.kl_target and not self.kl_coef:
            raise UserError("--kl_target scales --kl_coef, which must start above 0.")
        if self.unsupervised_dataset_config_name and not self.unsupervised_dataset_name:
            raise UserError("--unsupervised_dataset_config_name needs --unsupervised_dataset_name.")
        if self.enable_mixed_precision_lora:
            raise UserError("--enable_mixed_precision_lora is not supported. Use --load_in_4bit with --lora_dim.")

    @classmethod
    def implied(cls, settings: Settings) -> Settings:
        shared = settings.keys() & set(FOR_BOTH_MODELS)
        found = {model + name: settings[name] for name in shared for model in ("actor_", "critic_")}
        if "teacher_model_name_or_path" in settings and "critic_model_name_or_path" not in settings:
            found["algorithm"] = ["distill"]
        preset = PRESETS.get(" ".join((found | settings).get("algorithm", ())), Algorithm())
        return found | {name: [str(value)] for name, value in preset.defaults.items()}

    @property
    def method(self) -> Algorithm:
        return PRESETS[self.algorithm]

    @property
    def reward_models(self) -> tuple[str, ...]:
        given = self.reward_model_name_or_path or self.reward_function or self.environment
        if given or not self.critic_model_name_or_path:
            return self.reward_model_name_or_path
        return (self.critic_model_name_or_path,)

    @property
    def answers_per_prompt(self) -> int:
        return self.num_generations or (4 if self._compares else 1)

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        return 1 - self.clip_range, 1 + (self.clip_range_high or self.clip_range)

    @property
    def _compares(self) -> bool:
        return self.may_have_rewards and not self.method.has_critic
