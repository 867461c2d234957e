"""A model that answers conversations under its token contract."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tercet.utils import distributed
from tercet.utils.data.chat import ChatEncoder
from tercet.utils.data.conversation import Conversation, TooLongError, UnusableError
from tercet.utils.data.encoding import USUAL_LENGTH
from tercet.utils.data.parsing import TurnParser
from tercet.utils.engine.from_checkpoint import open_model
from tercet.utils.errors import UserError
from tercet.utils.generation.check import check_decoding, settle_decoding
from tercet.utils.generation.decoder import Size
from tercet.utils.generation.draw import ALL, Request, Rule
from tercet.utils.generation.sampler import FUSING, Sampler
from tercet.utils.generation.search import contrastive_search, diverse_beam_search
from tercet.utils.models.export import generation_config
from tercet.utils.models.head import Distribution
from tercet.utils.models.linear import use_onednn
from tercet.utils.models.loading import choose_dtype, load_model
from tercet.utils.models.logits import keep_outputs_unrounded
from tercet.utils.models.networks import Policy
from tercet.utils.models.verify import choose_path
from tercet.utils.options.flags import DecodingFlags, Objective
from tercet.utils.options.stored import policy_in
from tercet.utils.tokens.contract import settle_contract
from tercet.utils.tokens.templates import Message
from tercet.utils.tokens.tokenizer import added_around, set_language

CACHE_TOKENS = 2**15  # or as many as one conversation needs


class ChatModel:
    def __init__(self, path: str, flags: DecodingFlags, objective: Objective | None = None, at_once: int = 1) -> None:
        """Checks everything. The weights load when the first answer is asked for."""
        self.flags, self.spec = flags, open_model(policy_in(path), flags)
        self.at_once, self._seeds = at_once, np.random.default_rng(flags.seed)
        self.seq2seq = self.spec.family == "encoder-decoder"
        self.contract = settle_contract(self.spec.path, flags, "text" if self.seq2seq else objective)
        self.spec.require_positions(max(flags.max_new_tokens + 1, 2), "--max_new_tokens (with a prompt token)")
        positions = self.spec.positions or 4 * USUAL_LENGTH
        self.encoder = ChatEncoder(self.contract, positions if self.seq2seq else positions - flags.max_new_tokens)
        self._parser = TurnParser(self.contract)
        if not self.seq2seq:
            self.spec.require_causal("a model that answers")
        elif flags.penalty_alpha:
            raise UserError("--penalty_alpha is for causal models. Use --num_beams or --top_k.")
        else:
            saved = self.spec.card.get("flags", {}).get("language_code")
            set_language(self.contract.tokenizer, flags.language_code or saved)

    @cached_property
    def model(self) -> Any:
        model = load_model(self.spec, "language", choose_dtype(self.flags), self.contract)
        model.generation_config = generation_config(model, self.contract)
        torch.manual_seed(self.flags.seed)
        return model.to(distributed.device())

    @cached_property
    def _sampling(self) -> tuple[Policy, Sampler]:
        keep_outputs_unrounded(self.model)
        use_onednn(self.model)
        policy, rule = Policy(self.model), Rule(self.contract.stop_ids, Distribution(1.0, len(self.contract.tokenizer)))
        choose_path(policy)
        sampler = Sampler(
            rule, Size(self.at_once * self.flags.num_return_sequences, tokens=CACHE_TOKENS), keep_cache=True
        )
        sampler.given_up.add(FUSING)  # someone is waiting for the first answer
        settle_decoding(policy, lambda: check_decoding(sampler, policy, policy, np.arange(3, 15), lambda: None))
        return policy, sampler

    def answers(self, conversations: Sequence[Sequence[Message]]) -> list[list[Message]]:
        """Return --num_return_sequences assistant messages for each conversation."""
        flags, prompts = self.flags, [self._prompt(messages) for messages in conversations]
        if self.seq2seq or flags.penalty_alpha or flags.num_beams > 1:
            return [self._search(prompt) for prompt in prompts]
        count, top_k = flags.num_return_sequences, flags.top_k or (ALL if flags.samples else 1)
        requests = [
            Request(np.array(prompt), flags.max_new_tokens, int(seed), flags.temperature, top_k, flags.top_p or 1.0)
            for prompt in prompts
            for seed in self._seeds.integers(2**63, size=count)
        ]
        policy, sampler = self._sampling
        # Each new length costs a new cache and new graphs, and a conversation keeps growing.
        longest = max(map(len, prompts)) + flags.max_new_tokens
        sampler.size = replace(sampler.size, length=max(sampler.size.length, 1 << (longest - 1).bit_length()))
        answered = zip(sampler.sample(policy, requests), requests, strict=True)
        messages = [self._message(answer.ids.tolist(), request.prompt.tolist()) for answer, request in answered]
        return [messages[start : start + count] for start in range(0, len(messages), count)]

    @torch.no_grad()
    def _search(self, ids: list[int]) -> list[Message]:
        flags, prompt = self.flags, torch.tensor([ids], device=distributed.device())
        spare_rows = list(range(len(self.contract.tokenizer), self.model.get_output_embeddings().out_features))
        settings = {
            "input_ids": prompt,
            "attention_mask": torch.ones_like(prompt),
            "max_new_tokens": flags.max_new_tokens,
            "suppress_tokens": spare_rows or None,
        }
        if flags.penalty_alpha:
            sequences = [contrastive_search(self.model, prompt, flags, self.contract)]
        elif flags.num_beam_groups > 1:
            sequences = diverse_beam_search(self.model, settings, flags)
        else:
            if flags.samples:
                settings |= {"do_sample": True, "temperature": flags.temperature or 1.0}
                settings |= {"top_k": flags.top_k or 0, "top_p": flags.top_p or 1.0}
            sequences = self.model.generate(
                **settings, num_beams=flags.num_beams, num_return_sequences=flags.num_return_sequences
            )
        return [self._message(sequence.tolist()[1 if self.seq2seq else len(ids) :], ids) for sequence in sequences]

    def _prompt(self, messages: Sequence[Message]) -> list[int]:
        conversation = Conversation.asking(messages, self.flags)
        if not self.seq2seq:
            try:
                return self.encoder.encode(conversation).samples[0].ids.tolist()
            except TooLongError as error:
                raise UserError(
                    f"The prompt has {error.needed} tokens, and {self.spec.path} has room for {self.encoder.limit} "
                    "beside --max_new_tokens."
                ) from error
            except UnusableError as error:
                raise UserError(f"The prompt is {error}.") from error
        opening, closing = added_around(self.contract.tokenizer)
        ids = self.encoder.control.encode_text("\n\n".join(message["content"] for message in conversation.messages))
        return [*opening, *ids[: self.encoder.limit - len(opening) - len(closing)], *closing]

    def _message(self, ids: list[int], prompt: list[int]) -> Message:
        end = next((index for index, id_ in enumerate(ids) if id_ in self.contract.stop_ids), len(ids))
        return self._parser.parse(ids[:end], prompt).message
