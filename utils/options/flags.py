"""The flags that commands share. Each is declared once, under the heading and with the text that its help has."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_type_hints

from tercet.utils.errors import UserError


@dataclass(frozen=True)
class Bound:
    holds: Callable[[float], bool]
    wording: str


T = TypeVar("T")
NEUTRAL = object()
Neutral = Annotated[T, NEUTRAL]  # may differ between a run and its resumption
Positive = Annotated[T, Bound(lambda value: 0 < value < float("inf"), "above 0")]
NonNegative = Annotated[T, Bound(lambda value: 0 <= value < float("inf"), "0 or more")]
Share = Annotated[T, Bound(lambda value: 0 <= value <= 1, "between 0 and 1")]
Fraction = Annotated[T, Bound(lambda value: 0 <= value < 1, "at least 0 and below 1")]

Stage = Literal["sft", "reward", "dpo", "rlhf"]
Objective = Literal["chat", "text", "denoise"]
DType = Literal["auto", "fp32", "bf16", "fp16"]
ZeroStage = Literal[0, 1, 2, 3]
Schedule = Literal["linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"]

Settings = dict[str, list[str]]
"""Flag names, each with the words that would follow it on a command line."""

CODE_FLAGS = ("_function", "tools", "environment")  # endings of those that take FILE:NAME
INPUT_FLAGS = ("data_path", "dataset_name", "name_or_path", "_template", "config", "hostfile", *CODE_FLAGS)
COLUMN_ROLES = (
    *("prompt", "answer", "chosen", "rejected", "messages", "text", "answers", "scores", "ranks", "winner", "label"),
    *("system", "input", "context", "history", "choices", "reasoning", "tools"),
)
TEMPLATE_INPUTS = ("messages", "tools", "add_generation_prompt")  # which Tercet sets itself
NARROW, WIDE = 512, 2048  # the hidden sizes between which default learning rates change

# DeepSpeed-Chat's flags for what Tercet does unasked.
ALWAYS_SO = {
    "compute_fp32_loss": "losses are always computed in fp32",
    "deepscale": "every model runs in DeepSpeed",
    "deepspeed": "every model runs in DeepSpeed",
    "enable_hybrid_engine": "the actor always generates with Tercet's own sampler",
    "enable_tensorboard": "TensorBoard always gets every metric",
    "num_padding_at_beginning": "scores are read by length, not by counting padding",
    "only_optimize_lora": "LoRA always freezes the base model",
    "tp_gather_partition_size": "weights are gathered one tensor at a time",
}


@dataclass(frozen=True, kw_only=True)
class Flags:
    """What every command takes."""

    section: ClassVar[str] = ""  # of a recipe, from which a command that is no stage takes the flags that it has

    # General
    config: Neutral[str | None] = None
    """A YAML file of flags. The command line wins."""
    seed: NonNegative[int] = 1234
    """Seeds data order, fresh weights and sampling."""

    # Models
    trust_remote_code: Neutral[bool] = False
    """Run the Python code that a model's repository ships."""
    dtype: Neutral[DType] = "auto"
    """Precision of weights and activations. auto is bf16 on a GPU that has it, else fp32."""

    # Tokens and templates
    add_eot_token: Neutral[bool] = False
    """End every answer with --eot_token, made one special token, instead of EOS. Later stages inherit it."""
    eot_token: Neutral[str | None] = None
    """The token that --add_eot_token registers. Unless inherited: <|endoftext|>."""
    chat_template: Neutral[str | None] = None
    """A Jinja file (or Jinja text) to use instead of the model's chat template."""
    chat_template_kwargs: Neutral[str | None] = None
    """Variables for the template, as JSON: '{"enable_thinking": false}'. A column of this name wins."""
    system_prompt: Neutral[str | None] = None
    """The system prompt of every conversation that has none of its own."""

    def __post_init__(self) -> None:
        _template_kwargs(self.chat_template_kwargs)
        for name, marks in self._marks().items():
            given = getattr(self, name)
            for bound in (mark for mark in marks if isinstance(mark, Bound)):
                for value in given if isinstance(given, tuple) else (given,):
                    if value is not None and not bound.holds(value):
                        raise UserError(f"--{name} must be {bound.wording}, not {value}.")

    @classmethod
    def implied(cls, settings: Settings) -> Settings:
        """What some settings mean for other flags, unless those are given too."""
        return {}

    @classmethod
    def _marks(cls) -> dict[str, tuple[object, ...]]:
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: getattr(hints[field.name], "__metadata__", ()) for field in fields(cls)}

    def decisive(self) -> dict[str, Any]:
        """The flags that decide the result. Those that name data, models or tokens count through what they name."""
        return {name: getattr(self, name) for name, marks in self._marks().items() if NEUTRAL not in marks}

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return _template_kwargs(self.chat_template_kwargs)

    @property
    def imagines_gpu(self) -> bool:
        """Whether this is a dry run for a GPU that is not here."""
        return False

    def needless(self) -> list[str]:
        """A line for each given flag that asks for what happens anyway."""
        given = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        return [f"--{name} changes nothing: {why}." for name, why in ALWAYS_SO.items() if name in given]


@dataclass(frozen=True, kw_only=True)
class DecodingFlags(Flags):
    """How `compare` and `chat` choose tokens. Without any of these, they take the likeliest."""

    # Answers
    max_new_tokens: Positive[int] = 128
    """Most tokens in an answer."""
    temperature: Positive[float | None] = None
    """Sample at this temperature."""
    top_k: Positive[int | None] = None
    """Sample among the k likeliest tokens. With --penalty_alpha: the number of candidates."""
    top_p: Positive[Share[float | None]] = None
    """Sample among the likeliest tokens that make up this probability."""
    penalty_alpha: Share[float | None] = None
    """Use contrastive search, with this weight against repetition."""
    num_beams: Positive[int] = 1
    """Use beam search with this many beams."""
    num_beam_groups: Positive[int] = 1
    """Split the beams into groups that avoid each other's tokens."""
    diversity_penalty: NonNegative[float] = 1.0
    """What such a group pays for each token that it shares."""
    num_return_sequences: Positive[int] = 1
    """Answers to each prompt: the best beams, or without beams, samples."""
    language_code: str | None = None
    """For mBART: the language of the text, such as en_XX."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_beams % self.num_beam_groups:
            raise UserError("--num_beams must be a multiple of --num_beam_groups.")
        if 1 < self.num_beams < self.num_return_sequences:
            raise UserError("--num_return_sequences cannot be more than --num_beams.")
        if self.num_beam_groups > 1 and self.samples:
            raise UserError("--num_beam_groups does not sample. Drop --temperature, --top_k and --top_p.")
        if self.penalty_alpha and (self.num_beams * self.num_return_sequences > 1 or self.temperature or self.top_p):
            raise UserError(
                "--penalty_alpha gives one answer, without beams or sampling. It combines only with --top_k."
            )

    @property
    def samples(self) -> bool:
        return bool(self.temperature or self.top_k or self.top_p) or self.num_return_sequences > self.num_beams


@dataclass(frozen=True, kw_only=True)
class DataFlags(Flags):
    """How rows are read, and how many a model sees at once."""

    # Data
    columns: Neutral[tuple[str, ...]] = ()
    """Your own column names, as in: prompt=Q answer=A. Also chosen, rejected, messages, text and more."""
    ignore_columns: Neutral[tuple[str, ...]] = ()
    """Columns that play no role, whatever their names suggest. Reward functions still get them."""
    prompt_format: Neutral[str | None] = None
    """Join columns into the prompt, as in "{Body} {Question}". Double a brace to write it."""
    index_base: Neutral[Literal[0, 1] | None] = None
    """The number of the first choice or answer, for a file whose positions could count from 0 or from 1."""

    # Tokens and templates
    objective: Objective | None = None
    """chat applies the template; text uses none; denoise (step 1) infills spans. Later stages inherit text."""

    # Memory
    max_tokens_per_batch: Neutral[Positive[int | None]] = None
    """Most tokens in a micro-batch. Changes memory, never the result. Default: 8192 on a GPU, 2048 on a CPU."""
    load_in_4bit: bool = False
    """Hold frozen linear layers in four bits. Trained models then need --lora_dim."""
    per_device_eval_batch_size: Neutral[Positive[int]] = 64
    """Most rows in a micro-batch that needs no gradients."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for entry in self.columns:
            role, _, name = entry.partition("=")
            if role not in COLUMN_ROLES or not name:
                raise UserError(f"--columns takes ROLE=NAME with ROLE one of {', '.join(COLUMN_ROLES)}; got {entry!r}.")

    @property
    def column_names(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.columns)


@dataclass(frozen=True, kw_only=True)
class JobFlags(DataFlags):
    """What a command takes that works through a data set, on any number of ranks."""

    # Data
    data_path: Neutral[tuple[str, ...]] = ()
    """Files, folders, globs or hub data sets (NAME[@REVISION][:CONFIG[:SPLIT]])."""
    max_unusable_fraction: Neutral[Share[float]] = 0.1
    """Stop if more than this share of a source is unusable."""
    data_output_path: Neutral[str | None] = None
    """Where encoded rows are cached. Default: tercet/ in the user's cache folder."""
    preprocessing_num_workers: Neutral[Positive[int | None]] = None
    """Processes that encode rows. Default: one for each 500 rows, up to the number of cores or 16."""

    # Memory
    device_memory_gb: Neutral[Positive[float | None]] = None
    """One GPU's memory in GiB, for a dry run elsewhere or to limit the sampler's cache. Default: what is free here."""

    # Cluster
    num_gpus: Neutral[Positive[int | None]] = None
    """Start this many processes on each node."""
    hostfile: Neutral[str | None] = None
    """A DeepSpeed hostfile: start on all its nodes, through pdsh."""
    stall_minutes: Neutral[Positive[float]] = 60
    """End the run when one rank has kept the others waiting this long."""
    local_rank: Neutral[int] = -1
    """Filled in by the deepspeed launcher."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data_path:
            raise UserError("--data_path is missing. Give a file, folder or hub data set.")

    @property
    def folder(self) -> str:
        """Where it writes."""
        raise NotImplementedError

    @property
    def only_checks(self) -> bool:
        return False

    def inputs(self) -> list[tuple[str, str]]:
        """Each flag that names something to read, with each of its values."""
        given = ((name, value) for name, value in vars(self).items() if value and name.endswith(INPUT_FLAGS))
        entries = [(name, it) for name, value in given for it in (value if isinstance(value, tuple) else [value])]
        entries = [(name, it) for name, it in entries if name != "chat_template" or not is_jinja(it)]
        return [(name, it.rpartition(":")[0] if name.endswith(CODE_FLAGS) else it) for name, it in entries]


@dataclass(frozen=True, kw_only=True)
class SplitFlags(JobFlags):
    """Which rows are held out."""

    # Evaluation
    eval_data_path: Neutral[tuple[str, ...]] = ()
    """Held-out rows. Without it, --eval_fraction of the prompts is held out."""
    eval_fraction: Neutral[Fraction[float]] = 0.05
    """The share of prompts to hold out, the same ones in every stage. 0 holds out none."""
    max_eval_rows: Neutral[Positive[int]] = 2000
    """Evaluate on at most this many held-out rows."""

    @property
    def weights(self) -> tuple[float, ...]:
        """Of each --data_path."""
        return (1.0,) * len(self.data_path)

    @property
    def share(self) -> tuple[float, float]:
        """The part of [0, 1) whose prompts belong to this stage."""
        return 0.0, 1.0


@dataclass(frozen=True)
class ModelOptions:
    """How one model is held and trained. Step 3 has a set for the actor and one for the critic."""

    prefix: str = ""
    zero_stage: int = 0
    offload: bool = False
    trained: bool = False
    learning_rate: float = 0.0
    weight_decay: float = 0.0
    dropout: float = 0.0
    gradient_checkpointing: bool = False
    lora_dim: int = 0
    lora_alpha: float | None = None
    lora_module_name: str | None = None
    lora_learning_rate: float = 0.0
    lora_on_experts: bool = True
    four_bit: bool = False

    def offloaded(self) -> "ModelOptions":
        """Stage 0 cannot offload, and stage 1 would keep the gradients on the device twice."""
        return replace(self, offload=True, zero_stage=self.zero_stage or 2)

    def frozen(self, offload: bool) -> "ModelOptions":
        """Options for this model's frozen counterpart, which has only weights to shard."""
        return ModelOptions(
            self.prefix, zero_stage=3 if offload or self.zero_stage == 3 else 0, offload=offload, four_bit=self.four_bit
        )


@dataclass(frozen=True, kw_only=True)
class TrainFlags(SplitFlags):
    """What every training stage takes."""

    stage: ClassVar[Stage]
    rates_when_wide: ClassVar[dict[str, float]] = {}  # the learning rates whose defaults follow a model's width

    # Data
    data_weights: Neutral[Positive[tuple[float, ...]]] = ()
    """One weight for each --data_path: how often an epoch visits its rows (2 is twice, 0.5 is half of them)."""
    data_split: Neutral[str | None] = None
    """Disjoint shares of the prompts for steps 1, 2 and 3, such as 2,4,4. Without it a stage uses all rows."""
    dump_samples: Neutral[str | None] = None
    """Write the encoded training rows to this JSON Lines file."""

    # General
    output_dir: Neutral[str | None] = None
    """Where the model, metrics and checkpoints go. Default: output/STAGE."""
    overwrite: Neutral[bool] = False
    """Discard another run found in --output_dir. Only files that Tercet wrote are deleted."""
    dry_run: Neutral[bool] = False
    """Check and describe the run. Load no weights."""

    # Length of the run, and batches
    num_train_epochs: Positive[int | None] = None
    """Passes over the data. Default: 1, or as many as --max_steps needs."""
    max_steps: Positive[int | None] = None
    """Stop after this many updates (step 3: rollout iterations), or at --num_train_epochs if that comes first."""
    gradient_accumulation_steps: Neutral[Positive[int]] = 1
    """Micro-batches in one update."""

    # Optimizer
    lr_scheduler_type: Schedule = "cosine"
    """How the learning rate falls after the warm-up."""
    num_warmup_steps: NonNegative[int | None] = None
    """Updates over which the learning rate rises. Default: 3% of the run."""
    max_grad_norm: Positive[float] = 1.0
    """Clip the gradient to this norm."""
    adam_betas: Fraction[tuple[float, float]] = (0.9, 0.95)
    """AdamW's two decay rates."""
    adam_epsilon: Positive[float] = 1e-8
    """AdamW's epsilon."""
    max_skipped_steps: Neutral[Positive[int]] = 10
    """Stop after this many updates in a row with a non-finite gradient."""

    # LoRA
    lora_alpha: Positive[float | None] = None
    """Adapters are scaled by alpha / rank. Default: the rank."""

    # Evaluation
    eval_interval: Neutral[NonNegative[int | None]] = None
    """Evaluate every N steps, besides before and after. 0 is never. Default: five times a run, at least 5 apart."""

    # Checkpoints
    resume_from: Neutral[str | None] = None
    """Carry on from this checkpoint's weights, optimizer and step, under flags that may differ from its run's."""
    save_steps: Neutral[NonNegative[int]] = 0
    """Write a checkpoint every N steps."""
    save_minutes: Neutral[NonNegative[float]] = 15
    """Write a checkpoint after this many minutes without one. 0 turns that off."""
    keep_checkpoints: Neutral[NonNegative[int]] = 2
    """How many checkpoints to keep, the last step's included. 0 keeps one until the run has finished."""

    # Logging
    report_to: Neutral[tuple[str, ...]] = ()
    """Trackers that get the flags and every metric, besides TensorBoard: wandb, mlflow, or another of accelerate's."""
    tensorboard_path: Neutral[str | None] = None
    """Where event files go. Default: tensorboard/ in --output_dir."""
    print_loss: Neutral[bool] = False
    """Log a line for every step."""
    profile: Neutral[bool] = False
    """Write trace.json, a Chrome trace of the second step, to --output_dir."""

    # Memory
    offload: Neutral[bool] = False
    """Keep optimizer state (and under ZeRO-3, weights) in CPU memory. Raises ZeRO stage 0 to 2."""
    deepspeed_config: Neutral[str | None] = None
    """A JSON file of further DeepSpeed settings, such as NVMe offload or ZeRO++."""

    # From DeepSpeed-Chat
    deepspeed: Neutral[bool] = False
    """Accepted from DeepSpeed-Chat; changes nothing."""
    deepscale: Neutral[bool] = False
    """Accepted from DeepSpeed-Chat; changes nothing."""
    compute_fp32_loss: Neutral[bool] = False
    """Accepted from DeepSpeed-Chat; changes nothing."""
    enable_tensorboard: Neutral[bool] = False
    """Accepted from DeepSpeed-Chat; changes nothing."""
    only_optimize_lora: Neutral[bool] = False
    """Accepted from DeepSpeed-Chat; changes nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_weights and len(self.data_weights) != len(self.data_path):
            raise UserError(f"--data_weights needs one weight for each --data_path: {len(self.data_path)} in all.")
        if self.objective == "denoise" and self.stage != "sft":
            raise UserError("--objective denoise is for step 1 only. Use chat or text.")
        if self.data_split is not None:
            _share_bounds(self.data_split, self.stage)

    @property
    def imagines_gpu(self) -> bool:
        return self.dry_run and self.device_memory_gb is not None

    @property
    def only_checks(self) -> bool:
        return self.dry_run

    @property
    def weights(self) -> tuple[float, ...]:
        return self.data_weights or super().weights

    @property
    def share(self) -> tuple[float, float]:
        return super().share if self.data_split is None else _share_bounds(self.data_split, self.stage)

    @property
    def folder(self) -> str:
        return self.output_dir or f"output/{self.stage}"

    def for_width(self, width: int, prefix: str = "") -> Self:
        """With a model's learning rate settled. Under Adam, the best one goes as 1 / width (Yang et al., 2022)."""
        if getattr(self, name := f"{prefix}learning_rate") is not None:
            return self
        rate: Any = float(f"{self.rates_when_wide[name] * WIDE / min(max(width, NARROW), WIDE):.2g}")
        return replace(self, **{name: rate})

    def model_options(self, prefix: str = "") -> ModelOptions:
        own = {field.name for field in fields(ModelOptions)} - {"prefix", "offload", "trained", "lora_alpha"}
        values = {name: getattr(self, prefix + name) for name in own - {"lora_on_experts", "four_bit"}}
        options = ModelOptions(prefix, trained=True, lora_alpha=self.lora_alpha, four_bit=self.load_in_4bit, **values)
        return options.offloaded() if self.offload else options


@dataclass(frozen=True, kw_only=True)
class OneModelFlags(TrainFlags):
    """The stages that train a single model on rows as they are."""

    rates_when_wide: ClassVar = {"learning_rate": 1e-5}

    # Models
    model_name_or_path: Neutral[str]
    """The model to start from: a folder or a hub id."""
    from_scratch: bool = False
    """Take only the config and tokenizer of --model_name_or_path, and start with fresh weights."""

    # Data
    max_seq_len: Neutral[Positive[int | None]] = None
    """Most tokens in a row. Default: enough for nearly all rows, within the model's positions."""

    # Length of the run, and batches
    per_device_train_batch_size: Neutral[Positive[int]] = 16
    """Rows on each device in a micro-batch."""

    # Optimizer
    learning_rate: NonNegative[float | None] = None
    """The peak learning rate. Default: 1e-5, and up to 4 times that for a narrow model."""
    weight_decay: NonNegative[float] = 0.0
    """Applies to matrices, not to biases and norms."""
    dropout: Fraction[float] = 0.0
    """Replaces the dropout rates in the model's config."""

    # Memory
    zero_stage: Neutral[ZeroStage] = 0
    """Shard nothing (0), optimizer state (1), also gradients (2), also weights (3)."""
    gradient_checkpointing: Neutral[bool] = False
    """Recompute activations instead of storing them."""

    # LoRA
    lora_dim: NonNegative[int] = 0
    """Train LoRA adapters of this rank instead of the weights."""
    lora_module_name: str | None = None
    """Adapt only linear layers whose name contains this. Default: all but the output head."""
    lora_learning_rate: NonNegative[float] = 2e-4
    """The peak learning rate under LoRA."""


def is_jinja(template: str | None) -> bool:
    """Or else --chat_template names a file."""
    return "{{" in (template or "") or "{%" in (template or "")


def _template_kwargs(text: str | None) -> dict[str, Any]:
    try:
        settings = json.loads(text or "{}")
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise UserError(f"""--chat_template_kwargs takes a JSON object, as in '{{"enable_thinking": false}}': {text}""")
    if taken := settings.keys() & set(TEMPLATE_INPUTS):
        raise UserError(f"--chat_template_kwargs cannot set {taken.pop()}, which comes from the data.")
    return settings


def _share_bounds(split: str, stage: Stage) -> tuple[float, float]:
    try:
        shares = [float(part) for part in split.split(",")]
    except ValueError:
        shares = []
    if len(shares) != 3 or not all(0 <= share < float("inf") for share in shares):
        raise UserError(f"--data_split takes three shares, such as 2,4,4; got {split!r}.")
    step = {"sft": 0, "reward": 1, "dpo": 1, "rlhf": 2}[stage]
    if not shares[step]:
        raise UserError(f"--data_split {split} gives step {step + 1} no rows.")
    return sum(shares[:step]) / sum(shares), sum(shares[: step + 1]) / sum(shares)
