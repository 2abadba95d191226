"""Continuous batching on the trainer's own weights, within a memory budget."""

from collections.abc import Callable
from functools import cached_property

import torch

from burnish.data.chat.targets import shared_length
from burnish.groups import Completion
from burnish.model.family import declared_end_ids
from burnish.model.language_model import LanguageModel
from burnish.model.tree import Path, Tree
from burnish.rollout.draft import Draft, Ending, Request, Sampling
from burnish.rollout.padded import generate_padded
from burnish.rollout.sampler import extend_drafts
from burnish.rollout.scheduler import Scheduler
from burnish.rollout.stepper import Stepper
from burnish.rollout.store import DecodePlan, PrefillPlan, SizePlan, Slots

# Wider batches decode no faster a token, and their logits would outgrow the budget.
MAX_ROWS = 256


class Engine:
    def __init__(
        self,
        model: LanguageModel,
        *,
        end_ids: frozenset[int],
        decode: Callable[[list[int]], str],
        context: int,
        cache_bytes: int,
        token_budget: int,
    ) -> None:
        self.model = model
        self._backbone = model.backbone
        self._end_ids = end_ids.union(declared_end_ids(model.module))
        self._decode = decode
        self._context = context
        self._cache_bytes = cache_bytes
        self._token_budget = token_budget

    @torch.no_grad()
    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        """Each request's completions. They do not depend on the other requests or on the budgets."""
        if not requests:
            return []
        ending = Ending(self._end_ids, sampling.stop, self._decode)
        groups = []
        for request in requests:
            cap = min(sampling.max_new_tokens, self._context - len(request.prompt))
            groups.append([Draft(request, sample, cap, ending) for sample in range(request.samples)])
        with self._backbone.autocast():
            if self._backbone.packs(max(len(group[0].prompt) + group[0].cap for group in groups)):
                self._generate_packed(groups, sampling)
            else:
                generate_padded(self.model, groups, sampling)
        return [[draft.completion(sampling.temperature) for draft in group] for group in groups]

    def _generate_packed(self, groups: list[list[Draft]], sampling: Sampling) -> None:
        # A prompt's last token is decoded with each row, as it is trained with each branch.
        contexts = [group[0].prompt[:-1] for group in groups]
        prompts, rows = self._allocate(groups)
        shared = shared_length(*contexts)
        self._prefill_trunk(prompts, contexts[0][:shared])
        scheduler, stepper = Scheduler(groups, rows.slots, prompts.slots), Stepper(self._backbone)
        while not scheduler.finished:
            self._prefill(
                prompts, shared, {slot: contexts[scheduler.prompts[slot]] for slot in scheduler.admit()}
            )
            self._decode_step(stepper, prompts, rows, scheduler, sampling)
            row_moves, prompt_moves = scheduler.retire()
            for source, target in row_moves:
                rows.move(source, target, len(scheduler.rows[target][1].ids))
            for source, target in prompt_moves:
                prompts.move(source, target, len(contexts[scheduler.prompts[target]]))

    def _allocate(self, groups: list[list[Draft]]) -> tuple[Slots, Slots]:
        """As many rows as the budget holds, and at least one."""
        prompt_length = max(len(group[0].prompt) - 1 for group in groups)
        cap, group_size = max(group[0].cap for group in groups), max(map(len, groups))

        def prompts_for(rows: int) -> int:
            # Twice what full groups would need, since a group's last row holds on to its prompt.
            return min(len(groups), rows, -(-2 * rows // group_size))

        rows = min(MAX_ROWS, sum(map(len, groups)))
        while (
            rows > 1
            and (rows * cap + prompts_for(rows) * prompt_length) * self._token_bytes > self._cache_bytes
        ):
            rows -= 1
        return Slots(prompts_for(rows), prompt_length), Slots(rows, cap)

    @cached_property
    def _token_bytes(self) -> int:
        plan = SizePlan()
        self._backbone.run(self._backbone.inputs([0], [0]), plan)
        return plan.bytes

    def _prefill_trunk(self, prompts: Slots, ids: list[int]) -> None:
        tree = Tree()
        self._run_prefill(prompts, tree, dict.fromkeys(range(prompts.slots), tree.grow(tree.root, ids)))

    def _prefill(self, prompts: Slots, shared: int, contexts: dict[int, list[int]]) -> None:
        tree, paths = Tree(shared), dict[int, Path]()
        for slot, ids in contexts.items():
            if len(tree.ids) + len(ids) - shared > self._token_budget:
                self._run_prefill(prompts, tree, paths)
                tree, paths = Tree(shared), {}
            paths[slot] = tree.grow(tree.root, ids[shared:])
        self._run_prefill(prompts, tree, paths)

    def _run_prefill(self, prompts: Slots, tree: Tree, paths: dict[int, Path]) -> None:
        if tree.ids:
            plan = PrefillPlan(prompts, tree, paths, self._backbone.device)
            self._backbone.run(self._backbone.inputs(tree.ids, tree.positions), plan)

    def _decode_step(
        self, stepper: Stepper, prompts: Slots, rows: Slots, scheduler: Scheduler[Draft], sampling: Sampling
    ) -> None:
        slot_of = {group: slot for slot, group in enumerate(scheduler.prompts)}
        drafts = [draft for _, draft in scheduler.rows]
        plan = DecodePlan(
            prompts,
            rows,
            prompt_slots=[slot_of[group] for group, _ in scheduler.rows],
            prompt_lengths=[len(draft.prompt) - 1 for draft in drafts],
            row_lengths=[len(draft.ids) for draft in drafts],
            device=self._backbone.device,
        )
        positions = [len(draft.prompt) - 1 + len(draft.ids) for draft in drafts]
        states = stepper.states([draft.last_id for draft in drafts], positions, plan)
        extend_drafts(drafts, self.model.head.logits(states), sampling)
